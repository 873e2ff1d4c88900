// Linking a tensor to its Python object, while this thread holds the only reference to each.
#pragma once

#include <c10/core/TensorImpl.h>
#include <torch/csrc/utils/pyobject_preservation.h>
#include <torch/headeronly/version.h>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13

// These releases declare this function, which alone may write the fields, but their libraries do not export it.
// wrapper.h says what it gains.
inline void torch::utils::PyObjectPreservation::init_fresh_nonatomic(c10::intrusive_ptr_target* tensor,
                                                                     c10::impl::PyObjectSlot* link, PyObject* object) {
  constexpr auto unshared = std::memory_order_relaxed;
  link->pyobj_interpreter_.store(c10::impl::getGlobalPyInterpreter(), unshared);
  link->store_pyobj(object);
  auto& counts = tensor->combined_refcount_;
  counts.store(counts.load(unshared) | c10::detail::kHasPyObject, unshared);
}

namespace shim {
inline void attach(c10::TensorImpl& tensor, PyObject* object) {
  torch::utils::PyObjectPreservation::init_fresh_nonatomic(&tensor, tensor.pyobj_slot(), object);
}
}  // namespace shim

#else

namespace shim {
inline void attach(c10::TensorImpl& tensor, PyObject* object) {
  torch::utils::PyObjectPreservation::init_fresh_nonatomic(tensor, object);
}
}  // namespace shim

#endif
