# What the loop uses of libtorch.

from libc.stdint cimport int64_t, uint64_t
from libcpp.string cimport string
from libcpp.utility cimport pair
from libcpp.vector cimport vector


cdef extern from "shim/python.h" namespace "shim":
    void set_python_error()


cdef extern from "shim/kernel.h" namespace "c10" nogil:
    cdef cppclass Ints "c10::IntArrayRef":
        Ints()
        Ints(const vector[int64_t]&)
        size_t size()
        int64_t operator[](size_t)
        bint equals(Ints)

    cdef cppclass Device:
        int type()
        int index()

    cdef cppclass TensorImpl:
        bint is_wrapped_number()
        void bump_version() except +set_python_error

    cdef cppclass Tensor "at::Tensor":
        Tensor()
        TensorImpl* unsafeGetTensorImpl()
        bint defined()
        bint is_view()
        size_t use_count()
        bint is_inference()
        bint is_cpu()
        bint requires_grad()
        void set_requires_grad(bint) except +set_python_error
        int scalar_type()
        int get_device()
        int64_t dim() except +set_python_error
        int64_t numel() except +set_python_error
        size_t itemsize()
        Ints sizes() except +set_python_error
        Ints strides() except +set_python_error
        bint is_contiguous() except +set_python_error
        const void* const_data_ptr() except +set_python_error

    cdef cppclass Complex "c10::complex<double>":
        double real()
        double imag()

    cdef cppclass Values "c10::ArrayRef<c10::IValue>":
        size_t size()
        const IValue& operator[](size_t)

    cdef cppclass IValue:
        IValue()
        IValue(Tensor)
        IValue(const IValue&)
        bint isNone()
        bint isBool()
        bint isInt()
        bint isDouble()
        bint isComplexDouble()
        bint isString()
        bint isDevice()
        bint isList()
        bint isTensor()
        bint toBool()
        int64_t toInt()
        double toDouble()
        Complex toComplexDouble()
        const string& toStringRef()
        Device toDevice()
        Values toListRef()
        Tensor& toTensor()

    cdef cppclass OperatorName:
        string name
        string overload_name

    cdef cppclass Op "c10::OperatorHandle":
        const OperatorName& operator_name()
        void callBoxed(vector[IValue]*) except +set_python_error

    int default_dtype "c10::get_default_dtype_as_scalartype"()
    bint grad_mode "c10::GradMode::is_enabled"()
    bint inference_mode "c10::InferenceMode::is_enabled"()
    bint implicit_replication "at::get_dtensor_allow_implicit_replication"()

    cdef cppclass HashMap "ska::flat_hash_map"[K, V]:
        cppclass iterator:
            pair[K, V]& operator*()
            bint operator==(iterator)
        iterator find(K)
        iterator end()
        V& operator[](K)
        void erase(K)


cdef extern from "shim/python.h" namespace "torch::distributed":
    cdef cppclass Shard:
        int64_t dim

    cdef cppclass StridedShard:
        int64_t dim
        int64_t split_factor

    cdef cppclass Partial:
        string reduce_op


ctypedef vector[IValue] Stack
ctypedef uint64_t Digest
