# from_local, to_local, redistribute and full_tensor, and the backward of each.
#
# Whatever is declined, bad arguments included, goes to torch's own function, which raises its own
# errors.

cdef Tally from_local_tally = tally_for("from_local")
cdef Tally to_local_tally = tally_for("to_local")
cdef Tally redistribute_tally = tally_for("redistribute")
cdef Tally full_tensor_tally = tally_for("full_tensor")
cdef tuple backward_tallies = tuple([tally_for(f"{name} backward") for name in DIRECTIONS])


cdef inline str refusal_of_input(const Tensor& tensor):
    if observed():
        return OBSERVED
    if shim.has_tangent(tensor):
        return "forward-mode autograd"
    if inference_mode() and records_grad(tensor):
        return "grad mode is on inside inference mode"
    return None


cdef inline str identify_input(dtensor, Ref* spec, Ref* mesh):
    """If this returns None, the DTensor's slots may be read until Python code next runs."""
    if Py_TYPE(dtensor) != shim.dtensor_type:
        return SUBCLASS
    refusal = refusal_of_input(tensor_of(<PyObject*>dtensor)) or identify(<PyObject*>dtensor, spec, mesh)
    if refusal is not None:
        return refusal
    if slot(<PyObject*>dtensor, SPEC_SLOT) == NULL:
        return UNKEYABLE
    return None if is_ordinary(slot(<PyObject*>dtensor, LOCAL_SLOT)) else ODD_LOCAL


cdef inline bint records_grad(const Tensor& tensor) noexcept:
    return grad_mode() and tensor.requires_grad()


cdef inline object local_of(dtensor):
    return <object>slot(<PyObject*>dtensor, LOCAL_SLOT)


cdef inline object view_of(local):
    return shim.THPVariable_Wrap(shim.view_of(tensor_of(<PyObject*>local)))


def from_local(
    local_tensor, device_mesh=None, placements=None, *, run_check=False, shape=None, stride=None, grad_placements=None
):
    cdef Key key
    cdef Crossing crossing
    cdef shim.OneCall one_call
    cdef shim.ProfilerRange profiled
    one_call.enter()
    key.push_back(-1 - shim.FROM_LOCAL)
    key.push_back(<int64_t><PyObject*>device_mesh)
    if run_check is not False:
        refusal = "run_check is on"
    elif type(device_mesh) is not TorchMesh:
        refusal = "the mesh is implicit, or a subclass"
    elif any_patched(<tuple>bypassed_forward[<int>shim.FROM_LOCAL]):
        refusal = PATCHED
    elif not is_ordinary(<PyObject*>local_tensor):
        refusal = ODD_LOCAL
    elif not (
        write_local(key, local_tensor)
        and write_placements(key, placements)
        and write_placements(key, grad_placements)
        and write_sizes(key, shape)
        and write_sizes(key, stride)
    ):
        refusal = UNKEYABLE
    else:
        refusal = refusal_of_input(tensor_of(<PyObject*>local_tensor))
    if refusal is None and shim.switched_on:
        crossing = cached_crossing(key, device_mesh)
        if crossing is None or verifying:
            arguments = local_tensor, device_mesh, placements, shape, stride, grad_placements
            crossing = plan_crossing(key, crossing, "from_local", arguments, None, device_mesh, from_local_tally)
        refusal = crossing.refusal
    if refusal is not None or not shim.switched_on:
        count_refusal(from_local_tally, refusal)
        return torch_names.stock_boundary["from_local"](
            local_tensor, device_mesh, placements,
            run_check=run_check, shape=shape, stride=stride, grad_placements=grad_placements,
        )

    from_local_tally.count(CACHED)
    profiled.enter("_FromTorchTensor")
    dtensor = crossing.output.wrap(view_of(local_tensor), crossing.output.fresh_spec(device_mesh))
    record(shim.FROM_LOCAL, local_tensor, dtensor, crossing, device_mesh)
    return dtensor


class StaticFromLocal(staticmethod):
    """Gives our `from_local`, but holds torch's as `__func__`, which is what Dynamo traces and guards on."""

    def __get__(self, instance, owner=None):
        # Through an instance, Dynamo's guard does the lookup itself, and must find what was traced.
        return from_local if instance is None else self.__func__


