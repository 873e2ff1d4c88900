# Packing the gradients of a group for their reduction, and handing each parameter its part of the result.

cimport sharding


def copy_gradients_in(unsharded_grads, reduce_scatter_input, world_size):
    """Removable once `fsdp::chunk_cat` no longer comes back to Python."""
    if grad_mode() or not (is_plain(<PyObject*>reduce_scatter_input) and are_plain(unsharded_grads)):
        return NotImplemented
    sharding.copy_gradients_in(tensor_of(<PyObject*>reduce_scatter_input), tensors_in(unsharded_grads), world_size)


def padded_size(tensor_size, dim0_factor):
    is_even = type(tensor_size) is TorchSize and tensor_size[0] % dim0_factor == 0
    return tensor_size if is_even else NotImplemented


def split_gradients(reduced, parameters, lengths, *rest):
    """Torch 2.15 gives the whole sizes for `lengths`, and then the number of ranks. The stream comes last."""
    cdef vector[int64_t] sizes, strides
    cdef int64_t start = 0
    if not (is_plain(<PyObject*>reduced) and parameters):
        return NotImplemented
    dtype = parameters[0].sharded_grad_dtype
    for parameter in parameters:
        if parameter.sharded_grad_dtype is not dtype or getattr(parameter, "needs_nonzero_dim_padding", False):
            return NotImplemented
    lengths = lengths if len(rest) == 1 else [size.numel() // rest[0] for size in lengths]
    if sum(lengths) != tensor_of(<PyObject*>reduced).numel():
        return NotImplemented
    if dtype is not None and dtype is not reduced.dtype:
        reduced = reduced.to(dtype)
        fsdp.copies.record_grad_output_stream(reduced, rest[len(rest) - 1])
    parts = []
    for parameter, length in zip(parameters, lengths):
        sizes, strides = parameter.sharded_size, parameter.contiguous_sharded_stride
        part = sharding.strided_part(shim.checked_tensor(reduced), Ints(sizes), Ints(strides), start)
        parts.append(shim.THPVariable_Wrap(move(part)))
        start += length
    return parts


def wrap_shard(local_tensor, sharding_spec):
    """Removable once making a DTensor takes no Python."""
    meta = sharding_spec.tensor_meta if type(sharding_spec) is TorchSpec else None
    if meta is None or not is_plain(<PyObject*>local_tensor) or tensor_of(<PyObject*>local_tensor).requires_grad():
        return NotImplemented
    cdef vector[int64_t] sizes = meta.shape, strides = meta.stride
    return new_dtensor(local_tensor, sharding_spec, Ints(sizes), Ints(strides))
