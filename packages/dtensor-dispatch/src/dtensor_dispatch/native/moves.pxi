# A move takes a local tensor from one layout to another, by the steps that _steps.py wrote.

cdef enum StepKind:  # as in _steps.Kind
    COMPUTE
    VIEW
    COLLECTIVE
    CONTIGUOUS
    KEEP


cdef cppclass Step:
    int kind
    const Op* op
    vector[IValue] arguments  # after the tensor
    vector[int64_t] kept


cdef Tally delegation_tally = tally_for("redistribute_local_tensor")


@cython.final
cdef class Route:
    cdef vector[Step] steps
    cdef vector[int64_t] local_shape
    cdef str refusal
    cdef tuple conditions
    cdef object record

    def __cinit__(self, record, tuple conditions):
        cdef Step* step
        cdef size_t i
        self.local_shape, self.refusal, self.conditions = record.local_shape, record.refusal, conditions
        self.record = record
        self.steps.resize(len(record.steps))
        for i, (kind, op, arguments) in enumerate(record.steps):
            step = &self.steps[i]
            step.kind = kind
            if kind == KEEP:
                step.kept = arguments
            else:
                step.op = handle_of(op)
                for position, argument in enumerate(arguments, 1):
                    step.arguments.push_back(shim.to_argument(step.op[0], position, argument))

    cdef int run(self, Stack* stack, bint wait) except -1 nogil:
        """Transform the one value on the stack. Return whether it is still pending."""
        cdef shim.BelowAutograd below
        cdef bint pending = False
        cdef Step* step
        cdef size_t i
        below.enter()
        for i in range(self.steps.size()):
            step = &self.steps[i]
            if step.kind == CONTIGUOUS and stack.back().toTensor().is_contiguous():
                continue
            if pending and step.kind != VIEW:
                wait_op.callBoxed(stack)
            pending = step.kind == COLLECTIVE or (pending and step.kind == VIEW)
            if step.kind == KEEP:
                shim.keep_items(stack.back(), step.kept)
            else:
                stack.insert(stack.end(), step.arguments.begin(), step.arguments.end())
                step.op.callBoxed(stack)
        if pending and wait:
            wait_op.callBoxed(stack)
        return pending and not wait


cdef tuple route_conditions(mesh):
    """What else torch's choice of steps depends on: two switches, and the meshes flattened so far."""
    root = mesh._root_mesh
    flattened = (mesh if root is None else root)._flatten_mapping
    return (
        redistribution_flags["_FORCE_MIN_COST_REDISTRIBUTION_PLAN"],
        redistribution_flags["_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION"],
        len(flattened),
        <int64_t><PyObject*>flattened if flattened else 0,
    )


@cython.final
cdef class Move:
    cdef object source, target  # a core Spec and a core Layout
    cdef tuple label
    cdef Route route

    def __cinit__(self, source, target):
        self.source, self.target = source, target

    cdef object run(self, local, mesh, bint wait):
        cdef Route route = self.route
        cdef Stack stack
        cdef bint pending
        conditions = route_conditions(mesh)
        if route is None or route.conditions != conditions:
            route = Route(ask("route", (self.source, self.target, mesh)), conditions)
            delegation_tally.count(ASKED)  # which goes to the call that is moving
            if route.record.lasting:
                self.route = route
        elif verifying:
            ask("verify_route", (self.source, self.target, mesh, route.record))

        refusal = route.refusal or refusal_of_local(<PyObject*>local, route)
        if refusal is not None:
            delegation_tally.decline(refusal)
            return ask("move_on_stock", (local, self.source, self.target, mesh, not wait))
        if route.steps.empty():
            return local
        if is_pending(<PyObject*>local):
            local = wait_for(local)
        stack.reserve(6)
        stack.push_back(IValue(tensor_of(<PyObject*>local)))
        with nogil:
            pending = route.run(&stack, wait)
        moved = shim.THPVariable_Wrap(move(stack[0].toTensor()))
        return wrap_pending(moved, NULL) if pending else moved


cdef str refusal_of_local(PyObject* local, Route route):
    if is_pending(local) and any_patched(bypassed_by_pending):
        return PATCHED
    if not is_ordinary(local):
        return ODD_LOCAL
    if not tensor_of(local).sizes().equals(Ints(route.local_shape)):
        return "the local tensor does not have the shape that its spec implies"
    return None
