# Packing the gradients of a group for their reduction, and handing each parameter its part of the result.

cimport sharding


def local_gradient(parameter, grad):
    """Under spmd_types, torch wraps a gradient only to see if it must be redistributed, which few must."""
    cdef Py_ssize_t dim
    if not is_plain(<PyObject*>grad) or tensor_of(<PyObject*>grad).requires_grad():
        return NotImplemented
    if not (parameter.is_spmd_types and parameter.is_dtensor):
        return NotImplemented if parameter.is_spmd_types or parameter.is_dtensor else grad
    has, wanted = parameter._spmd_grad_placements, parameter._unsharded_dtensor_spec.placements
    exempt = parameter._dp_dim_indices if parameter.mesh_info.is_spmd_mesh else ()
    if len(has) != len(wanted) or any([dim not in exempt and has[dim] != wanted[dim] for dim in range(len(has))]):
        return NotImplemented
    return grad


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


def wrap_gradient(parameter, tensor):
    """Removable once making a DTensor takes no Python."""
    if not is_plain(<PyObject*>tensor) or type(parameter) is not FsdpParameter:
        return NotImplemented
    cdef const Tensor* local = &tensor_of(<PyObject*>tensor)
    cdef vector[int64_t] strides, sizes = parameter.sharded_size
    if local.requires_grad() or not local.sizes().equals(Ints(sizes)):
        return NotImplemented
    torch_spec, dtype = parameter._sharding_spec, shim.dtype_to_python(<int64_t>local.scalar_type())
    torch_spec = getattr(parameter, "_sharding_spec_by_dtype", {}).get(dtype, torch_spec)
    meta = torch_spec.tensor_meta if type(torch_spec) is TorchSpec else None
    if meta is None or meta.dtype is not dtype:
        return NotImplemented
    sizes, strides = meta.shape, meta.stride
    return new_dtensor(tensor, torch_spec, Ints(sizes), Ints(strides))
