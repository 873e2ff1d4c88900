# from_local, to_local, redistribute and full_tensor.
#
# A call that falls back, as one with bad arguments does, goes to torch's own function, which raises its own errors.

cdef Counters from_local_counters = counters_for("from_local")
cdef Counters to_local_counters = counters_for("to_local")
cdef Counters redistribute_counters = counters_for("redistribute")
cdef Counters full_tensor_counters = counters_for("full_tensor")
cdef object UNSET = object()  # for an argument that not every torch takes


def from_local(
    local_tensor, device_mesh=None, placements=None, *, run_check=False, shape=None, stride=None, grad_placements=UNSET
):
    cdef Key key
    cdef BoundaryPlan plan
    cdef shim.OneCall one_call
    cdef shim.ProfilerRange profiled
    one_call.enter()
    wanted = None if grad_placements is UNSET else grad_placements
    key.push_back(FROM_LOCAL_KEY)
    key.push_back(<int64_t><PyObject*>device_mesh)
    if run_check is not False:
        reason = "run_check is on"
    elif grad_placements is not UNSET and not FROM_LOCAL_TAKES_GRAD_PLACEMENTS:
        reason = "this torch's from_local has no grad_placements"
    elif type(device_mesh) is not TorchMesh:
        reason = "the mesh is implicit, or a subclass"
    elif (<Bypassed>bypassed_forward[<int>shim.FROM_LOCAL]).any_patched():
        reason = PATCHED
    elif not write_local(key, local_tensor):
        reason = ODD_LOCAL
    elif not (
        write_placements(key, placements)
        and write_placements(key, wanted)
        and write_sizes(key, shape)
        and write_sizes(key, stride)
    ):
        reason = UNKEYABLE
    else:
        reason = reason_against_input(tensor_of(<PyObject*>local_tensor))
    if reason is None and shim.switched_on:
        plan = cached_boundary_plan(key, device_mesh)
        if plan is None or verifying:
            call = new_record(FromLocalCall, (local_tensor, device_mesh, placements, shape, stride, wanted))
            plan = make_or_verify(key, plan, call, None, device_mesh, from_local_counters)
        reason = plan.fallback_reason
    if reason is not None or not shim.switched_on:
        count_fallback(from_local_counters, reason)
        given = {} if grad_placements is UNSET else {"grad_placements": grad_placements}
        return torch_names.stock_boundary["from_local"](
            local_tensor, device_mesh, placements, run_check=run_check, shape=shape, stride=stride, **given
        )

    from_local_counters.count(HIT)
    profiled.enter("_FromTorchTensor")
    dtensor = plan.output.wrap(view_of(local_tensor), plan.output.fresh_spec(device_mesh))
    record_node(shim.FROM_LOCAL, local_tensor, dtensor, plan, device_mesh)
    return dtensor


class StaticFromLocal(staticmethod):
    """Gives our `from_local`, but holds torch's as `__func__`, which is what Dynamo traces and guards on."""

    def __get__(self, instance, owner=None):
        # Through an instance, Dynamo's guard does the lookup itself, and must find what was traced.
        if instance is not None or (not DYNAMO_GUARDS_ON_DESCRIPTORS and dynamo_may_be_asking()):
            return self.__func__
        return from_local


cdef inline bint dynamo_may_be_asking() except -1:
    """Whether this thread may be checking guards, or making them."""
    return torch_function_is_off() or dynamo_thread_state.__dict__.get(COMPILE_CONTEXT) is not None


