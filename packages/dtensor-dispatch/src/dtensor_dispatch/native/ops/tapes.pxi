# A tape: the local calls that several ops on DTensors came to, which can be run again with no wrapper in between.
#
# It works on numbered values, each a local tensor. The first ones are its inputs.

cdef struct Use:
    size_t position  # among the arguments
    int value
    bint is_last


cdef cppclass LocalCall:
    const Op* op  # null for a redistribution, of which `redistribution` is the index
    Py_ssize_t redistribution
    vector[IValue] arguments  # None where a value goes
    vector[Use] uses
    vector[int] results  # -1 for one that nothing needs
    bint is_view
    # Quicker ways to make the call, for tensors like those that it was recorded with.
    fusing.KnownView view
    fusing.KnownLinear linear


@cython.final
cdef class Tape:
    """Never changed once made, since it runs without the GIL."""
    cdef vector[LocalCall] calls
    cdef vector[int] mesh_inputs  # for each value, the input whose mesh it has
    cdef vector[int] results  # -1 for a missing one
    cdef list outputs  # for each value an Output, or None
    cdef list redistributions  # each with the counters of the op that needs it
    # What the ops would have checked for themselves.
    cdef list signatures
    cdef list decompositions  # each a signature, with the Python function that took its op apart, or None
    cdef fusing.SkippedKernels skipped

    def __cinit__(self):
        self.outputs, self.redistributions, self.signatures, self.decompositions = [], [], [], []

    cdef int add_signature(self, Signature signature) except -1:
        if signature not in self.signatures:
            self.signatures.append(signature)
        return 0

    cdef inline str reason_against_now(self):
        cdef Signature signature
        for signature in self.signatures:
            if signature.dispatch_rules or signature.has_custom_handler():
                return "one of its parts has a handler or a rule of its own"
        for signature, decomposition in self.decompositions:
            if signature.python_kernels.get(PYTHON_DECOMPOSITION) is not decomposition:
                return PATCHED
        if self.redistributions and only_explicit_redistribution():
            return EXPLICIT_ONLY
        if self.redistributions and bypassed_by_redistributing.any_patched():
            return PATCHED
        return None if self.skipped.are_torchs() else PATCHED

    cdef int run(self, vector[Tensor]& values, list meshes) except -1:
        """`values` comes with the inputs. It is left with the results, and whatever else the tape was told to keep."""
        cdef fusing.BelowPython below
        values.resize(self.mesh_inputs.size())
        below.enter()
        with nogil:
            self.run_calls(values, meshes)
        return 0

    cdef int run_calls(self, vector[Tensor]& values, list meshes) except -1 nogil:
        cdef Stack stack
        cdef LocalCall* call
        cdef Use* use
        cdef size_t i, j
        stack.reserve(8)
        for i in range(self.calls.size()):
            call = &self.calls[i]
            if run_known_call(call, values):
                continue
            stack.assign(call.arguments.begin(), call.arguments.end())
            for j in range(call.uses.size()):
                use = &call.uses[j]
                if use.is_last:
                    stack[use.position] = IValue(move(values[use.value]))
                else:
                    stack[use.position] = IValue(values[use.value])
            if call.op != NULL:
                call.op.callBoxed(&stack)
            else:
                with gil:
                    self.run_redistribution(call, stack[0], meshes)
            for j in range(call.results.size()):
                if call.results[j] >= 0:
                    values[call.results[j]] = move(stack.at(j).toTensor())
        return 0

    cdef int run_redistribution(self, LocalCall* call, IValue& value, list meshes) except -1:
        redistribution, counters = <tuple>self.redistributions[call.redistribution]
        mesh = meshes[self.mesh_inputs[call.uses[0].value]]
        redistribute_operand(<Redistribution>redistribution, value.toTensor(), mesh, <Counters>counters)
        return 0

    cdef inline Unwrapped take(self, int value, vector[Tensor]& values, list meshes):
        if value < 0:
            return None
        local = shim.THPVariable_Wrap(move(values[value]))
        return result_of(<Output>self.outputs[value], local, meshes[self.mesh_inputs[value]], True)


cdef inline bint run_known_call(LocalCall* call, vector[Tensor]& values) except -1 nogil:
    cdef const Tensor* first = &values[call.uses[0].value]
    cdef size_t i
    if call.view.fits(first[0]):
        values[call.results[0]] = call.view.of(first[0])
    elif call.linear.is_known() and call.linear.fits(first[0], values[call.uses[1].value]):
        values[call.results[0]] = call.linear.of(first[0], values[call.uses[1].value])
    else:
        return False
    for i in range(call.uses.size()):
        if call.uses[i].is_last:
            values[call.uses[i].value] = Tensor()
    return True


cdef int redistribute_operand(Redistribution redistribution, Tensor& local, mesh, Counters counters) except -1:
    cdef RedistributePlan plan = redistribution.current_plan(mesh)
    counters.count_redistribution(plan.label, local.numel() * local.itemsize())
    (&local)[0] = shim.checked_tensor(redistribution.run(plan, shim.THPVariable_Wrap(local), mesh, True))
    return 0
