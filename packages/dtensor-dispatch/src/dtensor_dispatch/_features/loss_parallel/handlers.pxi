# An op that torch hands to a custom handler. Those of loss_parallel are replayed (see handlers.py).

cdef Watch handlers_watch
cdef object handler_planner  # handlers.py
cdef dict replayable_handlers  # by op

cdef enum:
    # Listening slows a handler down. So after this many programs of an op in a row that were never replayed, as when
    # every step has a new length, a key must come a second time.
    MOST_IDLE_PROGRAMS = 4


@cython.final
cdef class HandlerPlan(CacheEntry):
    cdef list specs  # of the operands, held so that the addresses in the key are not reused
    cdef tuple conditions  # None until the handler has been listened to
    cdef object record  # None if what it did cannot be repeated
    cdef bint verified
    cdef Program program
    cdef list outputs
    cdef vector[int] returned


def bind_handlers(Watch watch, planning, dict handlers):
    global handlers_watch, handler_planner, replayable_handlers, serve_handled
    handlers_watch, handler_planner, replayable_handlers, serve_handled = watch, planning, handlers, serve_loss_op


cdef int serve_loss_op(Signature signature, const Op& op, Stack* stack) except -1:
    cdef Call call
    cdef Key key
    cdef Stack values
    cdef Tensor local
    cdef shim.ProfilerRange profiled
    handler = (<object>signature.handlers)[signature.op]
    if replayable_handlers.get(signature.op) is not handler:
        return signature.counters.fall_back(HANDLED)
    call.count = signature.parameters.size()
    call.arguments = stack.data() + stack.size() - call.count
    reason = PATCHED if handlers_watch.objects() else find_operands(&call, takes_plain=True)
    if reason is None and call.has_subclass:
        reason = HANDLED
    if reason is None and not write_handled_key(key, signature, &call):
        reason = UNKEYABLE
    if reason is not None:
        return signature.counters.fall_back(reason)

    correction, prepared = for_corrections.backwards.get(signature.op), ()  # a `Backward` of _corrections/losses.py
    if correction is not None and correction.prepare is not None:
        arguments = real_arguments(signature, &call)
        prepared = call_python(correction.prepare, tuple(arguments))
        if prepared is None:  # it asks torch nothing, so there is nothing to plan
            signature.counters.count(HIT)
            values.push_back(IValue(shim.checked_tensor(call_python(correction.otherwise, tuple(arguments)))))
            replace_arguments(stack, call.count, values)
            return 1
        for tensor in prepared:
            local = shim.checked_tensor(tensor)
            write_plain(key, &local)

    mesh = mesh_of_covered(&call)
    cdef HandlerPlan plan = <HandlerPlan>plans.get(key)
    cdef bint is_current = plan is not None and plan.conditions == planning_conditions(mesh)
    if is_current and plan.record is None:
        return signature.counters.fall_back(HANDLED)
    signature.counters.count(HIT if is_current else MISS)
    if plan is None and signature.idle_programs >= MOST_IDLE_PROGRAMS:
        plans.put(key, new_handler_plan(&call))
        return 0
    profiled.enter("PythonSubclass")
    if is_current and (plan.verified or not verifying):
        signature.idle_programs = 0
        replay_handler(plan, &call, prepared, mesh, values)
    else:
        step = None if correction is None else correction.step
        listened = handler, step, signature.op, real_arguments(signature, &call), prepared, mesh
        results, record = call_python(handler_planner.listen, listened)
        if is_current:
            call_python(handler_planner.verify_plan, (signature.op, plan.record, record))
            plan.verified = record is not None
        else:
            signature.idle_programs += 1
            plans.put(key, read_handler_plan(record, &call, mesh))
        for result in results:
            values.push_back(IValue(shim.checked_tensor(result)))
    if correction is not None and correction.finish is not None:
        values.push_back(call.arguments[1])
        call_python(correction.finish, tuple([shim.to_python(values[i]) for i in range(values.size())]))
        values.resize(1)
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
        plan.program, plan.returned = read_program(record.program), record.returned
        plan.outputs = [output_for(spec, fields) for spec, fields in zip(record.outputs, record.output_fields)]
    return plan


cdef int replay_handler(HandlerPlan plan, Call* call, tuple prepared, mesh, Stack& values) except -1:
    cdef vector[Tensor] locals_
    cdef size_t i
    for i in range(call.operands.size()):
        locals_.push_back(call.operands[i].local)
    for tensor in prepared:
        locals_.push_back(shim.checked_tensor(tensor))
    plan.program.run(locals_)
    for i in range(plan.program.results.size()):
        values.push_back(IValue(locals_[plan.program.results[i]]))
        if plan.returned[i] >= 0:
            values[i] = call.arguments[plan.returned[i]]
        elif plan.outputs[i] is not None:
            wrap_result(values[i], <Output>plan.outputs[i], mesh, NULL, NULL)
    return 0
