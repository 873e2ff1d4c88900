// The GIL, references and errors, as C++ objects that clean up after themselves.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/Placement.h>

#include <structmember.h>

// Declared here because their headers would double the build time.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
PyObject* THPVariable_Wrap(at::TensorBase&& tensor);
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace shim {

// A list that lives on the C stack while it is short.
template <typename T, unsigned room = 6>
struct Few : c10::SmallVector<T, room> {
  // Small enough to be inlined, unlike the one that it hides.
  C10_ALWAYS_INLINE void push_back(T value) {
    if (C10_UNLIKELY(this->size() == this->capacity())) {
      this->grow();
    }
    new (this->end()) T(std::move(value));
    this->set_size(this->size() + 1);
  }
};
using Key = Few<int64_t, 40>;

using StoredKey = c10::SmallVector<int64_t, 10>;  // most ops' keys then lie inside their plans

struct HoldGil {
  PyGILState_STATE before = PyGILState_Ensure();
  ~HoldGil() { PyGILState_Release(before); }
};

struct DropGil {
  PyThreadState* thread = PyEval_SaveThread();
  ~DropGil() noexcept(false) { PyEval_RestoreThread(thread); }
};

// An owned reference, which Cython cannot put in a C++ struct by itself. Needs the GIL.
struct Ref {
  pybind11::object held;
  void set(PyObject* object) { held = pybind11::reinterpret_borrow<pybind11::object>(object); }
  PyObject* get() const { return held.ptr(); }
};

inline void set_python_error() { torch::translate_exception_to_python(std::current_exception()); }

// The error travels inside the exception, because autograd may raise it on another thread.
[[noreturn]] inline void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

// Takes over a new reference, or throws the Python error that its absence stands for.
inline pybind11::object checked(PyObject* result) {
  if (!result) {
    throw_python_error();
  }
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// Borrowed. Null once the referent is gone.
inline PyObject* referent(PyObject* weak) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(weak)->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

inline PyObject*& slot(PyObject* object, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

// Grows with each change to the dict. Python 3.14 has no such number, so there it grows with each call.
inline uint64_t dict_version(PyObject* dict) {
#if PY_VERSION_HEX < 0x030E0000
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  static uint64_t calls = 0;
  return ++calls;
#endif
}

// Names what the dict holds now: no other dict has this number, and any change gives it another. Zero if there
// is none. Python 3.13 writes to an object's dict without changing its version, if that dict shares its keys.
inline uint64_t contents_version(PyObject* dict) {
  const bool shares_keys = reinterpret_cast<PyDictObject*>(dict)->ma_values;
  return PY_VERSION_HEX >= (shares_keys ? 0x030D0000 : 0x030E0000) ? 0 : dict_version(dict);
}

inline uint64_t attributes_version(PyObject* object) {
  return contents_version(checked(PyObject_GenericGetDict(object, nullptr)).ptr());
}

// As assigning to `__class__` would, if Python allowed that for a plain dict.
inline void set_dict_class(PyObject* dict, PyTypeObject* type) {
  auto is_bare = [](PyTypeObject* kind) {
    constexpr unsigned long managed = 1 << 3 | 1 << 4;  // a __weakref__ or a __dict__ in front of the object
    return PyType_IsSubtype(kind, &PyDict_Type) && kind->tp_basicsize == PyDict_Type.tp_basicsize &&
           !kind->tp_dictoffset && !kind->tp_weaklistoffset && !(kind->tp_flags & managed);
  };
  PyTypeObject* before = Py_TYPE(dict);
  TORCH_CHECK_TYPE(is_bare(before) && is_bare(type), "both classes must be dicts with no fields of their own");
  // An instance owns a reference to its class, unless that is built in.
  if (type != &PyDict_Type) {
    Py_INCREF(type);
  }
  Py_SET_TYPE(dict, type);
  if (before != &PyDict_Type) {
    Py_DECREF(before);
  }
}

// The C++ value inside one of torch's placements, whose type the caller has checked. Reading it here, and not through
// pybind11, gains 3% of a training step of transformers' Llama under tensor parallelism.
template <typename Placement>
const Placement* placement_of(PyObject* object) {
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(object);
  return instance->simple_layout ? static_cast<const Placement*>(instance->simple_value_holder[0]) : nullptr;
}

inline PyObject* to_python(const c10::IValue& value) { return torch::jit::toPyObject(value).release().ptr(); }

inline bool is_dtype(int64_t number) { return 0 <= number && number < static_cast<int64_t>(at::ScalarType::Undefined); }

inline PyObject* dtype_to_python(int64_t dtype) {
  TORCH_CHECK_VALUE(is_dtype(dtype), dtype, " is not a dtype");
  return Py_NewRef(reinterpret_cast<PyObject*>(torch::getTHPDtype(static_cast<at::ScalarType>(dtype))));
}

inline int64_t dtype_from_python(PyObject* dtype) {
  return static_cast<int64_t>(reinterpret_cast<THPDtype*>(dtype)->scalar_type);
}

}  // namespace shim
