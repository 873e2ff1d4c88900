# With merged collectives, adding up the partial gradients of a tensor's readers. See _merging/readers.py.

def added_terms(kept, grad):
    """The usual case of its `_own_wrapper` and `_added`, or None."""
    cdef Unwrapped term = take_input(grad), total
    if grad_mode() or term.refusal is not None or term.requires_grad() or not is_plain(<PyObject*>term.local):
        return None
    if not is_partial_sum(term.spec):
        return None
    if kept is None:
        return wrapped_again(<PyObject*>grad)
    total = take_input(kept)
    if total.refusal is not None or total.spec is not term.spec or total.mesh is not term.mesh:
        return None
    # Python holds it twice: in the DTensor, and in `total`.
    if not (is_plain(<PyObject*>total.local) and shim.is_only_holder(<PyObject*>total.local, 2)):
        return None
    total.local.add_(term.local)
    return kept


cdef inline bint is_partial_sum(spec) except -1:
    cdef bint has_sum = False
    for placement in <tuple>spec.layout.placements:
        if placement is CORE_SUM:
            has_sum = True
        elif isinstance(placement, CORE_PARTIALS):
            return False
    return has_sum


cdef inline object wrapped_again(PyObject* given):
    local, torch_spec = <object>slot(given, LOCAL_SLOT), <object>slot(given, SPEC_SLOT)
    dtensor = shim.new_wrapper(
        shim.dtensor_type, tensor_of(<PyObject*>local), tensor_of(given).sizes(), tensor_of(given).strides(), NULL, NULL
    )
    set_slot(<PyObject*>dtensor, LOCAL_SLOT, local)
    set_slot(<PyObject*>dtensor, SPEC_SLOT, torch_spec)
    return dtensor
