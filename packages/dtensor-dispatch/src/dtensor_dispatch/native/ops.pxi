# One op on DTensors: find the plan, unwrap, run the local op, rewrap.
#
# A call is declined only before its first side effect. Up to the end, the caller's stack is left as
# it came, and the local op runs on a copy.

cdef int serve_op(PyObject** kept, const Op& op, Stack* stack) except -1:
    cdef Site site = site_of(kept, op)
    cdef Call call
    cdef shim.ProfilerRange profiled
    cdef Stack local
    cdef size_t i

    if observed():
        return site.tally.count(WITH_MODE, OBSERVED)
    refusal = site.refusal_now(op, shim.dtensor_type)
    if refusal is not None:
        return site.tally.decline(refusal)
    if site.has_custom_handler():
        return site.tally.decline("torch has a custom handler for the op")
    call.count = site.roles.size()
    call.arguments = stack.data() + stack.size() - call.count
    refusal = site.refusal or find_operands(&call)
    if refusal is not None:
        return site.tally.decline(refusal)
    if site.elementwise_lists:
        return serve_lists(site, op, &call, stack)

    cdef Plan plan = find_plan(site, op, &call, -1)
    refusal = refusal_of(plan)
    if refusal is not None:
        return site.tally.decline(refusal)
    site.tally.count(CACHED)
    profiled.enter("PythonSubclass")
    if plan.decomposes:
        return decompose(site, op, &call, stack)

    mesh = mesh_of_chosen(&call)
    if plan.moves:
        choose_moves(plan, &call, mesh)
        run_moves(site, &call)
    unwrap(&call, local)
    local.resize(plan.local_count)
    for i in range(plan.rewrites.size()):
        local[plan.rewrites[i].first] = plan.rewrites[i].second
    if site.is_view and not shim.is_subclass(call.operands[0].local):
        # A view launches no kernel, and takes less time than handing the GIL over.
        plan.callee(op).callBoxed(&local)
    else:
        shim.call_without_gil(plan.callee(op)[0], &local)
    count_writes(site, &call)
    rewrap(site, plan, &call, mesh, local)
    replace_arguments(stack, call.count, local)
    return 1


cdef inline str refusal_of(Plan plan):
    if plan is None:
        return UNKEYABLE
    if plan.moves and redistribution_is_policed():
        return POLICED
    if plan.moves and any_patched(bypassed_by_moves):
        return PATCHED
    return plan.refusal


cdef inline object mesh_of_chosen(Call* call):
    cdef size_t i
    for i in range(call.chosen.size()):
        if call.chosen[i].dtensor != NULL:
            return <object>call.chosen[i].mesh.get()


cdef inline int unwrap(Call* call, Stack& local) except -1:
    cdef size_t argument, index, operand = 0
    cdef Values items
    local.reserve(call.count)
    for argument in range(call.count):
        if operand == call.operands.size() or call.operands[operand].argument != <int>argument:
            local.push_back(call.arguments[argument])
        elif call.operands[operand].index < 0:
            local.push_back(IValue(call.operands[operand].local))
            operand += 1
        else:
            items = call.arguments[argument].toListRef()
            local.push_back(shim.empty_list_like(call.arguments[argument]))
            for index in range(items.size()):
                if is_operand(items[index]):
                    shim.append(local.back(), IValue(call.operands[operand].local))
                    operand += 1
                else:
                    shim.append(local.back(), IValue(items[index]))
    return 0


