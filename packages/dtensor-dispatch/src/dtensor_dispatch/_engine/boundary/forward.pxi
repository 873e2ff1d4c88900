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
    cdef shim.OneCall one_call
    cdef Unwrapped made = None
    one_call.enter()
    if run_check is not False:
        count_fallback(from_local_counters, RUN_CHECK)
    elif grad_placements is not UNSET and not torch_names.FROM_LOCAL_TAKES_GRAD_PLACEMENTS:
        count_fallback(from_local_counters, NOT_IN_THIS_TORCH)
    else:
        wanted = None if grad_placements is UNSET else grad_placements
        made = try_from_local(local_tensor, device_mesh, placements, shape, stride, wanted)
    if made is not None:
        return made.wrap() if merging is None else noting_its_layer(made.wrap())
    given = {} if grad_placements is UNSET else {"grad_placements": grad_placements}
    return torch_names.stock_boundary["from_local"](
        local_tensor, device_mesh, placements, run_check=run_check, shape=shape, stride=stride, **given
    )


cdef Unwrapped try_from_local(local, mesh, placements, shape, stride, grad_placements):
    cdef Key key
    cdef shim.ProfilerRange profiled
    if not shim.switched_on:
        return None
    if mesh is None:
        mesh = call_python(torch_names.current_mesh, ())
    write_pair(key, FROM_LOCAL_KEY, <int64_t><PyObject*>mesh)
    if type(mesh) is not TorchMesh:
        reason = ODD_MESH
    elif (<Watch>boundary_watches[<int>shim.FROM_LOCAL]).objects():
        reason = PATCHED
    elif not write_local(key, local):
        reason = ODD_LOCAL
    elif not (
        write_placements(key, placements)
        and write_placements(key, grad_placements)
        and write_sizes(key, shape)
        and write_sizes(key, stride)
    ):
        reason = UNKEYABLE
    else:
        reason = reason_against_input(tensor_of(<PyObject*>local))
    if reason is not None:
        return count_fallback(from_local_counters, reason)
    cdef BoundaryPlan plan = cached_boundary_plan(key, mesh)
    if needs_planner(plan):
        call = new_record(planner.FromLocalCall, (local, mesh, placements, shape, stride, grad_placements))
        plan = make_or_verify(key, plan, call, None, mesh, from_local_counters)
    if plan.fallback_reason is not None:
        return count_fallback(from_local_counters, plan.fallback_reason)

    from_local_counters.count(HIT)
    profiled.enter("_FromTorchTensor")
    cdef Unwrapped result = result_of(plan.output, local, mesh)
    result.owes_view = True
    if observed() or shim.is_profiling():
        result.own_local()
    elif not (plan.view_keeps_strides and is_plain(<PyObject*>local)):
        view = result.own_local()
        plan.view_keeps_strides = tensor_of(<PyObject*>view).strides().equals(tensor_of(<PyObject*>local).strides())
    if records_grad(tensor_of(<PyObject*>local)):
        plan.direction = shim.FROM_LOCAL
        result.node = add_boundary_node(plan, shim.edge_from(tensor_of(<PyObject*>local)), mesh)
    return result


class StaticFromLocal(staticmethod):
    """Gives our `from_local`, but holds torch's as `__func__`, which is what Dynamo traces and guards on."""

    def __get__(self, instance, owner=None):
        # Through an instance, Dynamo's guard does the lookup itself, and must find what was traced.
        if instance is not None or (not DYNAMO_GUARDS_ON_DESCRIPTORS and dynamo_may_be_asking()):
            return self.__func__
        return from_local


cdef inline bint dynamo_may_be_asking() except -1:
    """Whether this thread may be checking guards, or making them."""
    state = torch_names.dynamo_thread_state.__dict__
    return torch_names.torch_function_is_off() or state.get("compile_context") is not None


