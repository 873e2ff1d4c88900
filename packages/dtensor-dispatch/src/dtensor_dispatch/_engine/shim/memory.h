// The shim reads some of torch's and Python's objects straight from memory. These checks, made once at
// load, compare what it reads with what is known to be there.
#pragma once

#include "wrapper.h"

namespace shim {

inline bool reads_tensors(PyTypeObject* tensor_type) {
  // Made by libtorch, and not through the dispatcher, where a mode could answer.
  at::Tensor tensor = at::detail::empty_cpu({2, 3}, at::kDouble);
  pybind11::object object = checked(THPVariable_Wrap(tensor));
  return tensor.sizes().equals({2, 3}) && tensor.strides().equals({3, 1}) && tensor.scalar_type() == at::kDouble &&
         Py_IS_TYPE(object.ptr(), tensor_type) && object_of(tensor) == object.ptr() &&
         tensor_of(object.ptr()).is_same(tensor);
}

inline bool reads_dtypes() {
  constexpr auto half = static_cast<int64_t>(at::kHalf);
  return dtype_from_python(checked(dtype_to_python(half)).ptr()) == half;
}

inline bool reads_weak_references() {
  pybind11::set target;
  return referent(checked(PyWeakref_NewRef(target.ptr(), nullptr)).ptr()) == target.ptr();
}

// Whether `placement_of` may follow the pointer in this object.
inline bool is_pybind_instance(PyObject* object) {
  PyTypeObject* root = Py_TYPE(object);
  while (root->tp_base && root->tp_base != &PyBaseObject_Type) {
    root = root->tp_base;
  }
  return std::strcmp(root->tp_name, "pybind11_object") == 0 &&
         root->tp_basicsize == sizeof(pybind11::detail::instance) &&
         root->tp_weaklistoffset == offsetof(pybind11::detail::instance, weakrefs);
}

// The offset of a slot that holds an object in every instance of `type`, or -1 if `descriptor` is not one.
inline Py_ssize_t slot_offset(PyTypeObject* type, PyObject* descriptor) {
  if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type) || !PyType_IsSubtype(type, PyDescr_TYPE(descriptor))) {
    return -1;
  }
  const PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
  return member->type == T_OBJECT_EX ? member->offset : -1;
}

}  // namespace shim
