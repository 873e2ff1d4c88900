# The header of this folder, where each of these is described.

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from libtorch cimport Ints, Tensor


cdef extern from "shim/python.h" namespace "shim" nogil:
    void set_python_error()


cdef extern from "_features/fsdp/copies.h" namespace "shim":
    cdef cppclass GatherTarget:
        Tensor whole
        int64_t slabs
        bint takes(const Tensor&, int64_t) except +set_python_error

    Tensor copy_shards_in(const Tensor&, const vector[Tensor]&, int64_t) except +set_python_error
    void copy_gathered_out(const Tensor&, const vector[GatherTarget]&, int64_t) except +set_python_error
    void copy_gradients_in(const Tensor&, const vector[Tensor]&, int64_t) except +set_python_error
    Tensor new_buffer(int64_t, int64_t, object) except +set_python_error
    Tensor strided_part(const Tensor&, Ints, Ints, int64_t) except +set_python_error
    void resize_memory(const Tensor&, bint) except +set_python_error
