# Making a tape, by listening to the ops that this thread runs in the ordinary way. So torch takes a composite op
# apart, and each part has the plan that it would have alone.

cdef const Op* unsafe_view_op
cdef const Op* linear_op
cdef const Op* matmul_op


@cython.final
cdef class TrackedView:
    """A call whose result autograd knows to be a view, in a form that can be made again on DTensors."""
    cdef const Op* op
    cdef Stack arguments  # None for the base
    cdef int base  # or -1 if that is not all there is to it


@cython.final
cdef class Recording(Recorder):
    cdef Tape tape
    cdef fusing.TensorNumbers values  # by DTensor
    cdef vector[int] viewed_inputs  # for each value, the input that it is or is a view of, or -1
    cdef list specs  # for each value
    cdef dict tracked_views  # by value
    cdef list parts  # the ops as the planner sees them, or None if it will not need to
    cdef bint is_unrepeatable

    def __cinit__(self, bint with_parts):
        self.tape, self.specs, self.tracked_views, self.parts = Tape(), [], {}, [] if with_parts else None

    cdef int add_inputs(self, list inputs) except -1:
        cdef Unwrapped value
        cdef int number
        cdef Tensor tensor
        for number, value in enumerate(inputs):
            tensor = shim.checked_tensor(value.dtensor)
            # One tensor in two places would make the tape use either for both.
            self.is_unrepeatable |= value.refusal is not None or self.values.get(tensor) >= 0
            self.values.set(tensor, self.add_value(value.spec, None, number, number))
        return 0

    cdef int add_value(self, spec, Output output, int mesh_input, int viewed_input) except -1:
        self.specs.append(spec)
        self.tape.value_count += 1
        self.tape.outputs.append(output)
        self.tape.mesh_inputs.push_back(mesh_input)
        self.viewed_inputs.push_back(viewed_input)
        return len(self.specs) - 1

    cdef void start(self) noexcept:
        global open_recorders
        open_recorders += 1
        (&shim.current_recorder())[0] = <PyObject*>self

    cdef void stop(self) noexcept:
        global open_recorders
        open_recorders -= 1
        (&shim.current_recorder())[0] = NULL

    cdef int hear_decomposition(self, Signature signature) except -1:
        function = signature.python_kernels.get(PYTHON_DECOMPOSITION)
        self.unrecorded_ops -= 1
        self.is_unrepeatable |= function is not None and str(getattr(function, "__module__", ""))[:6] != "torch."
        self.tape.add_signature(signature)
        self.tape.decompositions.append((signature, function))
        return 0

    cdef int hear(self, Signature signature, OpPlan plan, const Op& op, Call* call, Stack& results) except -1:
        """An op has been replayed, and its results wrapped."""
        cdef vector[int] operands
        cdef size_t i
        for i in range(call.operands.size()):
            operands.push_back(self.value_of(&call.operands[i]))
        if self.is_unrepeatable or not self.can_repeat(signature, plan, op, call, operands, results):
            self.is_unrepeatable = True
            return 0
        self.unrecorded_ops -= 1
        self.tape.add_signature(signature)

        cdef vector[int] used = operands
        moved = {}
        for i in range(len(plan.redistributions)):
            if plan.redistributions[i] is not None:
                change = operands[i], (<Redistribution>plan.redistributions[i]).placements
                if change not in moved or not for_corrections.moves_once:
                    moved[change] = self.add_redistribution(plan.redistributions[i], signature, operands[i])
                used[i] = moved[change]
        cdef Instruction* local = self.tape.add(plan.local_op if plan.local_op else lasting_handle(op), None)
        local.is_view = signature.is_view
        local.arguments.assign(call.arguments, call.arguments + call.count)
        for i in range(used.size()):
            local.arguments[call.operands[i].argument] = IValue()
            local.uses.push_back(Use(call.operands[i].argument, used[i], False, False))
        view = self.track_view(plan, op, local.arguments, operands) if signature.shares_version else None
        plan.rewrite(local.arguments)
        for i in range(results.size()):
            local.results.push_back(self.add_result(signature, plan, i, operands[0], results[i]))
            if view is not None:
                self.tracked_views[local.results[i]] = view
        if not plan.redistributions and local.results.size() == 1 and local.results[0] >= 0:
            self.learn_quicker_way(local, call, tensor_of(slot(object_of(results[0].toTensor()), LOCAL_SLOT)))
        if self.parts is not None:
            arguments = [None if is_operand(call.arguments[i]) else shim.to_python(call.arguments[i])
                         for i in range(call.count)]
            places = {call.operands[i].argument: operands[i] for i in range(operands.size())}
            self.parts.append(new_record(composite_planner.Part, (signature.op, arguments, places, local.results)))
        return 0

    cdef TrackedView track_view(self, OpPlan plan, const Op& op, Stack& arguments, vector[int]& operands):
        cdef TrackedView view = TrackedView.__new__(TrackedView)
        cdef bint is_simple = operands.size() == 1 and not plan.redistributions and len(plan.outputs) == 1
        view.op, view.arguments = lasting_handle(op), arguments
        view.base = operands[0] if is_simple and operands[0] not in self.tracked_views else -1
        return view

    cdef int learn_quicker_way(self, Instruction* local, Call* call, const Tensor& result) except -1:
        cdef const Tensor* first = &call.operands[0].local
        cdef fusing.SkippedKernels* skipped = &self.tape.skipped
        cdef shim.KnownView view
        cdef shim.KnownLinear linear
        if local.uses.size() == 1 and (local.is_view or local.op == unsafe_view_op):
            if view.learn(first[0], result) and skipped.add_backend(local.op, first[0]):
                local.view.push_back(view)
        elif local.uses.size() == 2 and local.op == linear_op:
            if linear.learn(first[0], call.operands[1].local, result) and (
                skipped.add_backend(linear_op, first[0]) and skipped.add_backend(matmul_op, first[0])
            ):
                local.linear.push_back(linear)
        return 0

    cdef int value_of(self, Operand* operand) except -2:
        if operand.dtensor == NULL or operand.index >= 0:
            return -1
        cdef int value = self.values.get(tensor_of(operand.dtensor))
        return value if value >= 0 and <PyObject*>self.specs[value] == operand.spec.get() else -1

    cdef bint can_repeat(
        self, Signature signature, OpPlan plan, const Op& op, Call* call, vector[int]& operands, Stack& results
    ) except -1:
        cdef size_t i
        if call.has_subclass or operands.empty() or find(operands.begin(), operands.end(), -1) != operands.end():
            return False
        if not (op.operator_name().name.rfind(b"aten::", 0) == 0 and plan.record.cacheable):
            return False
        for i in range(results.size()):
            if not (results[i].isTensor() or results[i].isNone()):
                return False
            # A write must land in a value of the tape's own.
            if signature.returned[i] > 0 or (signature.returned[i] == 0 and self.viewed_inputs[operands[0]] >= 0):
                return False
        if not signature.unversioned.empty() or (plan.redistributions and signature.record.written):
            return False
        return self.tape.skipped.add_autograd(lasting_handle(op), tensor_of(call.operands[0].dtensor))

    cdef int add_redistribution(self, redistribution, Signature signature, int source) except -1:
        cdef OperandRedistribution callback = OperandRedistribution.__new__(OperandRedistribution)
        callback.redistribution, callback.counters = redistribution, signature.counters
        callback.mesh_input, self.tape.redistributes = self.tape.mesh_inputs[source], True
        cdef Instruction* local = self.tape.add(NULL, callback)
        local.arguments.resize(1)
        local.uses.push_back(Use(0, source, False, False))
        local.results.push_back(self.add_value(None, None, callback.mesh_input, -1))
        return local.results[0]

    cdef int add_result(self, Signature signature, OpPlan plan, size_t index, int first, IValue& result) except -2:
        cdef Output output = <Output>plan.outputs[index] if <Py_ssize_t>index < len(plan.outputs) else None
        if output is None and signature.returned[index] == 0:
            output = <Output>self.tape.outputs[first]
        if output is None or not is_operand(result):
            return -1
        cdef int viewed = self.viewed_inputs[first] if signature.shares_version else -1
        cdef int value = self.add_value(output.spec, output, self.tape.mesh_inputs[first], viewed)
        self.values.set(result.toTensor(), value)
        return value

    cdef bint end_with(self, vector[Tensor]& results) except -1:
        """Whether the tape does all that was done, and gives these DTensors, none of which is part of an input."""
        cdef size_t i
        cdef int value
        for i in range(results.size()):
            value = self.values.get(results[i]) if results[i].defined() else -1
            if results[i].defined() and (value < 0 or self.viewed_inputs[value] >= 0):
                return False
            self.tape.results.push_back(value)
        return not self.is_unrepeatable and self.unrecorded_ops == 0


cdef inline const Op* lasting_handle(const Op& op) except NULL:
    return shim.find_op(op.operator_name().name, op.operator_name().overload_name)
