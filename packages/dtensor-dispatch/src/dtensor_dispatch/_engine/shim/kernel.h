// Where calls come in: a boxed kernel for each op at the Python dispatch key, in front of torch's fallback.
#pragma once

#include <ATen/DTensorState.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "counted.h"
#include "wrapper.h"

namespace shim {
struct TableReader;
}

// An op's handle hides its dispatch table from all but this template. torch's public way to ask for a kernel would
// make a tensor-parallel training step 8 to 15% slower.
template <>
class c10::TypedOperatorHandle<shim::TableReader> {
 public:
  static const KernelFunction& lookup(const OperatorHandle& op, DispatchKeySet keys) {
    return op.operatorDef_->op.lookup(keys);
  }
};

namespace shim {

using Op = c10::OperatorHandle;
using Stack = torch::jit::Stack;

inline const c10::KernelFunction& kernel_for(const Op& op, c10::DispatchKeySet keys) {
  return c10::TypedOperatorHandle<TableReader>::lookup(op, keys);
}

// Not inlined, so that the code that boxes the arguments is compiled once for each signature.
template <typename Result, typename... Arguments>
C10_NOINLINE Result call_kernel(const c10::KernelFunction& kernel, const Op& op, c10::DispatchKeySet keys,
                                Arguments... arguments) {
  return kernel.call<Result, Arguments...>(op, keys, std::forward<Arguments>(arguments)...);
}

inline bool is_aten(const Op& op) { return op.operator_name().name.starts_with("aten::"); }

inline bool is_dtensor(const auto&) { return false; }

inline bool is_dtensor(const at::Tensor& tensor) {
  PyObject* object = is_subclass(tensor) ? object_of(tensor) : nullptr;
  return object && Py_IS_TYPE(object, dtensor_type);
}

// Returns 1 with the results on the stack, 0 with the stack untouched, or -1 with a Python error.
// `signature` is a reference that the kernel keeps for the callee.
using Serve = int (*)(PyObject** signature, const Op& op, Stack* stack);
inline Serve serve_dtensors = nullptr;
inline Serve serve_async_tensors = nullptr;

// Who serves a call with these arguments, or null if it is none of our business. Needs no GIL: the stack
// keeps the arguments alive.
inline Serve server_for(c10::ArrayRef<c10::IValue> values) {
  Serve found = nullptr;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && is_subclass(value.toTensor())) {
      PyObject* object = object_of(value.toTensor());
      for (PyTypeObject* type = object ? Py_TYPE(object) : nullptr; type; type = type->tp_base) {
        if (type == dtensor_type) {
          return serve_dtensors;
        }
        found = type == async_type ? serve_async_tensors : found;
      }
    } else if (Serve inner = value.isList() ? server_for(value.toListRef()) : nullptr) {
      if (inner == serve_dtensors) {
        return inner;
      }
      found = inner;
    }
  }
  return found;
}

// An empty stack that takes over the memory of an earlier one. Needs the GIL at both ends of its life.
class ReusedStack : public Stack {
 public:
  ReusedStack() { spare_count ? swap(spares[--spare_count]) : reserve(8); }

  ReusedStack(const ReusedStack&) = delete;

  ~ReusedStack() {
    clear();
    if (spare_count < most_spares) {
      swap(spares[spare_count++]);
    }
  }

