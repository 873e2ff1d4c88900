// Where calls of modules come in: the `tp_call` slot of their classes. `__call__` stays torch's, so whatever looks at a
// module, or traces it, finds what it did before.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "python.h"

namespace shim {

// Python's own, which looks `__call__` up.
inline ternaryfunc generic_call = nullptr;

inline PyObject* call_generically(PyObject* module, PyObject* args, PyObject* kwargs) {
  return generic_call(module, args, kwargs);
}

// Whether Dynamo on some thread, or a debugger, is waiting to be shown each Python frame.
inline bool frames_are_intercepted() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

inline bool has_torch_function_mode() { return at::impl::torch_function_mode_enabled(); }

// Borrowed: the torch function mode, or null unless there is exactly one.
inline PyObject* only_function_mode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  return Modes::stack_len() == 1 ? Modes::get_stack_at(0)->ptr(&Modes::get_stack_at(0)->pyinterpreter()) : nullptr;
}

// As torch takes a mode off while that runs an op. Entered after its declaration, as Cython requires.
struct WithoutFunctionMode {
  std::shared_ptr<c10::SafePyObject> kept;
  void enter() { kept = at::impl::PythonTorchFunctionTLS::pop_stack(); }
  ~WithoutFunctionMode() {
    if (kept) {
      at::impl::PythonTorchFunctionTLS::push_onto_stack(std::move(kept));
    }
  }
};

// Borrowed, or null: the code of a Python function, and what one of its cells holds.
inline PyObject* code_of(PyObject* function) {
  return function && PyFunction_Check(function) ? PyFunction_GET_CODE(function) : nullptr;
}

inline PyObject* captured(PyObject* function, Py_ssize_t index) {
  PyObject* cells = PyFunction_GET_CLOSURE(function);
  return cells && index < PyTuple_GET_SIZE(cells) ? PyCell_GET(PyTuple_GET_ITEM(cells, index)) : nullptr;
}

}  // namespace shim
