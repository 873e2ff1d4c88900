# Dispatch modes. Under those that users write, the boundary is replayed, and shows them the ops that stock would.

cdef dict mode_reasons = {}  # by the name of a mode's class; never emptied, since calls borrow them


cdef str reason_naming(mode):
    name = type(mode).__name__
    reason = mode_reasons.get(name)
    return mode_reasons.setdefault(name, f"{OBSERVED}: {name}") if reason is None else <str>reason


cdef str reason_observed():
    """For a call that whoever observes it must have first."""
    return reason_naming(mode_at(shim.mode_count() - 1)) if shim.mode_count() else OBSERVED


cdef inline str reason_against_observers():
    """For a call that may be replayed while a mode looks on."""
    return reason_against_modes() if observed() else None


cdef str reason_against_modes():
    # Under inference mode, autograd's own `detach_` of a function's result reaches a mode, and a replay has none.
    if shim.traced() or not shim.mode_count() or inference_mode():
        return reason_observed()
    for index in range(shim.mode_count()):
        mode = mode_at(index)
        for kind in <tuple>torch_names.MODES_THAT_TORCH_ASKS:
            if PyObject_TypeCheck(mode, <PyTypeObject*>kind):
                return reason_naming(mode)
    return None


cdef object ask_planner(function, tuple arguments):
    """A mode must be shown the same ops on a miss as on a hit, so it sees none of the planner's."""
    cdef shim.WithoutModes hidden
    hidden.enter()
    return call_python(function, arguments)
