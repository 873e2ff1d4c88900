# Choosing, for each call of one of FSDP2's functions, between our stand-in and torch's own.

from cpython.object cimport PyObject_Call


cdef extern from "Python.h":
    object PyMethod_New(object, object)


cdef object fsdp  # names.py
cdef object FsdpParameter, SHARDED, UNSHARDED


def bind_fsdp(names):
    global fsdp, FsdpParameter, SHARDED, UNSHARDED
    fsdp, FsdpParameter = names, names.Parameter
    SHARDED, UNSHARDED = names.ShardedState.SHARDED, names.ShardedState.UNSHARDED


@cython.final
cdef class StandIn:
    """It takes the place of a function, and so binds as a method."""
    cdef object ours, stock
    cdef Watch watch
    cdef bint skips_ops, is_counted
    cdef public Py_ssize_t served
    cdef dict __dict__

    def __cinit__(self, ours, stock, Watch watch not None, bint skips_ops, bint is_counted):
        self.ours, self.stock, self.watch, self.skips_ops, self.is_counted = ours, stock, watch, skips_ops, is_counted

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __call__(self, *args, **kwargs):
        global stand_in_calls
        if shim.switched_on and not (self.could_be_noticed() or self.watch.objects()):
            result = PyObject_Call(self.ours, args, kwargs)
            if result is not NotImplemented:
                self.served += 1
                stand_in_calls += self.is_counted
                return result
        return PyObject_Call(self.stock, args, kwargs)

    cdef inline bint could_be_noticed(self) except -1:
        if self.skips_ops and (observed() or shim.has_profiler_callbacks()):
            return True
        if shim.frames_are_intercepted() and torch_names.eval_frame_callback() is not None:
            return True
        return function_modes_could_tell()