 private:
  static constexpr size_t most_spares = 8;
  static inline size_t spare_count = 0;
  // Never destroyed: other threads may still run ops while the process exits.
  static inline auto* const spares = new Stack[most_spares];
};

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction stock, PyObject** signature) : stock_(std::move(stock)), signature_(signature) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    if (Serve serve = switched_on ? server_for(torch::jit::last(*stack, op.schema().arguments().size())) : nullptr) {
      HoldGil gil;
      return run(serve, op, keys, stack);
    }
    at::impl::MaybeSetTLSOnEntryGuard snapshot;
    stock_.callBoxed(op, keys, stack);
  }

  // The same for a call with a DTensor that comes from unboxed.h.
  template <typename Result, typename... Arguments>
  Result unboxed(const Op& op, c10::DispatchKeySet keys, Arguments... arguments) {
    HoldGil gil;
    ReusedStack stack;
    (stack.emplace_back(arguments), ...);
    run(serve_dtensors, op, keys, &stack);
    if constexpr (std::is_reference_v<Result>) {
      return std::get<at::Tensor&>(std::tie(arguments...));  // the one that the op wrote to
    } else {
      return c10::impl::PopResult<Result>::call(stack);
    }
  }

 private:
  // With the GIL, which torch's fallback would take at once too.
  C10_NOINLINE void run(Serve serve, const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    at::impl::MaybeSetTLSOnEntryGuard snapshot;
    OneCall counted;
    counted.enter();
    if (!served(serve, op, stack)) {
      stock_.callBoxed(op, keys, stack);
    }
  }

  bool served(Serve serve, const Op& op, Stack* stack) {
    // Autograd and autocast have seen the wrapper, and must not see the local op too.
    c10::impl::ExcludeDispatchKeyGuard below(above_python);
    int outcome = serve(signature_, op, stack);
    if (outcome < 0) {
      throw_python_error();
    }
    return outcome;
  }

  c10::SafeKernelFunction stock_;
  PyObject** signature_;
};

// The first kernel that any call on a tensor subclass meets. It does what torch's does, which is to note the
// thread's dispatch state and pass the call on, but need not box the arguments.
class Snapshot : public c10::OperatorKernel {
 public:
  explicit Snapshot(c10::SafeKernelFunction stock) : stock_(std::move(stock)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) { stock_.callBoxed(op, keys, stack); }

  template <typename Result, typename... Arguments>
  Result unboxed(const Op& op, c10::DispatchKeySet keys, Arguments... arguments) {
    at::impl::MaybeSetTLSOnEntryGuard snapshot;
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::PythonTLSSnapshot);
    return call_kernel<Result, Arguments...>(kernel_for(op, keys), op, keys, std::forward<Arguments>(arguments)...);
  }

 private:
  c10::SafeKernelFunction stock_;
};

// A Snapshot that goes past autograd when that has nothing to record.
class AutogradBypass final : public Snapshot {
 public:
  AutogradBypass(c10::SafeKernelFunction stock, c10::KernelFunction autograd)
      : Snapshot(std::move(stock)), autograd_(std::move(autograd)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    bool dtensor = false;
    if (switched_on && is_passable(op, keys) &&
        unrecorded(torch::jit::last(*stack, op.schema().arguments().size()), dtensor) && dtensor) {
      op.redispatchBoxed(keys - skipped, stack);
    } else {
      Snapshot::operator()(op, keys, stack);
    }
  }

  template <typename Result, typename... Arguments>
  Result unboxed(const Op& op, c10::DispatchKeySet keys, Arguments... arguments) {
    if (!is_passable(op, keys) || !(unrecorded(arguments) && ...)) {
      return Snapshot::unboxed<Result, Arguments...>(op, keys, std::forward<Arguments>(arguments)...);
    }
    keys = keys - skipped;
    // A view keeps its base, which takes the GIL, and so does our Kernel next. Once will do for both. Autograd
    // must not run under the GIL, since it has locks of its own that it holds while it waits for it.
    std::optional<HoldGil> gil;
    if (!std::is_reference_v<Result> && keys.has(c10::DispatchKey::ADInplaceOrView) &&
        keys.has(c10::DispatchKey::Python)) {
      gil.emplace();
    }
    return call_kernel<Result, Arguments...>(kernel_for(op, keys), op, keys, std::forward<Arguments>(arguments)...);
  }

  // Only then is it known that the autograd kernel does nothing but record.
  static bool suits(const Op& op) {
    const std::string& name = op.operator_name().name;
    return is_aten(op) && name != "aten::_make_dual" && name != "aten::_fw_primal" &&
           !op.hasTag(at::Tag::inplace_view) &&
           !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
           !op.hasKernelForDispatchKey(c10::DispatchKey::PythonTLSSnapshot) && has_torchs_autograd(op);
  }

 private:
  static constexpr c10::DispatchKeySet skipped{
      {c10::DispatchKey::PythonTLSSnapshot, c10::DispatchKey::AutogradFunctionality}};

