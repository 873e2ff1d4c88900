# What Python hands over once. This module imports nothing, so that it works under any package name.

cdef object torch_names  # the package's _torch module
cdef object planner  # the package's _planner module

cdef Py_ssize_t LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT
cdef object TorchSpec, TorchMesh, TorchSize, Parameter
cdef object TorchShard, TorchStridedShard, TorchReplicate, TorchPartial
cdef dict dispatcher_attributes, redistribution_flags
cdef object explicit_redistribution, set_eval_frame
cdef const Op* wait_op

cdef tuple DIRECTIONS = ("from_local", "to_local", "redistribute")  # as in shim.Direction

cdef bint verifying = False
cdef int64_t epoch = 0  # how often the caches have been cleared
cdef int64_t last_serial = 0


cdef int bind(names, planner_module) except -1:
    global torch_names, planner, LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT
    global TorchSpec, TorchMesh, TorchSize, Parameter
    global TorchShard, TorchStridedShard, TorchReplicate, TorchPartial
    global dispatcher_attributes, redistribution_flags, explicit_redistribution, set_eval_frame, wait_op
    torch_names, planner = names, planner_module
    shim.tensor_type = <PyTypeObject*>names.torch.Tensor
    shim.dtensor_type = <PyTypeObject*>names.DTensor
    shim.pending_type = <PyTypeObject*>names.AsyncCollectiveTensor
    LOCAL_SLOT, SPEC_SLOT = offset_of(names.DTensor, "_local_tensor"), offset_of(names.DTensor, "_spec")
    ELEM_SLOT = offset_of(names.AsyncCollectiveTensor, "elem")
    COMPLETED_SLOT = offset_of(names.AsyncCollectiveTensor, "completed")
    TorchSpec, TorchMesh, TorchSize = names.DTensorSpec, names.DeviceMesh, names.torch.Size
    Parameter = names.torch.nn.Parameter
    TorchShard, TorchStridedShard = names.Shard, names.StridedShard
    TorchReplicate, TorchPartial = names.Replicate, names.Partial
    dispatcher_attributes, redistribution_flags = vars(names.dispatcher), vars(names.redistribution)
    explicit_redistribution, set_eval_frame = names.explicit_redistribution, names.set_eval_frame
    wait_op = shim.find_op(b"_c10d_functional::wait_tensor", b"")
    return 0


cdef object ask(str question, tuple arguments):
    """Call the planner. Dynamo would compile it if we were called from inside a compiled function."""
    callback = set_eval_frame(None)
    try:
        return getattr(planner, question)(*arguments)
    finally:
        set_eval_frame(callback)


cdef inline int64_t next_serial() noexcept:
    """A number for keys that, unlike an address, is never used twice."""
    global last_serial
    last_serial += 1
    return last_serial


cdef inline bint redistribution_is_policed() except -1:
    return getattr(explicit_redistribution, "_active", None) is not None


cdef inline const Op* handle_of(op) except NULL:
    schema = op._schema
    return shim.find_op(schema.name.encode(), schema.overload_name.encode())
