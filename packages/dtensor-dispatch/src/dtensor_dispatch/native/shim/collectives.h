// Kernels for the functional collectives, whose own are Python: one in front of autograd's, and one for the op that
// makes an async tensor. Removable once torch's are native.
#pragma once

#include "registration.h"

namespace shim {

// Goes past autograd when that has nothing to record.
class CollectiveAutograd final : public c10::OperatorKernel {
 public:
  explicit CollectiveAutograd(const Op& op) : stock_(registered(op)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::KernelFunction& current = registered(op);
    if (!switched_on || !is_stock(current) || traced() ||
        (c10::GradMode::is_enabled() && any_requires_grad(torch::jit::last(*stack, argument_count(op))))) {
      return c10::KernelFunction(current).callBoxed(op, keys, stack);  // a copy, in case it is replaced meanwhile
    }
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset);
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

 private:
  // What is registered for all backends, which ours hides only on some.
  static const c10::KernelFunction& registered(const Op& op) {
    return kernel_for(op, c10::DispatchKeySet(c10::DispatchKey::AutogradMeta));
  }

  // All Python kernels have the same C function, and differ in their functor, which is a kernel's first field.
  bool is_stock(const c10::KernelFunction& kernel) const { return std::memcmp(&kernel, &stock_, sizeof(void*)) == 0; }

  static bool any_requires_grad(c10::ArrayRef<c10::IValue> values) {
    return std::any_of(values.begin(), values.end(), [](const c10::IValue& value) {
      return value.isTensor() ? value.toTensor().defined() && value.toTensor().requires_grad()
                              : value.isList() && any_requires_grad(value.toListRef());
    });
  }

  c10::KernelFunction stock_;
};

// Returns 1 with the result in place of the argument, 0 with that untouched, or -1 with a Python error.
inline int (*serve_wrapping)(c10::IValue& argument) = nullptr;

class Wrapping final : public c10::OperatorKernel {
 public:
  explicit Wrapping(c10::SafeKernelFunction stock) : stock_(std::move(stock)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    HoldGil gil;
    const int outcome = switched_on ? serve_wrapping(stack->back()) : 0;
    if (outcome < 0) {
      throw_python_error();
    }
    if (outcome == 0) {
      stock_.callBoxed(op, keys, stack);
    }
  }

 private:
  c10::SafeKernelFunction stock_;
};

inline void keep_for_good(const Op& op, c10::DispatchKey key, auto functor) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(functor));
  installed[op.operator_name()].registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "dtensor-dispatch"));
}

// `wraps` says whether it is the op that makes an async tensor. A backend that has its own kernel keeps it.
inline void install_collective_kernels(const Op& op, bool wraps) {
  using Key = c10::DispatchKey;
  for (Key backend : {Key::CPU, Key::CUDA, Key::XPU, Key::PrivateUse1}) {
    const Key autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
    if (op.hasKernelForDispatchKey(Key::Autograd) && !op.hasKernelForDispatchKey(Key::AutogradMeta) &&
        !op.hasKernelForDispatchKey(autograd)) {
      keep_for_good(op, autograd, std::make_unique<CollectiveAutograd>(op));
    }
    if (wraps && !op.hasKernelForDispatchKey(backend)) {
      keep_for_good(op, backend, std::make_unique<Wrapping>(op.getComputedKernelForDispatchKey(backend)));
    }
  }
}

}  // namespace shim
