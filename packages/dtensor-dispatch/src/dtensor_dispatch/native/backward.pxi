# What the boundary's autograd nodes run. `forward` is the crossing that recorded the node.

cdef object backward(forward, mesh, grad):
    cdef shim.OneCall one_call
    one_call.enter()
    result = try_backward(<Crossing>forward, mesh, grad) if shim.switched_on else None
    return ask("backward_on_stock", ((<Crossing>forward).record, mesh, grad)) if result is None else result


cdef object stock_context(forward, mesh):
    return ask("stock_context", ((<Crossing>forward).record, mesh))


cdef object try_backward(Crossing forward, mesh, grad):
    cdef Tally tally = <Tally>backward_tallies[<int>forward.direction]
    cdef Key key
    cdef Ref spec, grad_mesh
    write_pair(key, BACKWARD, forward.serial)
    if grad_mode():
        return count_refusal(tally, "the backward is itself being recorded")
    if any_patched(<tuple>bypassed_backward[<int>forward.direction]):
        return count_refusal(tally, PATCHED)
    if forward.direction == shim.TO_LOCAL:
        local = grad
        refusal = refusal_of_input(tensor_of(<PyObject*>grad)) if write_local(key, grad) else ODD_LOCAL
    else:
        refusal = identify_input(grad, &spec, &grad_mesh)
        if refusal is None:
            local = local_of(grad)
            write_pair(key, <int64_t>spec.get(), <int64_t>tensor_of(<PyObject*>local).scalar_type())
    if refusal is not None:
        return count_refusal(tally, refusal)

    cdef Crossing crossing = cached_crossing(key, mesh)
    if crossing is None or verifying:
        grad_spec = <object>spec.get() if spec.get() else None
        arguments = forward.record, mesh, grad_spec, local
        crossing = plan_crossing(key, crossing, "backward", arguments, grad_spec, mesh, tally)
    if crossing.refusal is not None:
        return count_refusal(tally, crossing.refusal)
    if forward.direction == shim.FROM_LOCAL and crossing.move is not None and redistribution_is_policed():
        return count_refusal(tally, POLICED)

    tally.count(CACHED)
    if forward.direction == shim.TO_LOCAL:
        local = view_of(local)
    else:
        local = crossing.carry(local, mesh, not forward.async_op)
    return local if crossing.output is None else crossing.output.wrap(local, crossing.output.fresh_spec(mesh))
