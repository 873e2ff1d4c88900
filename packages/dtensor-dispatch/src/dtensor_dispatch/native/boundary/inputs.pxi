# What the boundary's forwards and backwards both ask of the tensor that they are given.

cdef inline str reason_against_input(const Tensor& tensor):
    if observed():
        return OBSERVED
    if shim.has_tangent(tensor):
        return "forward-mode autograd"
    if inference_mode() and records_grad(tensor):
        return "grad mode is on inside inference mode"
    return None


cdef inline str identify_input(dtensor, Ref* spec, Ref* mesh):
    """If this returns None, the DTensor's slots may be read until Python code next runs."""
    if Py_TYPE(dtensor) != shim.dtensor_type:
        return SUBCLASS
    reason = reason_against_input(tensor_of(<PyObject*>dtensor)) or identify(<PyObject*>dtensor, spec, mesh)
    if reason is not None:
        return reason
    if slot(<PyObject*>dtensor, SPEC_SLOT) == NULL:
        return UNKEYABLE
    return None if is_ordinary(slot(<PyObject*>dtensor, LOCAL_SLOT)) else ODD_LOCAL


cdef inline bint records_grad(const Tensor& tensor) noexcept:
    return grad_mode() and tensor.requires_grad()


cdef inline object local_of(dtensor):
    return <object>slot(<PyObject*>dtensor, LOCAL_SLOT)


cdef inline object view_of(local):
    return shim.THPVariable_Wrap(shim.view_of(tensor_of(<PyObject*>local)))
