# Which classes of modules have our function in their `tp_call` slot (see shim/modules.h).

cdef ternaryfunc our_module_call


cdef int take_over_calls(module_class, bint on) except -1:
    """Of a class and its subclasses. Ours passes on any call that it does not recognise, so no class needs checking."""
    cdef PyTypeObject* slots = <PyTypeObject*>module_class
    if slots.tp_call == (fusing.generic_call if on else our_module_call):
        slots.tp_call = our_module_call if on else fusing.generic_call
    for subclass in type.__subclasses__(module_class):
        take_over_calls(subclass, on)
    return 0


cdef inline int take_back_calls() except -1:
    """Python resets the slots whenever `__call__` is assigned to, as torch.fx does while it traces."""
    if (<PyTypeObject*>TorchLinear).tp_call == fusing.generic_call:
        take_over_calls(TorchModule, True)
    return 0
