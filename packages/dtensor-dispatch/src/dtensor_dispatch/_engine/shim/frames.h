// Reading a Python frame without looking its attributes up by name.
#pragma once

#include <Python.h>
#include <frameobject.h>

namespace shim {

// Both return a new reference.
inline PyObject* code_in(PyObject* frame) {
  return reinterpret_cast<PyObject*>(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame)));
}

inline PyObject* frame_before(PyObject* frame) {
  auto* before = reinterpret_cast<PyObject*>(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame)));
  return before || PyErr_Occurred() ? before : Py_NewRef(Py_None);
}

inline int offset_in(PyObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(reinterpret_cast<PyFrameObject*>(frame));
#else
  return reinterpret_cast<PyFrameObject*>(frame)->f_lasti;
#endif
}

}  // namespace shim
