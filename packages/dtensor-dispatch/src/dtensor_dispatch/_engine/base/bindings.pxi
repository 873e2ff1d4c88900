# What Python hands over once. This module imports nothing, so that it works under any package name.

cdef object torch_names, planner, for_corrections  # _torch/, planner.py, and a namespace in _corrections/switch.py

# What hits need of those.
cdef Py_ssize_t LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT
cdef object TorchSpec, TorchMesh, TorchSize, TensorMeta, TorchParameter
cdef object TorchShard, TorchStridedShard, TorchReplicate, TorchPartial
cdef object explicit_redistribution, set_eval_frame, mode_at, no_torch_function, PYTHON_DECOMPOSITION
cdef dict dispatcher_attributes, redistribution_globals
cdef const Op* wait_op
cdef bint TO_LOCAL_MARKS_PARAMETERS, TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL, REDISTRIBUTE_BACKWARD_IS_NESTED
cdef bint DYNAMO_GUARDS_ON_DESCRIPTORS
cdef object Spec, CoreStridedShard, CORE_PARTIALS, CORE_SUM, local_shape
# These are by the address of a storage, and nearly always empty.
cdef dict view_copies, view_bases
cdef dict known_values  # see _corrections/facts.py
cdef set stale_copies

cdef tuple DIRECTIONS = ("from_local", "to_local", "redistribute")  # in the order of shim.Direction
cdef bint verifying = False
cdef object merging = None  # while collectives are merged, a namespace in _merging/switch.py

# torch's private attributes.
cdef str IS_PARAMETER = "_is_param"  # of a tensor that passes for an nn.Parameter
cdef str CUSTOM_HANDLERS = "_custom_op_handlers"  # of the dispatcher
cdef str ACTIVE_CONTEXT = "_active"  # of `explicit_redistribution`
cdef str ROOT_MESH = "_root_mesh", FLATTENED_MESHES = "_flatten_mapping"
cdef str ALWAYS_SEARCH = "_FORCE_MIN_COST_REDISTRIBUTION_PLAN"  # of `redistribution_globals`, as is the next
cdef str NEVER_MERGE = "_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION"


cdef int bind_torch(names) except -1:
    global torch_names, LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT, TorchSpec, TorchMesh, TorchSize, TensorMeta
    global TorchParameter, TorchShard, TorchStridedShard, TorchReplicate, TorchPartial, explicit_redistribution
    global set_eval_frame, mode_at, PYTHON_DECOMPOSITION, dispatcher_attributes, redistribution_globals, wait_op
    global TO_LOCAL_MARKS_PARAMETERS, TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL, REDISTRIBUTE_BACKWARD_IS_NESTED
    global DYNAMO_GUARDS_ON_DESCRIPTORS, no_torch_function
    torch_names, no_torch_function = names, names.no_torch_function
    shim.tensor_type = <PyTypeObject*>names.torch.Tensor
    shim.dtensor_type = <PyTypeObject*>names.DTensor
    shim.async_type = <PyTypeObject*>names.AsyncCollectiveTensor
    LOCAL_SLOT, SPEC_SLOT = [offset_of(names.DTensor, name) for name in names.DTENSOR_SLOTS]
    ELEM_SLOT, COMPLETED_SLOT = [offset_of(names.AsyncCollectiveTensor, name) for name in names.ASYNC_TENSOR_SLOTS]
    TorchSpec, TorchMesh, TorchSize = names.DTensorSpec, names.DeviceMesh, names.torch.Size
    TensorMeta, TorchParameter = names.TensorMeta, names.torch.nn.Parameter
    TorchShard, TorchStridedShard = names.Shard, names.StridedShard
    TorchReplicate, TorchPartial = names.Replicate, names.Partial
    explicit_redistribution, set_eval_frame = names.explicit_redistribution, names.set_eval_frame
    mode_at, PYTHON_DECOMPOSITION, wait_op = names.mode_at, names.COMPOSITE_KEY, handle_of(names.wait_tensor)
    dispatcher_attributes, redistribution_globals = vars(names.dispatcher), vars(names.redistribution)
    TO_LOCAL_MARKS_PARAMETERS = names.TO_LOCAL_MARKS_PARAMETERS
    TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL = names.TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL
    REDISTRIBUTE_BACKWARD_IS_NESTED = names.REDISTRIBUTE_BACKWARD_IS_NESTED
    DYNAMO_GUARDS_ON_DESCRIPTORS = names.DYNAMO_GUARDS_ON_DESCRIPTORS
    shim.to_local_fills_gradient = names.TO_LOCAL_FILLS_GRADIENT
    return 0


cdef int bind_core(core) except -1:
    global Spec, CoreStridedShard, CORE_PARTIALS, CORE_SUM, local_shape
    CORE_PARTIALS = core.Partial, core.Opaque  # the opaque ones that are planned for are a norm's and a mask's
    Spec, CoreStridedShard, CORE_SUM, local_shape = core.Spec, core.StridedShard, core.Partial(), core.local_shape
    return 0


cdef int bind_corrections(corrections) except -1:
    global for_corrections, known_values, view_copies, view_bases, stale_copies
    for_corrections, records, known_values = corrections, corrections.records, corrections.facts
    view_copies, view_bases, stale_copies = records.copies, records.copies_of, records.stale
    return 0


cdef inline str text_of(reason):
    """Of a `Reason`, or of one with a detail."""
    return None if reason is None else str(reason)


cdef object call_python(function, tuple arguments):
    """With Dynamo off, which would compile `function` if we were called from inside a compiled region."""
    callback = set_eval_frame(None)
    try:
        return function(*arguments)
    finally:
        set_eval_frame(callback)


def call_without_dynamo(function, *arguments):
    return call_python(function, arguments)


cdef inline object new_record(kind, tuple fields):
    """A named tuple, without running its constructor, which is Python."""
    return tuple.__new__(kind, fields)


cdef inline bint only_explicit_redistribution() except -1:
    """Whether torch must be left to report each redistribution that the user did not ask for."""
    return getattr(explicit_redistribution, ACTIVE_CONTEXT, None) is not None


cdef inline const Op* handle_of(op) except NULL:
    schema = torch_names.schema_of(op)
    return shim.find_op(schema.name.encode(), schema.overload_name.encode())