def to_local(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    one_call.enter()
    if not shim.switched_on or Py_TYPE(self) != shim.dtensor_type:
        local = count_refusal(to_local_tally, SUBCLASS)
    elif getattr(self, "_is_param", False):
        local = unwrap_parameter(self, grad_placements)
    elif not grad_mode() and slot(<PyObject*>self, LOCAL_SLOT):
        to_local_tally.count(CACHED)
        return local_of(self)
    else:
        local = unwrap_recording(self, grad_placements)
    return torch_names.stock_boundary["to_local"](self, grad_placements=grad_placements) if local is None else local


cdef object unwrap_parameter(parameter, grad_placements):
    """The local tensor of an nn.Parameter must pass for one too, without the stored tensor being marked."""
    if grad_mode():
        local = unwrap_recording(parameter, grad_placements)
    elif observed() or not is_ordinary(slot(<PyObject*>parameter, LOCAL_SLOT)):
        return count_refusal(to_local_tally, OBSERVED if observed() else ODD_LOCAL)
    else:
        local = local_of(parameter)
        to_local_tally.count(CACHED)
        if not getattr(local, "_is_param", False):
            local = view_of(local)
    if local is not None:
        local._is_param = True
    return local


cdef object unwrap_recording(dtensor, grad_placements):
    """A view of the local tensor that autograd links to `dtensor`, or None if that is left to stock."""
    cdef Key key
    cdef Ref spec, mesh
    cdef Crossing crossing = None
    cdef shim.ProfilerRange profiled
    if any_patched(<tuple>bypassed_forward[<int>shim.TO_LOCAL]):
        return count_refusal(to_local_tally, PATCHED)
    refusal = identify_input(dtensor, &spec, &mesh)
    if refusal is not None:
        return count_refusal(to_local_tally, refusal)
    local = local_of(dtensor)
    key.push_back(-1 - shim.TO_LOCAL)
    write_pair(key, <int64_t>spec.get(), <int64_t>mesh.get())
    if not (write_local(key, local) and write_placements(key, grad_placements)):
        return count_refusal(to_local_tally, UNKEYABLE)
    if records_grad(tensor_of(<PyObject*>dtensor)):
        crossing = cached_crossing(key, <object>mesh.get())
        if crossing is None or verifying:
            arguments = <object>spec.get(), local, grad_placements
            crossing = plan_crossing(
                key, crossing, "to_local", arguments, <object>spec.get(), <object>mesh.get(), to_local_tally
            )
        if crossing.refusal is not None:
            return count_refusal(to_local_tally, crossing.refusal)

    to_local_tally.count(CACHED)
    profiled.enter("_ToTorchTensor")
    view = view_of(local)
    if crossing is not None:
        record(shim.TO_LOCAL, dtensor, view, crossing, <object>mesh.get())
    shim.mark_as_function_output(tensor_of(<PyObject*>view))
    return view


def redistribute(self, device_mesh=None, placements=None, *, async_op=False, forward_dtype=None, backward_dtype=None):
    cdef shim.OneCall one_call
    one_call.enter()
    result = try_redistribute(self, device_mesh, placements, async_op, forward_dtype, backward_dtype)
    if result is not None:
        return result
    return torch_names.stock_boundary["redistribute"](
        self, device_mesh, placements, async_op=async_op, forward_dtype=forward_dtype, backward_dtype=backward_dtype
    )


cdef object try_redistribute(dtensor, mesh, placements, bint async_op, forward_dtype, backward_dtype):
    cdef Key key
    cdef Ref spec, own_mesh
    cdef shim.ProfilerRange profiled
    if not shim.switched_on:
        return None
    if any_patched(<tuple>bypassed_forward[<int>shim.REDISTRIBUTE]):
        return count_refusal(redistribute_tally, PATCHED)
    refusal = identify_input(dtensor, &spec, &own_mesh)
    if refusal is not None:
        return count_refusal(redistribute_tally, refusal)
    local, torch_spec = local_of(dtensor), <object>slot(<PyObject*>dtensor, SPEC_SLOT)
    if mesh is None:
        mesh = <object>own_mesh.get()
    key.push_back(-1 - shim.REDISTRIBUTE)
    write_pair(key, <int64_t>spec.get(), <int64_t><PyObject*>mesh)
    write_pair(key, async_op, <int64_t>tensor_of(<PyObject*>local).scalar_type())
    if not (
        type(mesh) is TorchMesh
        and write_placements(key, placements)
        and write_dtype(key, forward_dtype)
        and write_dtype(key, backward_dtype)
    ):
        return count_refusal(redistribute_tally, UNKEYABLE)
    cdef Crossing crossing = cached_crossing(key, mesh)
    if crossing is None or verifying:
        arguments = <object>spec.get(), local.dtype, mesh, placements, async_op, forward_dtype, backward_dtype
        crossing = plan_crossing(key, crossing, "redistribute", arguments, <object>spec.get(), mesh, redistribute_tally)
    if crossing.refusal is not None:
        return count_refusal(redistribute_tally, crossing.refusal)

    redistribute_tally.count(CACHED)
    profiled.enter("Redistribute")
    local = crossing.carry(local, mesh, not async_op)
    result = crossing.output.wrap(local, torch_spec if crossing.keeps_spec else crossing.output.fresh_spec(mesh))
    record(shim.REDISTRIBUTE, dtensor, result, crossing, mesh)
    return result


def full_tensor(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    cdef Ref spec, mesh
    one_call.enter()
    refusal = None
    if shim.switched_on:
        refusal = PATCHED if any_patched(bypassed_by_full_tensor) else identify_input(self, &spec, &mesh)
    if refusal is not None or not shim.switched_on:
        count_refusal(full_tensor_tally, refusal)
        return torch_names.stock_boundary["full_tensor"](self, grad_placements=grad_placements)
    full_tensor_tally.count(CACHED)
    whole = self.redistribute(placements=(torch_names.REPLICATE,) * len(self._spec.placements), async_op=False)
    local = unwrap_recording(whole, grad_placements)
    return torch_names.tensor_api._ToTorchTensor.apply(whole, grad_placements) if local is None else local


def counting_as_fallback(str name, str reason, function):
    """`function`, a method of one of torch's own autograd nodes, counted under `name`."""
    tally = tally_for(name)

    def counted(*arguments):
        cdef shim.OneCall one_call
        one_call.enter()
        if shim.current_call().depth == 1:  # inside a call of ours, that call says what became of it
            count_refusal(tally, reason)
        return function(*arguments)

    return counted


cdef object count_refusal(Tally tally, str reason):
    if shim.switched_on:
        tally.decline(reason)
    return None


cdef inline int record(shim.Direction direction, source, result, Crossing crossing, mesh) except -1:
    if records_grad(tensor_of(<PyObject*>source)):
        crossing.direction = direction
        shim.record(direction, tensor_of(<PyObject*>source), tensor_of(<PyObject*>result), crossing, mesh)
    return 0


include "backward.pxi"