def to_local(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    cdef bint served = shim.switched_on and Py_TYPE(self) == shim.dtensor_type
    cdef bint is_parameter = served and TO_LOCAL_MARKS_PARAMETERS and getattr(self, IS_PARAMETER, False)
    if served and not is_parameter and not grad_mode() and slot(<PyObject*>self, LOCAL_SLOT):
        to_local_counters.count(HIT)
        return local_of(self)
    one_call.enter()
    if not served:
        local = count_fallback(to_local_counters, SUBCLASS)
    else:
        local = unwrap_parameter(self, grad_placements) if is_parameter else unwrap_recording(self, grad_placements)
    return torch_names.stock_boundary["to_local"](self, grad_placements=grad_placements) if local is None else local


cdef object unwrap_parameter(parameter, grad_placements):
    """The local tensor of an nn.Parameter must pass for one too, without the stored tensor being marked."""
    if grad_mode():
        local = unwrap_recording(parameter, grad_placements)
    elif observed() or not is_ordinary(slot(<PyObject*>parameter, LOCAL_SLOT)):
        return count_fallback(to_local_counters, OBSERVED if observed() else ODD_LOCAL)
    else:
        local = local_of(parameter)
        to_local_counters.count(HIT)
        if not getattr(local, IS_PARAMETER, False):
            local = view_of(local)
    if local is not None:
        setattr(local, IS_PARAMETER, True)
    return local


cdef object unwrap_recording(dtensor, grad_placements):
    """A view of the local tensor that autograd links to `dtensor`, or None if that is left to stock."""
    cdef Key key
    cdef Ref spec, mesh
    cdef BoundaryPlan plan = None
    cdef shim.ProfilerRange profiled
    if (<Bypassed>bypassed_forward[<int>shim.TO_LOCAL]).any_patched():
        return count_fallback(to_local_counters, PATCHED)
    reason = identify_input(dtensor, &spec, &mesh)
    if reason is not None:
        return count_fallback(to_local_counters, reason)
    local = local_of(dtensor)
    key.push_back(TO_LOCAL_KEY)
    write_pair(key, <int64_t>spec.get(), <int64_t>mesh.get())
    if not (write_local(key, local) and write_placements(key, grad_placements)):
        return count_fallback(to_local_counters, UNKEYABLE)
    if records_grad(tensor_of(<PyObject*>dtensor)):
        plan = cached_boundary_plan(key, <object>mesh.get())
        if plan is None or verifying:
            call = new_record(ToLocalCall, (<object>spec.get(), local, grad_placements))
            plan = make_or_verify(key, plan, call, <object>spec.get(), <object>mesh.get(), to_local_counters)
        if plan.fallback_reason is not None:
            return count_fallback(to_local_counters, plan.fallback_reason)

    to_local_counters.count(HIT)
    profiled.enter("_ToTorchTensor")
    view = view_of(local)
    if plan is not None:
        record_node(shim.TO_LOCAL, dtensor, view, plan, <object>mesh.get())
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
    if (<Bypassed>bypassed_forward[<int>shim.REDISTRIBUTE]).any_patched():
        return count_fallback(redistribute_counters, PATCHED)
    reason = identify_input(dtensor, &spec, &own_mesh)
    if reason is not None:
        return count_fallback(redistribute_counters, reason)
    local, torch_spec = local_of(dtensor), <object>slot(<PyObject*>dtensor, SPEC_SLOT)
    if mesh is None:
        mesh = <object>own_mesh.get()
    key.push_back(REDISTRIBUTE_KEY)
    write_pair(key, <int64_t>spec.get(), <int64_t><PyObject*>mesh)
    write_pair(key, async_op, <int64_t>tensor_of(<PyObject*>local).scalar_type())
    if not (
        type(mesh) is TorchMesh
        and write_placements(key, placements)
        and write_dtype(key, forward_dtype)
        and write_dtype(key, backward_dtype)
    ):
        return count_fallback(redistribute_counters, UNKEYABLE)
    cdef BoundaryPlan plan = cached_boundary_plan(key, mesh)
    if plan is None or verifying:
        arguments = <object>spec.get(), local.dtype, mesh, placements, async_op, forward_dtype, backward_dtype
        call = new_record(RedistributeCall, arguments)
        plan = make_or_verify(key, plan, call, <object>spec.get(), mesh, redistribute_counters)
    if plan.fallback_reason is not None:
        return count_fallback(redistribute_counters, plan.fallback_reason)

    redistribute_counters.count(HIT)
    profiled.enter("Redistribute")
    local = plan.run(local, mesh, not async_op)
    result = plan.output.wrap(local, torch_spec if plan.keeps_spec else plan.output.fresh_spec(mesh))
    record_node(shim.REDISTRIBUTE, dtensor, result, plan, mesh)
    return result


def full_tensor(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    cdef Ref spec, mesh
    one_call.enter()
    reason = None
    if shim.switched_on:
        reason = PATCHED if bypassed_by_full_tensor.any_patched() else identify_input(self, &spec, &mesh)
    if reason is not None or not shim.switched_on:
        count_fallback(full_tensor_counters, reason)
        return torch_names.stock_boundary["full_tensor"](self, grad_placements=grad_placements)
    full_tensor_counters.count(HIT)
    placements = (torch_names.REPLICATE,) * len((<object>spec.get()).layout.placements)
    whole = self.redistribute(placements=placements, async_op=False)
    local = unwrap_recording(whole, grad_placements)
    return torch_names.unwrap_on_stock(whole, grad_placements) if local is None else local


cdef inline int record_node(shim.Direction direction, source, result, BoundaryPlan plan, mesh) except -1:
    if records_grad(tensor_of(<PyObject*>source)):
        plan.direction = direction
        shim.record(direction, tensor_of(<PyObject*>source), tensor_of(<PyObject*>result), plan, mesh)
    return 0
