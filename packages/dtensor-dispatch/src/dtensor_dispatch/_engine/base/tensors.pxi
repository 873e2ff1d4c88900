# Which Python objects are tensors that native code may use, and writing to their slots.

cdef inline bint is_plain(PyObject* tensor) noexcept:
    cdef PyTypeObject* kind = Py_TYPE(<object>tensor) if tensor else <PyTypeObject*>NULL
    return (kind == shim.tensor_type or kind == <PyTypeObject*>TorchParameter) and shim.is_dense(tensor_of(tensor))


cdef inline bint is_async(PyObject* tensor) noexcept:
    return tensor != NULL and Py_TYPE(<object>tensor) == shim.async_type and is_plain(slot(tensor, ELEM_SLOT))


cdef inline bint is_ordinary(PyObject* local) noexcept:
    """Whether `local`, which may be null or any object, is a tensor whose ops do the same from C++ as from Python."""
    return is_plain(local) or is_async(local)


cdef inline bint is_other_wrapper(PyObject* local) except -1:
    """Whether it is of a class that does its ops itself, such as torchao's, and is no tracer's."""
    if local == NULL or not PyObject_TypeCheck(<object>local, shim.tensor_type):
        return False
    return shim.has_own_ops(tensor_of(local)) and not isinstance(<object>local, torch_names.NOT_LOCAL_DATA)


cdef inline bint can_be_local(PyObject* local) except -1:
    return is_ordinary(local) or is_other_wrapper(local)


cdef inline bint sees_functions(local) except -1:
    """Whether its class would notice that an op is called from C++ where stock calls it from Python."""
    return shim.class_attribute(Py_TYPE(local), "__torch_function__") != <PyObject*>no_torch_function


cdef inline object storage_address(PyObject* local):
    """Of a tensor that `is_ordinary`."""
    return shim.storage_address(tensor_of(local if is_plain(local) else slot(local, ELEM_SLOT)))


cdef inline bint is_stale(PyObject* local) except -1:
    return bool(stale_copies) and is_ordinary(local) and storage_address(local) in stale_copies


cdef inline int check_local(local) except -1:
    if not PyObject_TypeCheck(local, shim.tensor_type):
        raise TypeError(f"a DTensor's local tensor must be a tensor, got {type(local).__name__}")
    return 0


cdef inline object view_of(local):
    cdef shim.WithoutGrad no_grad
    if is_ordinary(<PyObject*>local):
        return shim.THPVariable_Wrap(shim.view_of(tensor_of(<PyObject*>local)))
    no_grad.enter()
    view = call_python(local.view_as, (local,))
    check_local(view)
    return view


cdef inline object cast_to(local, int64_t dtype):
    cdef shim.WithoutGrad no_grad
    if is_ordinary(<PyObject*>local):
        return shim.THPVariable_Wrap(shim.cast(tensor_of(<PyObject*>local), dtype))
    no_grad.enter()
    return call_python(local.to, (shim.dtype_to_python(dtype),))


cdef inline void set_slot(PyObject* owner, Py_ssize_t offset, value) noexcept:
    cdef PyObject** place = &slot(owner, offset)
    cdef PyObject* before = place[0]
    Py_INCREF(value)
    place[0] = <PyObject*>value
    Py_XDECREF(before)