  // A kernel's description names the file that registered it.
  static bool has_torchs_autograd(const Op& op) {
    const std::string origin = op.getComputedKernelForDispatchKey(c10::DispatchKey::AutogradCPU).debug();
    return origin.find("/VariableType") != origin.npos || origin.find("/VariableFallbackKernel") != origin.npos;
  }

  C10_NOINLINE bool is_passable(const Op& op, c10::DispatchKeySet keys) const {
    // Any other key on the way, such as autocast's, has work to do.
    constexpr c10::DispatchKeySet passable = skipped | c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView);
    const uint64_t others = above_python.raw_repr() & ~passable.raw_repr() & ~c10::full_backend_mask;
    return !(keys.raw_repr() & others) && !observed() && !autograd_was_replaced(op, keys);
  }

  bool autograd_was_replaced(const Op& op, c10::DispatchKeySet keys) const {
    return keys.has(c10::DispatchKey::AutogradFunctionality) &&
           !kernel_for(op, keys.remove(c10::DispatchKey::PythonTLSSnapshot))._equalsBoxedAndUnboxed(autograd_);
  }

  static bool unrecorded(const auto&) { return true; }

  static bool unrecorded(const at::Tensor& tensor) {
    const bool other_subclass = is_subclass(tensor) && object_of(tensor) && !is_dtensor(tensor);
    return !tensor.defined() ||
           !(other_subclass || has_tangent(tensor) || (tensor.requires_grad() && c10::GradMode::is_enabled()));
  }

  static bool unrecorded(c10::ArrayRef<c10::IValue> values, bool& dtensor) {
    for (const c10::IValue& value : values) {
      if (value.isTensor()) {
        dtensor |= is_dtensor(value.toTensor());
        if (!unrecorded(value.toTensor())) {
          return false;
        }
      } else if (value.isList() && !unrecorded(value.toListRef(), dtensor)) {
        return false;
      }
    }
    return true;
  }

  c10::KernelFunction autograd_;  // torch's own
};

inline size_t argument_count(const Op& op) { return op.schema().arguments().size(); }

inline size_t result_count(const Op& op) { return op.schema().returns().size(); }

inline c10::IValue to_argument(const Op& op, size_t index, PyObject* value) {
  const c10::Argument& argument = op.schema().arguments().at(index);
  return torch::jit::toIValue(value, argument.type(), argument.N());
}

inline c10::IValue to_result(const Op& op, size_t index, PyObject* value) {
  return torch::jit::toIValue(value, op.schema().returns().at(index).type(), std::nullopt);
}

inline void call_without_gil(const Op& op, Stack* stack) {
  DropGil unlocked;
  op.callBoxed(stack);
}

inline void decompose_without_gil(const Op& op, Stack* stack) {
  DropGil unlocked;
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// Guards that are entered after their declaration, as Cython requires.
struct BelowAutograd {
  std::optional<c10::impl::ExcludeDispatchKeyGuard> guard;
  void enter() { guard.emplace(c10::autograd_dispatch_keyset_with_ADInplaceOrView); }
};

// torch plans under a fake mode, which an interruption can leave on the thread.
struct KeptThreadState {
  std::optional<at::ThreadLocalStateGuard> guard;
  void enter() { guard.emplace(at::ThreadLocalState()); }
};

struct ProfilerRange {
  std::unique_ptr<at::RecordFunction> range;
  void enter(const char* name) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) {
      range = std::make_unique<at::RecordFunction>(std::move(*callbacks));
      range->before(name);
    }
  }
};

inline c10::IValue empty_list_like(const c10::IValue& list) {
  c10::impl::GenericList fresh(list.toList().elementType());
  fresh.reserve(list.toListRef().size());
  return fresh;
}

inline void append(c10::IValue& list, c10::IValue&& value) { list.toList().push_back(std::move(value)); }

inline c10::IValue copy_of_list(const c10::IValue& list) { return list.toList().copy(); }

// The caller owns the list alone, and has checked the index.
inline c10::IValue& item(c10::IValue& list, size_t index) { return const_cast<c10::IValue&>(list.toListRef()[index]); }

}  // namespace shim
