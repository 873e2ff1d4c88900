# Checking, once, that this torch lays its objects out in memory as the shim assumes.

def misread_memory(names):
    """The first kind of object that the shim would misread, or None."""
    tensor_type = names.torch.Tensor
    if not shim.reads_tensors(<PyTypeObject*>tensor_type):
        return "a tensor"
    if not shim.reads_dtypes():
        return "a dtype"
    if not shim.reads_weak_references():
        return "a weak reference"
    wrappers = {names.DTensor: names.DTENSOR_SLOTS, names.AsyncCollectiveTensor: names.ASYNC_TENSOR_SLOTS}
    for owner, slots in wrappers.items():
        for name in slots:
            if not issubclass(owner, tensor_type) or offset_of(owner, name) < 0:
                return f"{owner.__name__}.{name}"
    return None if reads_placements(names) else "a placement"


cdef Py_ssize_t offset_of(owner, str name) except -2:
    descriptor = getattr(owner, name, None)
    return shim.slot_offset(<PyTypeObject*>owner, descriptor)


cdef bint reads_placements(names) except -1:
    shard, strided, partial = names.Shard(3), names.StridedShard(5, split_factor=7), names.Partial("max")
    if not (shim.is_pybind_instance(shard) and shim.is_pybind_instance(strided) and shim.is_pybind_instance(partial)):
        return False
    cdef const Shard* shard_value = shim.placement_of[Shard](shard)
    cdef const StridedShard* strided_value = shim.placement_of[StridedShard](strided)
    cdef const Partial* partial_value = shim.placement_of[Partial](partial)
    return (
        shard_value != NULL and shard_value.dim == 3
        and strided_value != NULL and strided_value.dim == 5 and strided_value.split_factor == 7
        # The length first, so that nothing is read through a pointer that is not a string's.
        and partial_value != NULL and partial_value.reduce_op.size() == 3 and partial_value.reduce_op == b"max"
    )
