# The two ways in which a feature takes part in serving an op.

cdef class Recorder:
    """Hears the ops that one thread runs."""
    cdef Py_ssize_t unrecorded_ops  # that began, but were not replayed from a plan

    cdef int hear(self, Signature signature, OpPlan plan, const Op& op, Call* call, Stack& results) except -1:
        return 0

    cdef int hear_decomposition(self, Signature signature) except -1:
        return 0


cdef Py_ssize_t open_recorders = 0  # on any thread; saves each op a look at its own


cdef inline Recorder current_recorder():
    return <Recorder>shim.current_recorder() if open_recorders and shim.current_recorder() else None


cdef int fall_back_to_handler(Signature signature, const Op& op, Stack* stack) except -1:
    return signature.counters.fall_back(HANDLED)


# For an op that torch hands to a custom handler. Returns as `serve_op` does.
cdef int (*serve_handled)(Signature, const Op&, Stack*) except -1
serve_handled = fall_back_to_handler
