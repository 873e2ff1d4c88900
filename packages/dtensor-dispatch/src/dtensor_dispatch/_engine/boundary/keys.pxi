# The keys of boundary plans.

cdef inline bint write_placements(Key& key, placements) except -1:
    """Describe a sequence of torch's placements, or None. False if that is impossible."""
    cdef const Partial* partial
    cdef const StridedShard* strided
    if placements is None:
        key.push_back(NONE)
        return True
    if type(placements) is not tuple and type(placements) is not list:
        return False
    write_pair(key, LIST, len(placements))
    for placement in placements:
        kind = type(placement)
        if kind is TorchReplicate:
            key.push_back(REPLICATE)
        elif kind is TorchShard and shim.placement_of[Shard](placement):
            write_pair(key, SHARD, shim.placement_of[Shard](placement).dim)
        elif kind is TorchPartial and shim.placement_of[Partial](placement):
            partial = shim.placement_of[Partial](placement)
            key.push_back(PARTIAL)
            write_bytes(key, partial.reduce_op.data(), partial.reduce_op.size())
        elif kind is TorchStridedShard and shim.placement_of[StridedShard](placement):
            strided = shim.placement_of[StridedShard](placement)
            key.push_back(STRIDED)
            write_pair(key, strided.dim, strided.split_factor)
        else:
            return False
    return True


cdef inline bint write_sizes(Key& key, sizes) except -1:
    cdef int overflow = 0
    if sizes is None:
        key.push_back(NONE)
        return True
    if type(sizes) is not tuple and type(sizes) is not TorchSize:
        return False
    write_pair(key, LIST, len(sizes))
    for size in sizes:
        if type(size) is not int:
            return False
        key.push_back(PyLong_AsLongLongAndOverflow(size, &overflow))
        if overflow:
            return False
    return True


cdef inline bint write_dtype(Key& key, dtype) except -1:
    if dtype is not None and not shim.THPDtype_Check(dtype):
        return False
    key.push_back(dtype_code(dtype))
    return True


cdef inline int64_t dtype_code(dtype) noexcept:
    return NO_CAST if dtype is None else shim.dtype_from_python(dtype)


cdef inline bint write_local(Key& key, local) except -1:
    """Describe a local tensor, and where it lies. False if it is not one that we can wrap."""
    if not can_be_local(<PyObject*>local):
        return False
    cdef const Tensor* tensor = &tensor_of(<PyObject*>local)
    write_plain(key, tensor)
    key.push_back(shim.device_type(tensor[0]))
    return True
