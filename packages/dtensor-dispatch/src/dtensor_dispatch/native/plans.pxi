# The plan of an op: a Decision (see _decisions.py) in the form that the loop replays.

@cython.final
cdef class Plan(Entry):
    cdef object decision
    cdef list specs  # of the operands, held so that the addresses in the key are not reused
    cdef str refusal
    cdef bint decomposes
    cdef list moves  # for each operand a Move or None; empty if nothing moves
    cdef vector[pair[size_t, IValue]] rewrites
    cdef const Op* local_op  # null if it is the op itself
    cdef size_t local_count
    cdef list outputs

    cdef int read(self, decision, const Op& op, size_t count) except -1:
        self.decision, self.refusal, self.decomposes = decision, decision.refusal, decision.decomposes
        self.outputs = [output_for(spec) for spec in decision.outputs]
        self.moves, self.local_count = [], count
        if decision.targets:
            alike = {}
            for source, target in zip(self.specs, decision.targets):
                if target is not None and (source, target) not in alike:
                    alike[source, target] = Move(source, target)
                self.moves.append(alike.get((source, target)))
        if decision.local_op is not None:
            self.local_op, self.local_count = handle_of(decision.local_op), len(decision.local_op._schema.arguments)
        for index, value in decision.rewrites:
            self.rewrites.push_back(pair[size_t, IValue](index, shim.to_argument(self.callee(op)[0], index, value)))
        return 0

    cdef inline const Op* callee(self, const Op& op) noexcept:
        return self.local_op if self.local_op else &op


cdef inline Plan find_plan(Site site, const Op& op, Call* call, Py_ssize_t element):
    """The plan for the call or one of its elements, or None if it cannot be keyed."""
    cdef Key key
    if not write_key(key, site, call, element):
        return None
    cdef Plan plan = <Plan>plans.get(key)
    if plan is None:
        return make_plan(site, op, call, element, key)
    if verifying:
        ask("verify_op", (question(site, call, element), plan.decision))
    return plan


cdef Plan make_plan(Site site, const Op& op, Call* call, Py_ssize_t element, Key& key):
    cdef Plan plan = Plan.__new__(Plan)
    if not writes_only_to_dtensors(site, call):
        # The planner sees a plain operand as replicated, but it has no spec that could be changed.
        plan.refusal = "the op writes to a plain tensor"
        return plan
    asked = question(site, call, element)
    plan.specs = asked.operands
    callback = set_eval_frame(None)  # as in ask()
    try:
        decision, resized = decide(site, asked)
    finally:
        set_eval_frame(callback)
    if verifying and resized:
        ask("verify_op", (asked, decision))
    site.tally.count(RESIZED if resized else ASKED)
    plan.read(decision, op, call.count)
    if decision.lasting:
        plans.put(key, plan)
    return plan


cdef bint writes_only_to_dtensors(Site site, Call* call) noexcept:
    for written in site.returned:
        if written >= 0 and not (
            is_operand(call.arguments[written]) and call.operands[call.first_operand[written]].dtensor != NULL
        ):
            return False
    return True


cdef tuple decide(Site site, asked):
    """The decision, and whether it came without asking torch."""
    cdef shim.KeptThreadState kept
    _, arguments, operands, meshes = asked
    cdef ShapeClass shape_class = classify(site, arguments, operands) if meshes else None
    template = None if shape_class is None else planner.memory.entries.get(shape_class.key)
    resized = None if template is None else shape_class.resize(template, meshes[0])
    if resized is not None and template.holds_across_sizes:
        return resized, True
    kept.enter()
    return planner.plan_op(asked, shape_class, resized)


cdef object question(Site site, Call* call, Py_ssize_t element):
    """The call as the planner sees it: with a core Spec in place of each operand."""
    cdef size_t i
    cdef Operand* operand
    cdef const IValue* value
    meshes = [<object>call.chosen[i].mesh.get() for i in range(call.chosen.size()) if call.chosen[i].dtensor != NULL]
    specs, arguments = [], []
    for i in range(call.chosen.size()):
        operand = call.chosen[i]
        if operand.dtensor != NULL:
            specs.append(<object>operand.spec.get())
        elif meshes:
            specs.append(ask("replicated_spec", (shim.THPVariable_Wrap(operand.local), meshes[0])))
        else:
            specs.append(None)
    remaining = iter(specs)
    for i in range(call.count):
        value = &call.arguments[i]
        if element >= 0 and value.isList() and value.toListRef().size():
            arguments.append([python_value(&value.toListRef()[element], remaining)])
        elif site.roles[i] == DTYPE and value.isInt():
            arguments.append(shim.dtype_to_python(value.toInt()))
        else:
            arguments.append(python_value(value, remaining))
    return tuple.__new__(planner.Question, (site.signature, arguments, specs, meshes))


cdef object python_value(const IValue* value, specs):
    cdef size_t i
    if is_operand(value[0]):
        return next(specs)
    if value.isList():
        return [python_value(&value.toListRef()[i], specs) for i in range(value.toListRef().size())]
    return shim.to_python(value[0])


cdef list real_arguments(Site site, Call* call):
    cdef size_t i
    return [
        shim.dtype_to_python(call.arguments[i].toInt())
        if site.roles[i] == DTYPE and call.arguments[i].isInt()
        else shim.to_python(call.arguments[i])
        for i in range(call.count)
    ]
