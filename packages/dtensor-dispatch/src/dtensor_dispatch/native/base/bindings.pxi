# What Python hands over once. This module imports nothing, so that it works under any package name.

cdef object torch_names  # the package's _torch module

# From torch.
cdef Py_ssize_t LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT
cdef str IS_PARAMETER, CUSTOM_HANDLERS, ACTIVE_CONTEXT, ROOT_MESH, FLATTENED_MESHES
cdef object TorchSpec, TorchMesh, TorchSize, TensorMeta, TorchParameter, TorchModule, TorchLinear
cdef object TorchShard, TorchStridedShard, TorchReplicate, TorchPartial
cdef object explicit_redistribution, set_eval_frame, PYTHON_DECOMPOSITION
cdef dict dispatcher_attributes, redistribution_globals, replayable_handlers
cdef tuple redistribution_switches, MODES_THAT_TORCH_ASKS
cdef object mode_at, tracks_random_ops
cdef const Op* wait_op
cdef const Op* unsafe_view_op
cdef const Op* linear_op
cdef const Op* matmul_op
cdef bint FROM_LOCAL_TAKES_GRAD_PLACEMENTS, TO_LOCAL_MARKS_PARAMETERS
cdef bint TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL, REDISTRIBUTE_BACKWARD_IS_NESTED

# From Dynamo.
cdef bint DYNAMO_GUARDS_ON_DESCRIPTORS
cdef str COMPILE_CONTEXT
cdef object dynamo_thread_state, torch_function_is_off

# From dtensor-core.
cdef object Spec, CoreStridedShard, local_shape

# From the planner (_planning/planner.py): its methods, and the records that they take.
cdef object read_signature, identify_spec, identify_plain, plan_op, plan_boundary, plan_redistribute
cdef object redistribute_on_stock, record_script, listen_to_handler, verify_plan, verify_handler
cdef object OpCall, RedistributionRecord, FromLocalCall, ToLocalCall, RedistributeCall, BackwardCall
cdef object plan_derivative, apply_derivative, traced_derivative, verify_derivative, PartRecord, CompositeCall

# From the corrections (_runtime/corrections.py). The tables are by the address of a storage, and nearly always empty.
cdef object for_corrections
cdef dict view_copies, view_bases
cdef set stale_copies

cdef tuple DIRECTIONS = ("from_local", "to_local", "redistribute")  # in the order of shim.Direction
cdef bint verifying = False


cdef int bind_torch(names) except -1:
    global torch_names, LOCAL_SLOT, SPEC_SLOT, ELEM_SLOT, COMPLETED_SLOT
    global IS_PARAMETER, CUSTOM_HANDLERS, ACTIVE_CONTEXT, ROOT_MESH, FLATTENED_MESHES
    global TorchSpec, TorchMesh, TorchSize, TensorMeta, TorchParameter
    global TorchShard, TorchStridedShard, TorchReplicate, TorchPartial, explicit_redistribution, set_eval_frame
    global dispatcher_attributes, redistribution_globals, redistribution_switches, wait_op
    global TorchModule, TorchLinear, PYTHON_DECOMPOSITION, unsafe_view_op, linear_op, matmul_op
    global MODES_THAT_TORCH_ASKS, mode_at, tracks_random_ops, replayable_handlers
    torch_names = names
    MODES_THAT_TORCH_ASKS, mode_at = names.MODES_THAT_TORCH_ASKS, names.mode_at
    tracks_random_ops, replayable_handlers = names.tracks_random_ops, names.LOSS_HANDLERS
    shim.tensor_type = <PyTypeObject*>names.torch.Tensor
    shim.dtensor_type = <PyTypeObject*>names.DTensor
    shim.async_type = <PyTypeObject*>names.AsyncCollectiveTensor
    LOCAL_SLOT, SPEC_SLOT = [offset_of(names.DTensor, name) for name in names.DTENSOR_SLOTS]
    ELEM_SLOT, COMPLETED_SLOT = [offset_of(names.AsyncCollectiveTensor, name) for name in names.ASYNC_TENSOR_SLOTS]
    IS_PARAMETER, CUSTOM_HANDLERS, ACTIVE_CONTEXT = names.IS_PARAMETER, names.CUSTOM_HANDLERS, names.ACTIVE_CONTEXT
    ROOT_MESH, FLATTENED_MESHES = names.ROOT_MESH, names.FLATTENED_MESHES
    TorchSpec, TorchMesh, TorchSize = names.DTensorSpec, names.DeviceMesh, names.torch.Size
    TensorMeta, TorchParameter = names.TensorMeta, names.torch.nn.Parameter
    TorchModule, TorchLinear, PYTHON_DECOMPOSITION = names.torch.nn.Module, names.torch.nn.Linear, names.COMPOSITE_KEY
    TorchShard, TorchStridedShard = names.Shard, names.StridedShard
    TorchReplicate, TorchPartial = names.Replicate, names.Partial
    explicit_redistribution, set_eval_frame = names.explicit_redistribution, names.set_eval_frame
    dispatcher_attributes, redistribution_globals = vars(names.dispatcher), vars(names.redistribution)
    redistribution_switches, wait_op = names.REDISTRIBUTION_SWITCHES, handle_of(names.wait_tensor)
    aten = names.torch.ops.aten
    unsafe_view_op = handle_of(names.unsafe_view)
    linear_op, matmul_op = handle_of(aten.linear.default), handle_of(aten.matmul.default)
    return 0


