# What the boundary's forwards and backwards both ask of the tensor that they are given.

cdef inline str reason_against_input(const Tensor& tensor):
    reason = reason_against_observers()
    if reason is not None:
        return reason
    if shim.has_tangent(tensor):
        return FORWARD_AD
    if inference_mode() and records_grad(tensor):
        return GRAD_IN_INFERENCE
    return None


cdef inline Unwrapped take_input(value):
    """Any object as an Unwrapped, with a `refusal` if it is not a DTensor that a plan can take."""
    cdef Ref spec, mesh
    if type(value) is Unwrapped:
        if (<Unwrapped>value).dtensor is None:
            return <Unwrapped>value
        value = (<Unwrapped>value).dtensor
    cdef Unwrapped taken = Unwrapped.__new__(Unwrapped)
    taken.dtensor, taken.refusal = value, identify_input(value, &spec, &mesh)
    if taken.refusal is None:
        taken.local, taken.spec, taken.mesh = local_of(value), <object>spec.get(), <object>mesh.get()
    return taken


cdef inline str identify_input(dtensor, Ref* spec, Ref* mesh):
    """If this returns None, the DTensor's slots may be read until Python code next runs."""
    if Py_TYPE(dtensor) != shim.dtensor_type:
        return SUBCLASS
    reason = reason_against_input(tensor_of(<PyObject*>dtensor)) or identify(<PyObject*>dtensor, spec, mesh)
    if reason is not None:
        return reason
    if slot(<PyObject*>dtensor, SPEC_SLOT) == NULL:
        return UNKEYABLE
    if is_stale(slot(<PyObject*>dtensor, LOCAL_SLOT)):
        return STALE
    return None if can_be_local(slot(<PyObject*>dtensor, LOCAL_SLOT)) else ODD_LOCAL


cdef inline bint records_grad(const Tensor& tensor) noexcept:
    return grad_mode() and tensor.requires_grad()


cdef inline object local_of(dtensor):
    return <object>slot(<PyObject*>dtensor, LOCAL_SLOT)
