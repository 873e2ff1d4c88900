# The plan of one boundary call, forward or backward.

@cython.final
cdef class BoundaryPlan(CacheEntry):
    """A BoundaryPlan (see records.py) in the form that the loop replays."""
    cdef object record
    cdef object spec  # of the input, held so that the address in the key is not reused
    cdef object mesh  # weak, for the same reason
    cdef str fallback_reason
    cdef int64_t serial, cast_before, cast_after
    cdef Redistribution redistribution
    cdef Output output
    cdef bint keeps_spec, async_op, returns_locally, verified
    cdef bint view_keeps_strides  # of from_local, once that has been seen
    cdef shim.Direction direction
    cdef str way_back  # see _merging/readers.py, which is asked once

    def __cinit__(self, answer, spec, mesh):
        record = self.record = answer.plan
        self.spec, self.mesh, self.serial = spec, PyWeakref_NewRef(mesh, None), next_serial()
        self.fallback_reason = text_of(record.fallback_reason)
        self.keeps_spec, self.async_op = record.keeps_spec, record.async_op
        self.returns_locally = record.returns_locally
        self.cast_before, self.cast_after = dtype_code(record.cast_before), dtype_code(record.cast_after)
        self.redistribution = None if record.redistribution is None else Redistribution(record.redistribution)
        self.output = output_for(record.output, answer.output_fields)

    cdef object run(self, local, mesh, bint wait):
        """Take a local tensor through the casts and the redistribution."""
        if self.cast_before != NO_CAST:
            local = cast_to(local, self.cast_before)
        if self.redistribution is not None and observed():
            local = redistribute_as_heard(self.redistribution, local, mesh, wait)
        elif self.redistribution is not None:
            local = self.redistribution.run(self.redistribution.current_plan(mesh), local, mesh, wait)
        if self.cast_after != NO_CAST:
            local = cast_to(local, self.cast_after)
        return local


cdef inline BoundaryPlan cached_boundary_plan(Key& key, mesh):
    cdef BoundaryPlan plan = <BoundaryPlan>plans.get(key)
    return plan if plan is not None and shim.referent(plan.mesh) == <PyObject*>mesh else None


cdef inline bint needs_planner(BoundaryPlan plan) noexcept:
    return plan is None or (verifying and not plan.verified)


cdef BoundaryPlan make_or_verify(Key& key, BoundaryPlan plan, call, spec, mesh, Counters counters):
    """Make the plan for `call` if `plan`, the cached one, is None. Under `verify`, check either."""
    if plan is not None:
        ask_planner(planner.verify_plan, (call, plan.record))
        plan.verified = True
        return plan
    answer = ask_planner(planner.plan_boundary, (call,))
    if verifying:
        ask_planner(planner.verify_plan, (call, answer.plan))
    counters.count(RESIZED if answer.only_sizes_are_new else MISS)
    plan = BoundaryPlan(answer, spec, mesh)
    plan.verified = verifying
    if answer.plan.cacheable:
        plans.put(key, plan)
    return plan
