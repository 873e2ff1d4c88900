// Kernels for the functional collectives. One in front of autograd's, and one for the op that makes an async tensor,
// stand in for Python ones, and are removable once torch's are native. A third counts what is sent.
#pragma once

#include "registration.h"

namespace shim {

// The kernel that is registered for all backends. Ours hide it only on some, so it is read at the key of another.
class SharedKernel {
 public:
  SharedKernel(const Op& op, c10::DispatchKey elsewhere) : elsewhere_(elsewhere), stock_(kernel_for(op, elsewhere_)) {}

  // All Python kernels have the same C function, and differ in their functor, which is a kernel's first field.
  bool is_stock(const Op& op) const { return std::memcmp(&kernel_for(op, elsewhere_), &stock_, sizeof(void*)) == 0; }

  void call(const Op& op, c10::DispatchKeySet keys, Stack* stack) const {
    c10::KernelFunction(kernel_for(op, elsewhere_)).callBoxed(op, keys, stack);  // a copy, as it may be replaced
  }

 private:
  c10::DispatchKeySet elsewhere_;
  c10::KernelFunction stock_;
};

// Goes past autograd when that has nothing to record.
class CollectiveAutograd final : public c10::OperatorKernel {
 public:
  explicit CollectiveAutograd(const Op& op) : shared_(op, c10::DispatchKey::AutogradMeta) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!switched_on || !shared_.is_stock(op) || traced() ||
        (c10::GradMode::is_enabled() && any_requires_grad(torch::jit::last(*stack, argument_count(op))))) {
      return shared_.call(op, keys, stack);
    }
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset);
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

 private:
  static bool any_requires_grad(c10::ArrayRef<c10::IValue> values) {
    return std::any_of(values.begin(), values.end(), [](const c10::IValue& value) {
      return value.isTensor() ? value.toTensor().defined() && value.toTensor().requires_grad()
                              : value.isList() && any_requires_grad(value.toListRef());
    });
  }

  SharedKernel shared_;
};

// Returns 1 with the result in place of the argument, 0 with that untouched, or -1 with a Python error.
inline int (*serve_wrapping)(c10::IValue& argument) = nullptr;

class Wrapping final : public c10::OperatorKernel {
 public:
  explicit Wrapping(const Op& op) : shared_(op, c10::DispatchKey::IPU) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    HoldGil gil;
    const int outcome = switched_on && shared_.is_stock(op) ? serve_wrapping(stack->back()) : 0;
    if (outcome < 0) {
      throw_python_error();
    }
    if (outcome == 0) {
      shared_.call(op, keys, stack);
    }
  }

 private:
  SharedKernel shared_;
};

// Returns 0, or -1 with a Python error.
inline int (*count_sent)(PyObject* kind, int64_t bytes) = nullptr;

class Counting final : public c10::OperatorKernel {
 public:
  Counting(const Op& op, PyObject* kind) : shared_(op, c10::DispatchKey::IPU), kind_(Py_NewRef(kind)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    if (switched_on) {
      const int64_t bytes = bytes_in(torch::jit::peek(*stack, 0, argument_count(op)));
      HoldGil gil;
      if (count_sent(kind_, bytes) < 0) {
        throw_python_error();
      }
    }
    shared_.call(op, keys, stack);
  }

 private:
  static int64_t bytes_in(const c10::IValue& value) {
    int64_t bytes = value.isTensor() ? value.toTensor().numel() * value.toTensor().element_size() : 0;
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>()) {
      bytes += bytes_in(item);
    }
    return bytes;
  }

  SharedKernel shared_;
  PyObject* kind_;
};

inline void keep_for_good(const Op& op, c10::DispatchKey key, auto functor) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(functor));
  installed[op.operator_name()].registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "dtensor-dispatch"));
}

// Whether someone has put a kernel of their own over torch's at this alias key.
inline bool is_overridden(const Op& op, const std::string& key) {
  return op.dumpState().find("\n" + key + "[alias] (inactive)") != std::string::npos;
}

// `wraps` says whether it is the op that makes an async tensor. A backend that has its own kernel keeps it.
inline void install_collective_kernels(const Op& op, bool wraps) {
  using Key = c10::DispatchKey;
  // torch generates no autograd kernel for an op that writes, so one that is there may do anything.
  const bool only_records = op.hasKernelForDispatchKey(Key::Autograd) && !op.schema().is_mutable() &&
                            !op.hasKernelForDispatchKey(Key::AutogradMeta) && !is_overridden(op, "Autograd");
  const bool only_wraps =
      wraps && !op.hasKernelForDispatchKey(Key::IPU) && !is_overridden(op, "CompositeExplicitAutograd");
  for (Key backend : {Key::CPU, Key::CUDA, Key::XPU, Key::PrivateUse1}) {
    const Key autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
    if (only_records && !op.hasKernelForDispatchKey(autograd)) {
      keep_for_good(op, autograd, std::make_unique<CollectiveAutograd>(op));
    }
    if (only_wraps && !op.hasKernelForDispatchKey(backend)) {
      keep_for_good(op, backend, std::make_unique<Wrapping>(op));
    }
  }
}

// At the backends' keys, so that a collective on fake or meta tensors is not counted.
inline void install_counting_kernels(const Op& op, PyObject* kind) {
  using Key = c10::DispatchKey;
  if (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) && !op.hasKernelForDispatchKey(Key::IPU)) {
    for (Key backend : {Key::CPU, Key::CUDA, Key::XPU, Key::PrivateUse1}) {
      if (!op.hasKernelForDispatchKey(backend)) {
        keep_for_good(op, backend, std::make_unique<Counting>(op, kind));
      }
    }
  }
}

}  // namespace shim
