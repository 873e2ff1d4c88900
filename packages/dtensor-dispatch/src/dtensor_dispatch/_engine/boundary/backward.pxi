# What the boundary's autograd nodes run. `forward` is the plan that recorded the node.

cdef tuple backward_counters = tuple([counters_for(f"{name} backward") for name in DIRECTIONS])


cdef object backward(kept, Tensor& given):
    cdef BoundaryCall call = <BoundaryCall>kept
    cdef shim.OneCall one_call
    if call.sent_early and shim.current_backward() in call.sent_early:
        result = call.sent_early.pop(shim.current_backward())
        return wait_for(result) if is_async(<PyObject*>result) else result
    one_call.enter()
    grad = share_to_send(call, shim.THPVariable_Wrap(move(given)))  # so that it is freed if a sum takes its place
    (&given)[0] = Tensor()
    return None if grad is None else wrapped(pass_back(call.plan, call.mesh, grad, call))


cdef inline object pass_back(BoundaryPlan forward, mesh, grad, BoundaryCall call=None, bint is_early=False):
    """Both `grad` and the result may be Unwrapped. `call` is None if another node runs this one's backward.

    If it is early, the collective is not waited for.
    """
    result = try_backward(forward, mesh, grad, call, is_early) if shim.switched_on else None
    if result is not None:
        return result
    arguments = stock_context(forward, mesh).run_backward, wrapped(grad)
    return call_from(None if call is None else call.spot, call_without_dynamo, arguments)


def run_boundary_plan(BoundaryPlan plan not None, local, mesh, bint wait):
    return plan.run(local, mesh, wait)


cdef object stock_context(forward, mesh):
    return call_python((<BoundaryPlan>forward).record.backward.stock_context, (mesh,))


cdef object traced_context(kept):
    return stock_context((<BoundaryCall>kept).plan, (<BoundaryCall>kept).mesh)


cdef int note_reduction(BoundaryCall call) except -1:
    """For the report. A layer that gathers has wrapped its input first, and would share both collectives."""
    cdef BoundaryCall wrapping = <BoundaryCall>shim.boundary_call(call.node.next_edge(0))
    cdef bint gathers = call.plan.direction == shim.REDISTRIBUTE
    cdef bint has_wrapped = gathers and wrapping is not None and wrapping.plan.direction == shim.FROM_LOCAL
    cdef shim.Edge source = (wrapping if has_wrapped else call).node.next_edge(0)
    cdef uint64_t digest = shim.node_address(source) + source.input_nr + (<uint64_t>call.plan.serial << 47)
    return note_reduced_source(digest, 1 + gathers)


cdef object try_backward(BoundaryPlan forward, mesh, grad, BoundaryCall made_by, bint is_early):
    cdef Counters counters = <Counters>backward_counters[<int>forward.direction]
    cdef Key key
    cdef Unwrapped given = None
    write_pair(key, BACKWARD_KEY, forward.serial)
    if grad_mode():
        return count_fallback(counters, DOUBLE_BACKWARD)
    if (<Watch>boundary_watches[<int>forward.direction]).objects():
        return count_fallback(counters, PATCHED)
    if forward.direction == shim.TO_LOCAL:
        local = grad
        reason = reason_against_input(tensor_of(<PyObject*>grad)) if write_local(key, grad) else ODD_LOCAL
    else:
        given = take_input(grad)
        local, reason = given.local, given.refusal
        if reason is None:
            write_pair(key, <int64_t><PyObject*>given.spec, <int64_t>tensor_of(<PyObject*>local).scalar_type())
    if reason is not None:
        return count_fallback(counters, reason)
    if passes_requires_grad_on(forward.direction) and (
        tensor_of(<PyObject*>grad).requires_grad() if given is None else given.requires_grad()
    ):
        return count_fallback(counters, GRADIENT_REQUIRES_GRAD)

    cdef BoundaryPlan plan = cached_boundary_plan(key, mesh)
    if needs_planner(plan):
        grad_spec = None if given is None else given.spec
        call = new_record(planner.BackwardCall, (forward.record.backward, mesh, grad_spec, local))
        plan = make_or_verify(key, plan, call, grad_spec, mesh, counters)
    if plan.fallback_reason is not None:
        return count_fallback(counters, plan.fallback_reason)
    if forward.direction == shim.FROM_LOCAL and plan.redistribution is not None and only_explicit_redistribution():
        return count_fallback(counters, EXPLICIT_ONLY)

    counters.count(HIT)
    if made_by is not None and plan.redistribution is not None:
        if merging is None and plan.redistribution.reduces:
            note_reduction(made_by)
        local = call_from(made_by.spot, run_boundary_plan, (plan, local, mesh, not (forward.async_op or is_early)))
    elif forward.direction != shim.TO_LOCAL:
        local = plan.run(local, mesh, not forward.async_op)
    elif TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL:
        local = view_of(local)
    return local if plan.output is None else result_of(plan.output, local, mesh)


cdef inline bint passes_requires_grad_on(shim.Direction direction) noexcept:
    """Whether torch's backward makes its DTensor outside any autograd function, which would have detached it."""
    if direction == shim.TO_LOCAL:
        return not TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL
    return direction == shim.REDISTRIBUTE and not REDISTRIBUTE_BACKWARD_IS_NESTED
