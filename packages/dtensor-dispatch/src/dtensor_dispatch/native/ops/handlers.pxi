# An op that torch hands to a custom handler. Those of loss_parallel are replayed (see _planning/ops/handlers.py).

cdef str HANDLED = "torch has a custom handler for the op"

cdef enum:
    # Listening slows a handler down. So after this many scripts of an op in a row that were never replayed, as when
    # every step has a new length, a key must come a second time.
    MOST_IDLE_SCRIPTS = 4


@cython.final
cdef class HandlerPlan(CacheEntry):
    cdef list specs  # of the operands, held so that the addresses in the key are not reused
    cdef tuple conditions  # None until the handler has been listened to
    cdef object record  # None if what it did cannot be repeated
    cdef bint verified
    cdef Script script
    cdef list outputs
    cdef vector[int] returned


cdef int serve_handled(Signature signature, const Op& op, Stack* stack) except -1:
    cdef Call call
    cdef Key key
    cdef Stack values
    cdef shim.ProfilerRange profiled
    handler = (<object>signature.handlers)[signature.op]
    if replayable_handlers.get(signature.op) is not handler:
        return signature.counters.fall_back(HANDLED)
    call.count = signature.parameters.size()
    call.arguments = stack.data() + stack.size() - call.count
    reason = PATCHED if bypassed_by_handlers.any_patched() else find_operands(&call, takes_plain=True)
    if reason is None and not write_handled_key(key, signature, &call):
        reason = UNKEYABLE
    if reason is not None:
        return signature.counters.fall_back(reason)

    mesh = mesh_of_covered(&call)
    cdef HandlerPlan plan = <HandlerPlan>plans.get(key)
    cdef bint is_current = plan is not None and plan.conditions == planning_conditions(mesh)
    if is_current and plan.record is None:
        return signature.counters.fall_back(HANDLED)
    signature.counters.count(HIT if is_current else MISS)
    if plan is None and signature.idle_scripts >= MOST_IDLE_SCRIPTS:
        plans.put(key, new_handler_plan(&call))
        return 0
    profiled.enter("PythonSubclass")
    if is_current and (plan.verified or not verifying):
        signature.idle_scripts = 0
        return replay_handler(plan, &call, mesh, stack)

    results, record = call_python(listen_to_handler, (handler, signature.op, real_arguments(signature, &call), mesh))
    if is_current:
        call_python(verify_handler, (signature.op, plan.record, record))
        plan.verified = record is not None
    else:
        signature.idle_scripts += 1
        plans.put(key, read_handler_plan(record, &call, mesh))
    for i, result in enumerate(results):
        values.push_back(shim.to_result(op, i, result))
    replace_arguments(stack, call.count, values)
    return 1


cdef bint write_handled_key(Key& key, Signature signature, Call* call) except -1:
    """The op's own key, and what a handler sees but a rule does not: the local tensors."""
    cdef size_t i
    if not write_key(key, signature, call, -1):
        return False
    key.push_back(inference_mode())
    for i in range(call.operands.size()):
        if call.operands[i].index >= 0:
            return False
        write_plain(key, &call.operands[i].local)
        write_pair(key, shim.device_type(call.operands[i].local), shim.is_subclass(call.operands[i].local))
        key.push_back(call.operands[i].local.get_device())
    return True


cdef HandlerPlan new_handler_plan(Call* call):
    cdef HandlerPlan plan = HandlerPlan.__new__(HandlerPlan)
    plan.specs = [<object>call.covered[i].spec.get() for i in range(call.covered.size()) if call.covered[i].dtensor]
    return plan


cdef HandlerPlan read_handler_plan(record, Call* call, mesh):
    cdef HandlerPlan plan = new_handler_plan(call)
    plan.record, plan.conditions = record, planning_conditions(mesh)
    if record is not None:
        plan.script, plan.returned = Script(record.script), record.returned
        plan.outputs = [output_for(spec, fields) for spec, fields in zip(record.outputs, record.output_fields)]
    return plan


cdef int replay_handler(HandlerPlan plan, Call* call, mesh, Stack* stack) except -1:
    cdef Stack values
    cdef size_t i
    for i in range(call.operands.size()):
        values.push_back(IValue(call.operands[i].local))
    plan.script.run(values)
    for i in range(values.size()):
        if plan.returned[i] >= 0:
            values[i] = call.arguments[plan.returned[i]]
        elif plan.outputs[i] is not None:
            wrap_result(values[i], <Output>plan.outputs[i], mesh, NULL, NULL)
    replace_arguments(stack, call.count, values)
    return 1
