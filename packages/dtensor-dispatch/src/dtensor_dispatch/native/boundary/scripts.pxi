# A redistribution under a dispatch mode, which must be shown stock's own ops (see _planning/scripts.py).

@cython.final
cdef class KnownScript(CacheEntry):
    cdef Script script
    cdef tuple conditions


cdef object redistribute_under_mode(Redistribution redistribution, local, mesh, bint wait):
    cdef Key key
    cdef shim.WithoutGrad no_grad
    cdef KnownScript known
    cdef Stack values
    write_pair(key, SCRIPT_KEY, redistribution.serial)
    write_pair(key, fusing.excluded_keys(), wait | is_async(<PyObject*>local) << 1 | inference_mode() << 2)
    # What stock does next may depend on how a mode answers. By name, since a plan must not keep a class alive.
    key.push_back(shim.mode_count())
    for index in range(shim.mode_count()):
        key.push_back(hash(type(mode_at(index)).__qualname__))
    arguments = redistribution.record, mesh, local, not wait
    if write_local(key, local):
        known, conditions = <KnownScript>plans.get(key), planning_conditions(mesh)
        if known is None or known.conditions != conditions:
            redistribute_local_counters.count(MISS)
            known = KnownScript.__new__(KnownScript)
            result, record = call_python(record_script, arguments)
            known.script, known.conditions = None if record is None else Script(record), conditions
            plans.put(key, known)
            return result
        if known.script is not None:
            no_grad.enter()
            values.push_back(IValue(tensor_of(<PyObject*>local)))
            known.script.run(values)
            return shim.to_python(values[0])
    redistribute_local_counters.fall_back(reason_observed())
    return call_python(redistribute_on_stock, arguments)
