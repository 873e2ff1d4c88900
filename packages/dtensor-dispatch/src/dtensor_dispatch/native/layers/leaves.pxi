# Choosing, for each call of one of FSDP2's leaves, between ours and torch's (see _runtime/fsdp/leaves.py).

cdef extern from "ATen/record_function.h":
    bint has_profiler_callbacks "at::hasCallbacks"()


@cython.final
cdef class Leaf:
    cdef object ours, stock
    cdef Bypassed behind
    cdef bint leaves_out_ops
    cdef public bint stands_aside
    cdef public Py_ssize_t served

    def __cinit__(self, ours, stock, list behind, is_patch, bint leaves_out_ops):
        self.ours, self.stock, self.leaves_out_ops = ours, stock, leaves_out_ops
        self.behind = Bypassed(behind, is_patch)

    def call(self, tuple args not None, dict kwargs not None):
        global leaf_calls
        if shim.switched_on and not (self.stands_aside or self.could_be_noticed() or self.behind.any_patched()):
            result = PyObject_Call(self.ours, args, kwargs)
            if result is not NotImplemented:
                self.served += 1
                leaf_calls += 1
                return result
        return PyObject_Call(self.stock, args, kwargs)

    cdef inline bint could_be_noticed(self) except -1:
        if self.leaves_out_ops and (observed() or has_profiler_callbacks()):
            return True
        if fusing.frames_are_intercepted() and torch_names.eval_frame_callback() is not None:
            return True
        return fusing.has_torch_function_mode()
