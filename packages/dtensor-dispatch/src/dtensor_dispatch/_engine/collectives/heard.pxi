# A redistribution under a dispatch mode, or of a tensor subclass. Both must be shown stock's own ops (see listener.py).

@cython.final
cdef class HeardRedistribution(CacheEntry):
    cdef Program program  # None if what torch did cannot be repeated
    cdef tuple conditions


cdef object redistribute_as_heard(Redistribution redistribution, local, mesh, bint wait):
    cdef Key key
    cdef shim.WithoutGrad no_grad
    cdef HeardRedistribution known
    cdef vector[Tensor] values
    write_pair(key, HEARD_KEY, redistribution.serial)
    write_pair(key, shim.excluded_keys(), wait | is_async(<PyObject*>local) << 1 | inference_mode() << 2)
    # What stock does next may depend on how a mode answers. By name, since a plan must not keep a class alive.
    key.push_back(shim.mode_count())
    for index in range(shim.mode_count()):
        key.push_back(hash(type(mode_at(index)).__qualname__))
    arguments = redistribution.record, mesh, local, not wait
    if steps_watch.objects() or not can_be_local(<PyObject*>local):
        reason = PATCHED if steps_watch.objects() else ODD_LOCAL
    elif not is_ordinary(<PyObject*>local) and sees_functions(local):
        reason = OWN_TORCH_FUNCTION
    else:
        reason = reason_observed() if observed() else NOT_RECORDED
        write_plain(key, &tensor_of(<PyObject*>local))
        write_pair(key, shim.device_type(tensor_of(<PyObject*>local)), hash(type(local).__qualname__))
        known, conditions = <HeardRedistribution>plans.get(key), planning_conditions(mesh)
        if known is None or known.conditions != conditions:
            redistribute_local_counters.count(MISS)
            known = HeardRedistribution.__new__(HeardRedistribution)
            result, record = call_python(planner.listen_to_stock, arguments)
            known.program, known.conditions = None if record is None else read_program(record), conditions
            plans.put(key, known)
            return result
        if known.program is not None:
            no_grad.enter()
            values.push_back(tensor_of(<PyObject*>local))
            known.program.run(values)
            result = shim.THPVariable_Wrap(values[known.program.results[0]])
            # A subclass may give an async tensor this time, where it gave one of its own when stock was heard.
            must_wait = wait and is_async(<PyObject*>result) and not is_ordinary(<PyObject*>local)
            return wait_for(result) if must_wait else result
    redistribute_local_counters.fall_back(reason)
    return call_python(planner.redistribute_on_stock, arguments)
