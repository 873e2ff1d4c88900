# The two headers of this folder, where each of these is described.

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from libtorch cimport Op, Stack, Tensor
from shim cimport Edge, PendingNode


cdef extern from "shim/python.h" namespace "shim" nogil:
    void set_python_error()


cdef extern from "_features/composite/node.h" namespace "shim":
    cdef cppclass CompositeNode:
        size_t num_outputs()
        uint64_t sequence_nr()
        vector[Edge]& next_edges()
        bint task_should_compute_output(size_t) except +set_python_error
        bint is_scheduled() except +set_python_error
        void save(const Tensor&, const Tensor&) except +set_python_error
        void share_saved(const CompositeNode&)
        void unpack(vector[Tensor]&, vector[Tensor]&) except +set_python_error
        void release_if_last_run()
        Tensor zeros_for_gradient() except +set_python_error

    int (*composite_backward)(object, vector[Tensor]&, vector[Tensor]&) except -1
    object (*composite_context)(object, vector[Tensor]&)

    void register_composite_node_type() except +set_python_error
    PendingNode composite_node(vector[Edge], uint64_t, object, CompositeNode**) except +set_python_error
    void share_version(const Tensor&, const Tensor&) except +set_python_error
    void call_view_op(const Op&, Stack*) except +set_python_error
    uint64_t next_sequence_nr "at::sequence_number::get_and_increment"()
    Tensor leaf_without_hooks(const Edge&) except +set_python_error
    Tensor gradient_of(const Tensor&) except +set_python_error
    uint64_t sequence_nr_of(const Edge&)
    void set_gradient_edge "torch::autograd::impl::set_gradient_edge"(const Tensor&, Edge) except +set_python_error


cdef extern from "_features/composite/kernel.h" namespace "shim":
    cdef cppclass Onward:
        void call_without_gil(Stack*) except +set_python_error

    cdef cppclass SkippedKernels:
        bint add_autograd(const Op*, const Tensor&) except +set_python_error
        bint add_backend(const Op*, const Tensor&) except +set_python_error
        bint are_torchs() except +set_python_error

    cdef cppclass TensorNumbers:
        void set(const Tensor&, int)
        int get(const Tensor&)

    cdef cppclass BelowPython:
        void enter()

    int (*serve_composite)(object, const Onward&, Stack*) except -1

    void install_composite_kernel(const Op&, object) except +set_python_error
    bint dispatches_plainly(const Tensor&)
    bint autograd_is_excluded()