def to_local(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    cdef bint served = shim.switched_on and Py_TYPE(self) == shim.dtensor_type
    cdef bint is_parameter = served and TO_LOCAL_MARKS_PARAMETERS and getattr(self, IS_PARAMETER, False)
    if served and is_stale(slot(<PyObject*>self, LOCAL_SLOT)):
        one_call.enter()
        count_fallback(to_local_counters, STALE)
        return torch_names.stock_boundary["to_local"](self, grad_placements=grad_placements)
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
    else:
        reason = reason_against_observers()
        if reason is not None or not can_be_local(slot(<PyObject*>parameter, LOCAL_SLOT)):
            return count_fallback(to_local_counters, reason or ODD_LOCAL)
        local = local_of(parameter)
        to_local_counters.count(HIT)
        if not getattr(local, IS_PARAMETER, False):
            local = view_of(local)
    if local is not None:
        setattr(local, IS_PARAMETER, True)
    return local


cdef object unwrap_recording(value, grad_placements):
    """A view of the local tensor that autograd links to `value`, or None if that is left to stock."""
    cdef Key key
    cdef BoundaryPlan plan = None
    cdef shim.ProfilerRange profiled
    cdef shim.PendingNode node
    if (<Watch>boundary_watches[<int>shim.TO_LOCAL]).objects():
        return count_fallback(to_local_counters, PATCHED)
    cdef Unwrapped source = take_input(value)
    if source.refusal is not None:
        return count_fallback(to_local_counters, source.refusal)
    key.push_back(TO_LOCAL_KEY)
    write_pair(key, <int64_t><PyObject*>source.spec, <int64_t><PyObject*>source.mesh)
    if not (write_local(key, source.local) and write_placements(key, grad_placements)):
        return count_fallback(to_local_counters, UNKEYABLE)
    if grad_mode() and source.requires_grad():
        plan = cached_boundary_plan(key, source.mesh)
        if needs_planner(plan):
            call = new_record(planner.ToLocalCall, (source.spec, source.local, grad_placements))
            plan = make_or_verify(key, plan, call, source.spec, source.mesh, to_local_counters)
        if plan.fallback_reason is not None:
            return count_fallback(to_local_counters, plan.fallback_reason)

    to_local_counters.count(HIT)
    profiled.enter("_ToTorchTensor")
    view = view_of(source.own_local())
    if plan is not None:
        node = node_after(source, shim.TO_LOCAL, plan, source.mesh)
        node.attach(tensor_of(<PyObject*>view))
    shim.mark_as_function_output(tensor_of(<PyObject*>view))
    return view


def redistribute(self, device_mesh=None, placements=None, *, async_op=False, forward_dtype=None, backward_dtype=None):
    cdef shim.OneCall one_call
    one_call.enter()
    if merging is None or not shim.switched_on or Py_TYPE(self) != shim.dtensor_type or placements is None:
        return redistribute_alone(self, device_mesh, placements, async_op, forward_dtype, backward_dtype)
    arguments = redistribute_alone, self, device_mesh, placements, async_op, forward_dtype, backward_dtype
    return call_python(merging.redistribute, arguments)


def redistribute_alone(dtensor, mesh, placements, async_op, forward_dtype, backward_dtype):
    result = try_redistribute(dtensor, mesh, placements, async_op, forward_dtype, backward_dtype, False)
    if result is not None:
        return result.wrap()
    return torch_names.stock_boundary["redistribute"](
        dtensor, mesh, placements, async_op=async_op, forward_dtype=forward_dtype, backward_dtype=backward_dtype
    )


cdef Unwrapped try_redistribute(value, mesh, placements, bint async_op, forward_dtype, backward_dtype, bint merges):
    """With `merges`, a call that could share a collective is left to `redistribute`, and is not counted."""
    cdef Key key
    cdef shim.ProfilerRange profiled
    if not shim.switched_on:
        return None
    if (<Watch>boundary_watches[<int>shim.REDISTRIBUTE]).objects():
        return count_fallback(redistribute_counters, PATCHED)
    cdef Unwrapped source = take_input(value)
    if source.refusal is not None:
        return count_fallback(redistribute_counters, source.refusal)
    torch_spec = None if source.dtensor is None else <object>slot(<PyObject*>source.dtensor, SPEC_SLOT)
    if mesh is None:
        mesh = source.mesh
    key.push_back(REDISTRIBUTE_KEY)
    write_pair(key, <int64_t><PyObject*>source.spec, <int64_t><PyObject*>mesh)
    write_pair(key, async_op, <int64_t>tensor_of(<PyObject*>source.local).scalar_type())
    if not (
        type(mesh) is TorchMesh
        and write_placements(key, placements)
        and write_dtype(key, forward_dtype)
        and write_dtype(key, backward_dtype)
    ):
        return count_fallback(redistribute_counters, UNKEYABLE)
    cdef BoundaryPlan plan = cached_boundary_plan(key, mesh)
    if needs_planner(plan):
        arguments = source.spec, source.local.dtype, mesh, placements, async_op, forward_dtype, backward_dtype
        call = new_record(planner.RedistributeCall, arguments)
        plan = make_or_verify(key, plan, call, source.spec, mesh, redistribute_counters)
    if plan.fallback_reason is not None:
        return count_fallback(redistribute_counters, plan.fallback_reason)

    if merges and plan.redistribution is not None:
        if not plan.redistribution.only_reduces:
            return None
        drop_gathers()
        agree_on_merging(mesh)
    redistribute_counters.count(HIT)
    profiled.enter("Redistribute")
    local = plan.run(source.own_local(), mesh, not async_op)
    cdef Unwrapped result = result_of(plan.output, local, mesh, plan.keeps_spec and source.shares_spec)
    if grad_mode() and source.requires_grad():
        result.node = node_after(source, shim.REDISTRIBUTE, plan, mesh)
        result.later_plans = source.later_plans
    if plan.keeps_spec and torch_spec is not None:
        result.wrap_with(torch_spec)
    return result


def full_tensor(self, *, grad_placements=None):
    cdef shim.OneCall one_call
    cdef Ref spec, mesh
    one_call.enter()
    reason = None
    if shim.switched_on:
        reason = PATCHED if full_tensor_watch.objects() else identify_input(self, &spec, &mesh)
    if reason is not None or not shim.switched_on:
        count_fallback(full_tensor_counters, reason)
        return torch_names.stock_boundary["full_tensor"](self, grad_placements=grad_placements)
    full_tensor_counters.count(HIT)
    placements = (torch_names.REPLICATE,) * len((<object>spec.get()).layout.placements)
    whole = self.redistribute(placements=placements, async_op=False)
    local = unwrap_recording(whole, grad_placements)
    return torch_names.unwrap_on_stock(whole, grad_placements) if local is None else local