cdef inline int rewrap(Site site, Plan plan, Call* call, mesh, Stack& results) except -1:
    cdef size_t i, index
    cdef Output output
    cdef const Tensor* first = &call.arguments[0].toTensor() if call.arguments[0].isTensor() else NULL
    cdef const Tensor* base = first if site.shares_version else NULL
    cdef const Tensor* storage_owner = first if site.shares_storage else NULL
    if results.size() != site.returned.size():
        raise RuntimeError(f"{site.op} gave this rank another number of results than its schema has")
    for i in range(results.size()):
        output = <Output>plan.outputs[i] if <Py_ssize_t>i < len(plan.outputs) else None
        if site.returned[i] >= 0:
            if output is not None:
                respecify(site, output, &call.operands[call.first_operand[site.returned[i]]], mesh)
            results[i] = call.arguments[site.returned[i]]
        elif results[i].isTensor():
            wrap_result(results[i], output, mesh, base, storage_owner)
        elif results[i].isList() and plan.outputs:
            if <Py_ssize_t>results[i].toListRef().size() != len(plan.outputs):
                raise RuntimeError(f"{site.op} gave this rank another number of results than its sharding rule expects")
            results[i] = shim.copy_of_list(results[i])
            for index in range(results[i].toListRef().size()):
                wrap_result(shim.item(results[i], index), <Output>plan.outputs[index], mesh, base, NULL)
    return 0


cdef inline int wrap_result(IValue& result, Output output, mesh, const Tensor* base, const Tensor* owner) except -1:
    if not result.isTensor() or not result.toTensor().defined():
        return 0
    if output is None:
        if result.toTensor().dim():
            raise AssertionError("the sharding rule gives no spec for a result that is not a scalar")
        return 0
    cdef bint requires_grad = result.toTensor().requires_grad()
    dtensor = output.wrap(shim.THPVariable_Wrap(move(result.toTensor())), output.shared_spec(mesh), base, owner)
    if requires_grad:
        tensor_of(<PyObject*>dtensor).set_requires_grad(True)
    (&result)[0] = IValue(tensor_of(<PyObject*>dtensor))
    return 0


cdef int respecify(Site site, Output output, Operand* written, mesh) except -1:
    """Give a new spec to a DTensor that the op wrote to. Its old one may be shared, so is left alone."""
    set_slot(written.dtensor, SPEC_SLOT, output.shared_spec(mesh))
    if site.reshapes_in_place or not tensor_of(written.dtensor).sizes().equals(Ints(output.sizes)):
        shim.reshape_wrapper(tensor_of(written.dtensor), written.local, Ints(output.sizes), Ints(output.strides))
    return 0


cdef int choose_moves(Plan plan, Call* call, mesh, bint lists_only=False) except -1:
    cdef size_t i
    cdef Operand* operand
    for i in range(call.chosen.size()):
        operand = call.chosen[i]
        if plan.moves[i] is not None and (operand.index >= 0 or not lists_only):
            operand.move.set(plan.moves[i])
            if operand.dtensor == NULL:
                operand.mesh.set(mesh)
    return 0


cdef int run_moves(Site site, Call* call) except -1:
    cdef size_t i
    cdef Operand* operand
    cdef Move chosen
    for i in range(call.operands.size()):
        operand = &call.operands[i]
        if operand.move.get() != NULL:
            chosen = <Move>operand.move.get()
            if chosen.label is None:
                chosen.label = ask("move_label", (chosen.source, chosen.target))
            site.tally.count_move(chosen.label, operand.local.numel() * operand.local.itemsize())
            moved = chosen.run(shim.THPVariable_Wrap(operand.local), <object>operand.mesh.get(), True)
            operand.local = shim.checked_tensor(moved)
    return 0


cdef int decompose(Site site, const Op& op, Call* call, Stack* stack) except -1:
    """Run a composite op that has no sharding rule as its parts, each of which comes back here."""
    cdef Stack results
    if not site.signature.decomposes_in_python():
        results.assign(call.arguments, call.arguments + call.count)
        shim.decompose_without_gil(op, &results)
    else:
        for i, result in enumerate(ask("decompose", (site.signature, real_arguments(site, call)))):
            results.push_back(shim.to_result(op, i, result))
    if results.size() != site.returned.size():
        raise RuntimeError(f"the decomposition of {site.op} gave another number of results than its schema has")
    replace_arguments(stack, call.count, results)
    return 1


include "lists.pxi"
