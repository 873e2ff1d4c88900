# Gathering the parameters of a group. The streams, events and collectives are those of torch, in the same order.

cimport sharding

cdef tuple ALLOCATING = ("init_all_gather_outputs", "alloc_all_gather_outputs")


def gather_group(fsdp_params, group, async_op, all_gather_copy_in_stream, all_gather_stream, device, all_gather_comm):
    cdef shim.WithoutGrad no_grad
    no_grad.enter()
    ranks, rank, on_stream = group.size(), group.rank(), getattr(torch_names.torch, device.type).stream
    with on_stream(all_gather_copy_in_stream):
        shards, dtypes, lengths, dtype = stored_shards(fsdp_params) or prepared_shards(fsdp_params)
        sizes = [shim.checked_tensor(shard).numel() for shard in shards]
        gathered = all_gather_comm.allocate((sum(sizes) * ranks,), dtype=dtype, device=device)
        if is_plain(<PyObject*>gathered) and are_plain(shards) and device.type != "meta":
            own = copy_shards_in(gathered, shards, rank)
        else:
            own, gathered = torch_names.torch.ops.fsdp.all_gather_copy_in(shards, gathered, sizes, sum(sizes), rank)
    all_gather_stream.wait_stream(all_gather_copy_in_stream)
    with on_stream(all_gather_stream):
        work = all_gather_comm(output_tensor=gathered, input_tensor=own, group=group, async_op=async_op)
        return new_record(fsdp.GatherResult, (gathered, all_gather_stream.record_event(), work, dtypes, lengths, sizes))


cdef inline object copy_shards_in(gathered, list shards, int64_t rank):
    return shim.THPVariable_Wrap(sharding.copy_shards_in(tensor_of(<PyObject*>gathered), tensors_in(shards), rank))


cdef tuple stored_shards(parameters):
    """If all are gathered from where they are stored, in one dtype. Otherwise None."""
    cdef int64_t common = NO_CAST, sent
    shards, lengths = [], []
    for parameter in parameters:
        if type(parameter) is not FsdpParameter or parameter.sharded_state is not SHARDED or is_extended(parameter):
            return None
        shard, cast = parameter._sharded_param_data, parameter.param_dtype
        if parameter.offload_to_cpu or getattr(parameter, "needs_nonzero_dim_padding", False):
            return None
        if not is_plain(<PyObject*>shard) or not (cast is None or shim.THPDtype_Check(cast)):
            return None
        sent = <int64_t>tensor_of(<PyObject*>shard).scalar_type() if cast is None else shim.dtype_from_python(cast)
        if common not in (NO_CAST, sent):
            return None
        common = sent
        shards.append(shard)
        lengths.append([tensor_of(<PyObject*>shard).numel()])
    dtype = shim.dtype_to_python(common)
    return shards, [[dtype] for _ in shards], lengths, dtype


cdef tuple prepared_shards(parameters):
    """By torch's own functions, which call the extensions."""
    inputs = fsdp.copies._get_param_all_gather_inputs(parameters)
    dtypes, lengths, dtype = fsdp.copies._get_all_gather_input_metadatas(inputs)
    shards = [shard for of_one in inputs for shard in of_one]
    if dtype is torch_names.torch.uint8:
        shards = [shard.view(dtype) for shard in shards]
    return shards, dtypes, lengths, dtype


cdef vector[Tensor] tensors_in(objects) except *:
    cdef vector[Tensor] tensors
    for given in objects:
        tensors.push_back(shim.checked_tensor(given))
    return tensors


def copy_group_out(all_gather_result, fsdp_params, group, **options):
    """For parameters that have been gathered before."""
    cdef vector[sharding.GatherTarget] targets
    cdef size_t i
    gathered, event, work, _, _, sizes = all_gather_result
    if options.get("all_gather_output_fn", fsdp.DEFAULT_COPY) is not fsdp.DEFAULT_COPY:
        return NotImplemented
    for parameter in fsdp_params:
        if not add_targets(targets, parameter):
            return NotImplemented
    if not is_plain(<PyObject*>gathered) or <Py_ssize_t>targets.size() != len(sizes):
        return NotImplemented
    cdef int64_t ranks = group.size()
    for i in range(targets.size()):
        if not targets[i].takes(tensor_of(<PyObject*>gathered), ranks * <int64_t>sizes[i]):
            return NotImplemented
    if event is not None:
        getattr(torch_names.torch, gathered.device.type).current_stream().wait_event(event)
    if work is not None and isinstance(work, torch_names.torch.distributed.Work):
        work.wait()
    for i in range(targets.size()):
        sharding.resize_memory(targets[i].whole, True)
    sharding.copy_gathered_out(tensor_of(<PyObject*>gathered), targets, ranks)


cdef bint add_targets(vector[sharding.GatherTarget]& targets, parameter) except -1:
    cdef sharding.GatherTarget target
    if not is_as_torch_made_it(parameter, ALLOCATING):
        return False
    outputs, dim = parameter.all_gather_outputs, parameter.fsdp_placement.dim
    if fsdp.KEEPS_LAYOUTS and (dim or is_extended(parameter)):
        slabs = [layout.outer_size for layout in parameter.all_gather_output_layouts]
    elif not dim:
        slabs = [1] * len(outputs)
    elif parameter.sharded_state is SHARDED and not is_extended(parameter):
        slabs = [parameter.padded_sharded_param_size[:dim].numel()]
    else:
        return False
    if not outputs or len(slabs) != len(outputs) or not are_plain(outputs):
        return False
    for output, count in zip(outputs, slabs):
        target.whole, target.slabs = tensor_of(<PyObject*>output), count
        targets.push_back(target)
    return True


def allocate_buffer(allocator, size, *, dtype, device):
    """For gathers and reductions alike. The device is in use, since it holds the parameters."""
    if type(size) is not tuple or len(size) != 1 or type(size[0]) is not int:
        return NotImplemented
    if not shim.THPDtype_Check(dtype) or type(device) is not torch_names.torch.device:
        return NotImplemented
    return shim.THPVariable_Wrap(sharding.new_buffer(size[0], shim.dtype_from_python(dtype), device))
