// A shortcut answers calls of one of torch's functions by taking over the function's C entry point. The function
// stays the same object in the same place, so Dynamo, pickle and other people's patches find what they find on stock.
// Python 3.11 alone goes past the entry point when Python code calls a Python method, which then runs as on stock.
#pragma once

#include <array>
#include <utility>

#include "modules.h"

namespace shim {

// One call of a function that has a shortcut.
struct ReadCall {
  vectorcallfunc stock;  // null for a pybind11 function that takes a tuple
  PyObject* function;
  PyObject* const* arguments;
  size_t flagged_count;
  PyObject* keywords;
  bool went_to_stock = false;

  PyObject* on_stock() {
    went_to_stock = true;
    return stock ? stock(function, arguments, flagged_count, keywords) : call_with_tuple();
  }

 private:
  PyObject* call_with_tuple() const {
    const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    auto positional = pybind11::reinterpret_steal<pybind11::object>(PyTuple_New(count));
    auto named = pybind11::reinterpret_steal<pybind11::object>(positional && keywords ? PyDict_New() : nullptr);
    if (!positional || (keywords && !named)) {
      return nullptr;
    }
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyTuple_SET_ITEM(positional.ptr(), i, Py_NewRef(arguments[i]));
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      if (PyDict_SetItem(named.ptr(), PyTuple_GET_ITEM(keywords, i), arguments[count + i]) < 0) {
        return nullptr;
      }
    }
    return Py_TYPE(function)->tp_call(function, positional.ptr(), named.ptr());
  }
};

// Its references are owned for good, since a call may still be inside when the shortcut is switched off.
struct Entry {
  PyObject* function;
  PyObject* code;      // null for a pybind11 function
  PyObject* shortcut;  // what `serve_read` is handed
  vectorcallfunc stock;
};

constexpr size_t most_shortcuts = 32;
inline std::array<Entry, most_shortcuts> entries{};
inline PyObject* (*serve_read)(PyObject* shortcut, ReadCall&) = nullptr;

template <size_t index>
PyObject* enter(PyObject* function, PyObject* const* arguments, size_t flagged_count, PyObject* keywords) {
  const Entry& entry = entries[index];
  ReadCall call{entry.stock, function, arguments, flagged_count, keywords};
  // Dynamo copies a function together with its entry point, and a function's code can be replaced.
  const bool changed = function != entry.function || (entry.code && PyFunction_GET_CODE(function) != entry.code);
  if (changed || (entry.code && frames_are_intercepted())) {
    return call.on_stock();
  }
  return serve_read(entry.shortcut, call);
}

inline constexpr auto entry_points = []<size_t... indices>(std::index_sequence<indices...>) {
  return std::array<vectorcallfunc, most_shortcuts>{enter<indices>...};
}(std::make_index_sequence<most_shortcuts>{});

inline vectorcallfunc& entry_point_of(PyObject* function) {
  return PyFunction_Check(function) ? reinterpret_cast<PyFunctionObject*>(function)->vectorcall
                                    : reinterpret_cast<PyCFunctionObject*>(function)->vectorcall;
}

// Returns the index of the entry, which is off until `switch_shortcut`.
inline size_t add_shortcut(PyObject* function, PyObject* shortcut) {
  TORCH_CHECK_TYPE(PyFunction_Check(function) || PyCFunction_CheckExact(function), "expected a function");
  size_t index = 0;
  while (index < most_shortcuts && entries[index].function && entries[index].function != function) {
    ++index;
  }
  TORCH_CHECK(index < most_shortcuts, "too many shortcuts");
  Entry& entry = entries[index];
  if (!entry.function) {
    entry.function = Py_NewRef(function);
    entry.code = PyFunction_Check(function) ? Py_NewRef(PyFunction_GET_CODE(function)) : nullptr;
    entry.stock = entry_point_of(function);
  }
  entry.shortcut = Py_NewRef(shortcut);
  return index;
}

// An entry point that someone else has set stays.
inline void switch_shortcut(size_t index, bool on) {
  const Entry& entry = entries[index];
  const vectorcallfunc from = on ? entry.stock : entry_points[index], to = on ? entry_points[index] : entry.stock;
  if (entry_point_of(entry.function) != from) {
    return;
  }
#if PY_VERSION_HEX >= 0x030C0000
  if (entry.code) {
    return PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(entry.function), to);
  }
#endif
  entry_point_of(entry.function) = to;
}

// False for a tensor whose storage has been shrunk under it.
inline bool has_all_its_data(const at::Tensor& contiguous) {
  const size_t needed = (contiguous.storage_offset() + contiguous.numel()) * contiguous.itemsize();
  return contiguous.has_storage() && contiguous.storage().data() && contiguous.storage().nbytes() >= needed;
}

// Whether `__init__` has given this pybind11 object its C++ value.
inline bool is_constructed(PyObject* object) {
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(object);
  return instance->simple_layout && instance->simple_holder_constructed;
}

// Whether the object has an attribute of its own in front of this method of its class. Asking for its `__dict__`
// would tell too, but before Python 3.13 that slows every later read of its attributes.
inline bool hides_method(PyObject* object, PyObject* name) {
  PyObject* method = _PyType_Lookup(Py_TYPE(object), name);
  if (!method || !PyFunction_Check(method)) {
    return false;
  }
  pybind11::object found = checked(PyObject_GenericGetAttr(object, name));
  return !PyMethod_Check(found.ptr()) || PyMethod_GET_FUNCTION(found.ptr()) != method ||
         PyMethod_GET_SELF(found.ptr()) != object;
}

}  // namespace shim
