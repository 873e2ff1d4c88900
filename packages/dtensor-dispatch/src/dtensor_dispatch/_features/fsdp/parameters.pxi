# Giving the modules of a group their whole parameters, and their shards again.
#
# These loops keep nothing from one step to the next, so there is nothing that could go out of date. A parameter with
# tied modules, a subclass or a method of its own is left to torch.

cimport sharding

cdef tuple SWITCHING = (
    "to_sharded", "to_unsharded", "_setattr_on_modules", "free_unsharded_param", "free_all_gather_outputs"
)


cdef inline bint is_as_torch_made_it(parameter, tuple methods) except -1:
    if type(parameter) is not FsdpParameter:
        return False
    cdef dict fields = shim.PyObject_GenericGetDict(parameter, NULL)
    for name in methods:
        if name in fields:
            return False
    return True


cdef inline bint is_extended(parameter) except -1:
    return hasattr(parameter.sharded_param._local_tensor, "fsdp_pre_all_gather")


cdef inline dict registry_of(parameter):
    """The one dict in which torch would put this parameter, or None if it would do anything more."""
    if not is_as_torch_made_it(parameter, SWITCHING):
        return None
    info = parameter._module_info
    module, usual = info.module, fsdp.USUAL_SETATTR
    if info.shared_modules or shim.class_attribute(Py_TYPE(module), "__setattr__") != <PyObject*>usual:
        return None
    registry = module._parameters
    return <dict>registry if type(registry) is dict else None


cdef inline bint are_plain(tensors) except -1:
    for tensor in tensors:
        if not is_plain(<PyObject*>tensor):
            return False
    return True


def unshard_group(group):
    if group._sharded_state is UNSHARDED:
        return None
    for parameter in group.fsdp_params:
        registry, whole = registry_of(parameter), parameter._unsharded_param
        if registry is None or parameter.sharded_state is not SHARDED or (
            shim.checked_tensor(whole).requires_grad() != shim.checked_tensor(parameter.sharded_param).requires_grad()
        ):
            parameter.to_unsharded()
        else:
            registry[parameter._module_info.param_name] = whole
            parameter.sharded_state = UNSHARDED
    group._sharded_state = UNSHARDED


def reshard_group(group):
    if group._sharded_state is SHARDED:
        return None
    if group._all_gather_result is not None:
        return NotImplemented
    for parameter in group.fsdp_params:
        registry = registry_of(parameter)
        held = None if registry is None else [*parameter.all_gather_outputs, *parameter._unsharded_inner_tensors]
        if held is None or not are_plain(held) or getattr(parameter, "keep_unsharded_storage", False):
            parameter.to_sharded()
            continue
        registry[parameter._module_info.param_name] = parameter.sharded_param
        for tensor in held:
            sharding.resize_memory(tensor_of(<PyObject*>tensor), False)
        parameter.sharded_state = SHARDED
    group._sharded_state = SHARDED
