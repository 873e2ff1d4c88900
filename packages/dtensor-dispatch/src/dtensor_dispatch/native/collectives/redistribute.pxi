# Taking a local tensor from one layout to another, by the steps that _planning/boundary/steps.py wrote.

cdef cppclass Step:
    PyObject* function  # if the step is Python; the plan's record owns it
    const Op* op  # null for that, and for a step that picks the items at `kept` from a list
    vector[IValue] arguments  # after the tensor
    vector[int64_t] kept
    bint is_view, is_collective, unless_contiguous


cdef Counters redistribute_local_counters = counters_for("redistribute_local_tensor")


@cython.final
cdef class RedistributePlan:
    """Its steps are never changed once made, since they run without the GIL."""
    cdef object record
    cdef bint verified
    cdef vector[Step] steps
    cdef vector[int64_t] local_shape
    cdef str fallback_reason
    cdef tuple label, conditions

    def __cinit__(self, record, tuple conditions):
        cdef Step* step
        cdef size_t i
        self.record, self.conditions, self.label = record, conditions, record.label
        self.local_shape, self.fallback_reason = record.local_shape, record.fallback_reason
        self.steps.resize(len(record.steps))
        for i, given in enumerate(record.steps):
            step = &self.steps[i]
            step.is_view, step.is_collective = given.is_view, given.is_collective
            step.unless_contiguous = given.unless_contiguous
            function = given.function
            step.function = <PyObject*>NULL if function is None else <PyObject*>function
            if given.op is None:
                step.op = <const Op*>NULL
                step.kept = given.arguments
            else:
                step.op = handle_of(given.op)
                for position, argument in enumerate(given.arguments, 1):
                    step.arguments.push_back(shim.to_argument(step.op[0], position, argument))

    cdef int run_steps(self, Stack* stack, bint wait) except -1 nogil:
        """Transform the one value on the stack. Return whether a collective may still be writing to it."""
        cdef shim.BelowAutograd below
        cdef bint in_flight = False
        cdef Step* step
        cdef size_t i
        below.enter()
        for i in range(self.steps.size()):
            step = &self.steps[i]
            if step.unless_contiguous and stack.back().toTensor().is_contiguous():
                continue
            if in_flight and not step.is_view:
                wait_op.callBoxed(stack)
            in_flight = step.is_collective or (in_flight and step.is_view)
            if step.function != NULL:
                with gil:
                    run_python_step(<object>step.function, stack.back())
            elif step.op == NULL:
                shim.keep_items(stack.back(), step.kept)
            else:
                stack.insert(stack.end(), step.arguments.begin(), step.arguments.end())
                step.op.callBoxed(stack)
        if in_flight and wait:
            wait_op.callBoxed(stack)
        return in_flight and not wait


cdef int run_python_step(function, IValue& value) except -1:
    result = call_python(function, (shim.THPVariable_Wrap(value.toTensor()),))
    (&value)[0] = IValue(shim.checked_tensor(result))
    return 0


cdef tuple planning_conditions(mesh):
    """What else torch's choice of steps depends on: two switches, and the meshes flattened so far."""
    root = getattr(mesh, ROOT_MESH)
    flattened = getattr(mesh if root is None else root, FLATTENED_MESHES)
    return (
        redistribution_globals[redistribution_switches[0]],
        redistribution_globals[redistribution_switches[1]],
        len(flattened),
        <int64_t><PyObject*>flattened if flattened else 0,
    )


@cython.final
cdef class Redistribution:
    """From one spec to another layout. An op's plan or a boundary plan holds it, and it holds its own plan."""
    cdef object record
    cdef RedistributePlan plan
    cdef int64_t serial

    def __cinit__(self, record):
        self.record, self.serial = record, next_serial()

    cdef inline RedistributePlan current_plan(self, mesh):
        cdef RedistributePlan plan = self.plan
        conditions = planning_conditions(mesh)
        if plan is None or plan.conditions != conditions:
            record, asked_torch = call_python(plan_redistribute, (self.record, mesh))
            plan = RedistributePlan(record, conditions)
            # The count goes to the call that this is a part of.
            redistribute_local_counters.count(MISS if asked_torch else RESIZED)
            if plan.record.cacheable:
                self.plan = plan
        if verifying and not plan.verified:
            call_python(verify_plan, ((self.record, mesh), plan.record))
            plan.verified = True
        return plan

    cdef object run(self, RedistributePlan plan, local, mesh, bint wait):
        cdef Stack stack
        cdef bint in_flight
        reason = plan.fallback_reason or reason_against_local(<PyObject*>local, plan)
        if reason is not None:
            redistribute_local_counters.fall_back(reason)
            return call_python(redistribute_on_stock, (self.record, mesh, local, not wait))
        if plan.steps.empty():
            return local
        if is_async(<PyObject*>local):
            local = wait_for(local)
        stack.reserve(6)
        stack.push_back(IValue(tensor_of(<PyObject*>local)))
        with nogil:
            in_flight = plan.run_steps(&stack, wait)
        result = shim.THPVariable_Wrap(move(stack[0].toTensor()))
        return wrap_async(result, NULL) if in_flight else result


cdef str reason_against_local(PyObject* local, RedistributePlan plan):
    if is_async(local) and bypassed_by_async.any_patched():
        return PATCHED
    if not is_ordinary(local):
        return ODD_LOCAL
    if not tensor_of(local).sizes().equals(Ints(plan.local_shape)):
        return "the local tensor does not have the shape that its spec implies"
    return None