cdef int bind_version_differences(names) except -1:
    global FROM_LOCAL_TAKES_GRAD_PLACEMENTS, TO_LOCAL_MARKS_PARAMETERS
    global TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL, REDISTRIBUTE_BACKWARD_IS_NESTED
    FROM_LOCAL_TAKES_GRAD_PLACEMENTS = names.FROM_LOCAL_TAKES_GRAD_PLACEMENTS
    TO_LOCAL_MARKS_PARAMETERS = names.TO_LOCAL_MARKS_PARAMETERS
    TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL = names.TO_LOCAL_BACKWARD_CALLS_FROM_LOCAL
    REDISTRIBUTE_BACKWARD_IS_NESTED = names.REDISTRIBUTE_BACKWARD_IS_NESTED
    shim.to_local_fills_gradient = names.TO_LOCAL_FILLS_GRADIENT
    return 0


cdef int bind_dynamo(names) except -1:
    global DYNAMO_GUARDS_ON_DESCRIPTORS, COMPILE_CONTEXT, dynamo_thread_state, torch_function_is_off
    DYNAMO_GUARDS_ON_DESCRIPTORS, COMPILE_CONTEXT = names.DYNAMO_GUARDS_ON_DESCRIPTORS, names.COMPILE_CONTEXT
    dynamo_thread_state, torch_function_is_off = names.dynamo_thread_state, names.torch_function_is_off
    return 0


cdef int bind_core(core) except -1:
    global Spec, CoreStridedShard, local_shape
    Spec, CoreStridedShard, local_shape = core.Spec, core.StridedShard, core.local_shape
    return 0


cdef int bind_planner(planner) except -1:
    global read_signature, identify_spec, identify_plain, plan_op, plan_boundary, plan_redistribute
    global redistribute_on_stock, record_script, listen_to_handler, verify_plan, verify_handler
    global OpCall, RedistributionRecord, FromLocalCall, ToLocalCall, RedistributeCall, BackwardCall
    global plan_derivative, apply_derivative, traced_derivative, verify_derivative, PartRecord, CompositeCall
    read_signature, identify_spec, identify_plain = planner.signature, planner.identify, planner.identify_plain
    plan_op, plan_boundary, plan_redistribute = planner.plan_op, planner.plan_boundary, planner.plan_redistribute
    redistribute_on_stock, verify_plan = planner.redistribute_on_stock, planner.verify
    record_script, listen_to_handler = planner.record_script, planner.listen_to_handler
    verify_handler = planner.verify_handler
    plan_derivative, apply_derivative = planner.plan_derivative, planner.apply_derivative
    traced_derivative, verify_derivative = planner.traced_derivative, planner.verify_derivative
    records = planner.records
    PartRecord, CompositeCall = records.Part, records.CompositeCall
    OpCall, RedistributionRecord, BackwardCall = records.OpCall, records.Redistribution, records.BackwardCall
    FromLocalCall, ToLocalCall, RedistributeCall = records.FromLocalCall, records.ToLocalCall, records.RedistributeCall
    return 0


cdef int bind_corrections(corrections) except -1:
    global for_corrections, view_copies, view_bases, stale_copies
    for_corrections, stale_copies = corrections, corrections.stale
    view_copies, view_bases = corrections.copies, corrections.bases
    return 0


cdef object call_python(function, tuple arguments):
    """With Dynamo off, which would compile `function` if we were called from inside a compiled region."""
    callback = set_eval_frame(None)
    try:
        return function(*arguments)
    finally:
        set_eval_frame(callback)


cdef inline object new_record(kind, tuple fields):
    """A named tuple, without running its constructor, which is Python."""
    return tuple.__new__(kind, fields)


cdef inline bint only_explicit_redistribution() except -1:
    """Whether torch must be left to report each redistribution that the user did not ask for."""
    return getattr(explicit_redistribution, ACTIVE_CONTEXT, None) is not None


cdef inline const Op* handle_of(op) except NULL:
    schema = torch_names.schema_of(op)
    return shim.find_op(schema.name.encode(), schema.overload_name.encode())
