# A tape: the program that several ops on DTensors came to, with what it takes to wrap its values again.

@cython.final
cdef class OperandRedistribution(Callback):
    cdef Redistribution redistribution
    cdef Counters counters  # of the op that needs it
    cdef int mesh_input

    cdef int apply(self, Tensor& value, list meshes) except -1:
        return redistribute_operand(self.redistribution, value, meshes[self.mesh_input], self.counters)


@cython.final
cdef class Tape(Program):
    cdef vector[int] mesh_inputs  # for each value, the input whose mesh it has
    cdef list outputs  # for each value an Output, or None
    # What the ops would have checked for themselves.
    cdef bint redistributes
    cdef list signatures
    cdef list decompositions  # each a signature, with the Python function that took its op apart, or None
    cdef fusing.SkippedKernels skipped

    def __cinit__(self):
        self.outputs, self.signatures, self.decompositions = [], [], []

    cdef int add_signature(self, Signature signature) except -1:
        if signature not in self.signatures:
            self.signatures.append(signature)
        return 0

    cdef inline str reason_against_now(self):
        cdef Signature signature
        for signature in self.signatures:
            if signature.dispatch_rules or signature.has_custom_handler():
                return PART_IS_HANDLED
        for signature, decomposition in self.decompositions:
            if signature.python_kernels.get(PYTHON_DECOMPOSITION) is not decomposition:
                return PATCHED
        if self.redistributes and only_explicit_redistribution():
            return EXPLICIT_ONLY
        return None if self.skipped.are_torchs() and not ops_watch.objects() else PATCHED

    cdef inline int play(self, vector[Tensor]& values, list meshes) except -1:
        cdef fusing.BelowPython below
        below.enter()
        return self.run(values, meshes)

    cdef inline Unwrapped take(self, int value, vector[Tensor]& values, list meshes):
        if value < 0:
            return None
        local = shim.THPVariable_Wrap(move(values[value]))
        return result_of(<Output>self.outputs[value], local, meshes[self.mesh_inputs[value]], True)
