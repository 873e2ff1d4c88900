# Which classes of modules have our function in their `tp_call` slot (see shim/modules.h).

from cpython.object cimport ternaryfunc

cdef object TorchLinear


def switch_module_calls(bint on):
    global TorchLinear, before_composite
    TorchLinear, before_composite = torch_names.torch.nn.Linear, take_back_calls
    if not on:
        before_composite = NULL
    take_over_class(torch_names.torch.nn.Module, on)


def take_over_class(module_class, bint on=True):
    """And its subclasses. Ours passes on any call that it does not recognise, so no class needs checking."""
    if not issubclass(module_class, torch_names.torch.nn.Module):
        raise TypeError(f"{module_class} is not a class of modules")
    cdef PyTypeObject* slots = <PyTypeObject*>module_class
    cdef ternaryfunc ours = <ternaryfunc>call_module
    if slots.tp_call == (shim.generic_call if on else ours):
        slots.tp_call = ours if on else shim.generic_call
    for subclass in type.__subclasses__(module_class):
        take_over_class(subclass, on)


cdef int take_back_calls() except -1:
    """Python resets the slots whenever `__call__` is assigned to, as torch.fx does while it traces."""
    if (<PyTypeObject*>TorchLinear).tp_call == shim.generic_call:
        take_over_class(torch_names.torch.nn.Module)
    return 0
