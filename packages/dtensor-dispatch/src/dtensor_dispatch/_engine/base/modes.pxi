# Modes. Under the dispatch modes that users write, the boundary is replayed, and shows them the ops that stock would.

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


cdef inline bint only_sets_default_device() except -1:
    """Of the torch function modes. That of `set_default_device` passes on all but the calls that make new tensors."""
    cdef PyObject* mode = shim.only_function_mode()
    return mode != NULL and type(<object>mode) is torch_names.DeviceContext and not default_device_watch.objects()


cdef inline bint function_modes_could_tell() except -1:
    return shim.has_torch_function_mode() and not only_sets_default_device()


cdef inline int leave_default_device(shim.WithoutFunctionMode& guard) except -1:
    """For ops that stock would call from Python, and so without that mode."""
    if shim.has_torch_function_mode() and only_sets_default_device():
        guard.enter()
    return 0
