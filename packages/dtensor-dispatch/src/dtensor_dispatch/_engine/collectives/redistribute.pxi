# Taking a local tensor from one layout to another, by the steps that steps.py wrote.

cdef Counters redistribute_local_counters = counters_for("redistribute_local_tensor")


@cython.final
cdef class RedistributePlan:
    cdef object record
    cdef bint verified
    cdef Program steps
    cdef vector[int64_t] local_shape
    cdef str fallback_reason
    cdef tuple label, conditions

    def __cinit__(self, record, tuple conditions):
        self.record, self.conditions, self.label = record, conditions, record.label
        self.local_shape, self.fallback_reason = record.local_shape, text_of(record.fallback_reason)
        self.steps = read_program(record.steps)


cdef inline object take_steps(Program steps, local, bint wait):
    cdef shim.BelowAutograd below
    cdef shim.WithoutFunctionMode plainly
    cdef vector[Tensor] values = vector[Tensor](steps.value_count)
    values[0] = tensor_of(<PyObject*>local)
    below.enter()
    leave_default_device(plainly)
    cdef bint in_flight = steps.run(values, None, wait)
    result = shim.THPVariable_Wrap(move(values[steps.results[0]]))
    return wrap_async(result, NULL) if in_flight else result


def run_steps(record, local):
    """For `verify`."""
    check_local(local)
    return take_steps(read_program(record), local, True)


cdef tuple planning_conditions(mesh):
    """What else torch's choice of steps depends on: two switches, and the meshes flattened so far."""
    root = getattr(mesh, ROOT_MESH)
    flattened = getattr(mesh if root is None else root, FLATTENED_MESHES)
    return (
        redistribution_globals[ALWAYS_SEARCH],
        redistribution_globals[NEVER_MERGE],
        len(flattened),
        <int64_t><PyObject*>flattened if flattened else 0,
    )


@cython.final
cdef class Redistribution:
    """From one spec to another layout. An op's plan or a boundary plan holds it, and it holds its own plan."""
    cdef object record
    cdef RedistributePlan plan
    cdef int64_t serial
    cdef tuple placements  # of the target
    cdef bint reduces, only_reduces  # it changes a partial placement; and no other

    def __cinit__(self, record):
        self.record, self.serial, self.placements = record, next_serial(), record.target.placements
        changed = [old for old, new in zip(record.source.layout.placements, self.placements) if old is not new]
        partial = [isinstance(old, CORE_PARTIALS) for old in changed]
        self.reduces, self.only_reduces = any(partial), all(partial)

    cdef inline RedistributePlan current_plan(self, mesh):
        cdef RedistributePlan plan = self.plan
        conditions = planning_conditions(mesh)
        if plan is None or plan.conditions != conditions:
            record, asked_torch = call_python(planner.plan_redistribute, (self.record, mesh))
            plan = RedistributePlan(record, conditions)
            # The count goes to the call that this is a part of.
            redistribute_local_counters.count(MISS if asked_torch else RESIZED)
            if plan.record.cacheable:
                self.plan = plan
        if verifying and not plan.verified and not steps_watch.objects():
            call_python(planner.verify_plan, ((self.record, mesh), plan.record))
            plan.verified = True
        return plan

    cdef object run(self, RedistributePlan plan, local, mesh, bint wait):
        if not is_ordinary(<PyObject*>local):
            return redistribute_as_heard(self, local, mesh, wait)
        reason = plan.fallback_reason or reason_against_local(<PyObject*>local, plan)
        if reason is not None:
            redistribute_local_counters.fall_back(reason)
            return call_python(planner.redistribute_on_stock, (self.record, mesh, local, not wait))
        if plan.steps.instructions.empty():
            return local
        return take_steps(plan.steps, wait_for(local) if is_async(<PyObject*>local) else local, wait)


cdef str reason_against_local(PyObject* local, RedistributePlan plan):
    if steps_watch.objects() or (is_async(local) and async_watch.objects()):
        return PATCHED
    if not tensor_of(local).sizes().equals(Ints(plan.local_shape)):
        return ODD_SHARD
    return None
