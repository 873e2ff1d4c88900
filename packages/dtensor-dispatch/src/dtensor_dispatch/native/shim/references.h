// Copying and dropping tensors that have Python objects.
//
// A tensor owns a reference to its Python object for as long as anything besides that object holds the
// tensor. So torch acquires the GIL whenever the tensor's count goes from one to two, or back, which is slow
// even for the thread that has it. These functions make those two moves themselves, and leave the rest to torch.
#pragma once

#include "wrapper.h"

namespace shim {
struct CountReader;
}

// A tensor hides its count from all but this template.
template <>
struct c10::ExclusivelyOwnedTensorTraits<shim::CountReader> {
  static std::atomic<uint64_t>& counts(const intrusive_ptr_target& target) { return target.combined_refcount_; }
};

namespace shim {

// False, with nothing changed, unless the tensor has a Python object and its count was `from`.
inline bool move_count(const at::Tensor& tensor, uint32_t from, uint32_t to) {
  auto& counts = c10::ExclusivelyOwnedTensorTraits<CountReader>::counts(*tensor.unsafeGetTensorImpl());
  uint64_t seen = counts.load(std::memory_order_acquire);
  return c10::detail::has_pyobject(seen) && c10::detail::refcount(seen) == from && object_of(tensor) &&
         counts.compare_exchange_strong(seen, seen - from + to, std::memory_order_acq_rel);
}

// For a count that move_count has already raised.
inline at::Tensor adopt(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(impl));
}

// A copy. Needs the GIL.
inline at::Tensor share(const at::Tensor& tensor) {
  if (!move_count(tensor, 1, 2)) {
    return tensor;
  }
  Py_INCREF(object_of(tensor));
  return adopt(tensor.unsafeGetTensorImpl());
}

// For a tensor that is about to be destroyed, which it may leave undefined. Needs the GIL.
inline void let_go(at::Tensor& tensor) {
  // While Python exits, torch's copies take no reference, so there may be none to give back.
  if (Py_IsInitialized() && move_count(tensor, 2, 1)) {
    PyObject* object = object_of(tensor);
    tensor.unsafeReleaseTensorImpl();
    Py_DECREF(object);
  }
}

// Holds an argument during a call, so that the callee's passing copies of it do not take the GIL. The caller
// keeps the Python object alive until then, so the tensor's reference to it is due only if a copy outlasts the call.
class Pin {
 public:
  Pin(const auto&) {}

  Pin(const at::Tensor& tensor) {
    if (move_count(tensor, 1, 2)) {
      held_ = adopt(tensor.unsafeGetTensorImpl());
    }
  }

  Pin(const Pin&) = delete;

  ~Pin() {
    if (move_count(held_, 2, 1)) {
      held_.unsafeReleaseTensorImpl();
    } else if (held_.defined()) {
      held_.unsafeGetTensorImpl()->incref_pyobject();
    }
  }

 private:
  at::Tensor held_;
};

// Needs the GIL.
inline void drop_last(std::vector<c10::IValue>& stack, size_t count) {
  for (; count; --count) {
    if (stack.back().isTensor()) {
      let_go(stack.back().toTensor());
    }
    stack.pop_back();
  }
}

// An empty stack that takes over the memory of an earlier one. Needs the GIL at both ends of its life.
class ReusedStack : public std::vector<c10::IValue> {
 public:
  ReusedStack() {
    if (spare_count) {
      swap(spares[--spare_count]);
    } else {
      reserve(8);
    }
  }

  ReusedStack(const ReusedStack&) = delete;

  ~ReusedStack() {
    drop_last(*this, size());
    if (spare_count < most_spares) {
      swap(spares[spare_count++]);
    }
  }

 private:
  static constexpr size_t most_spares = 8;
  static inline size_t spare_count = 0;
  // Never destroyed: other threads may still run ops while the process exits.
  static inline auto* const spares = new std::vector<c10::IValue>[most_spares];
};

}  // namespace shim
