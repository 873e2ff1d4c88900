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

// An op's handle hides its dispatch table from all but this template.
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

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction stock, PyObject** signature) : stock_(std::move(stock)), signature_(signature) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    at::impl::MaybeSetTLSOnEntryGuard snapshot;
    Serve serve = switched_on ? server_for(torch::jit::last(*stack, op.schema().arguments().size())) : nullptr;
    if (!serve) {
      return stock_.callBoxed(op, keys, stack);
    }
    OneCall counted;
    counted.enter();
    if (!run(serve, op, stack)) {
      stock_.callBoxed(op, keys, stack);
    }
  }

 private:
  bool run(Serve serve, const Op& op, Stack* stack) {
    // Autograd and autocast have seen the wrapper, and must not see the local op too.
    c10::impl::ExcludeDispatchKeyGuard below(above_python);
    HoldGil gil;
    int served = serve(signature_, op, stack);
    if (served < 0) {
      throw_python_error();
    }
    return served;
  }

  c10::SafeKernelFunction stock_;
  PyObject** signature_;
};

// The first kernel that any call on a tensor subclass meets. When autograd has nothing to record, this
// one goes past it, which saves unboxing the arguments and boxing them again.
class AutogradBypass final : public c10::OperatorKernel {
 public:
  AutogradBypass(c10::SafeKernelFunction stock, c10::KernelFunction autograd)
      : stock_(std::move(stock)), autograd_(std::move(autograd)) {}

  void operator()(const Op& op, c10::DispatchKeySet keys, Stack* stack) {
    bool dtensor = false;
    // Any other key on the way, such as autocast's, has work to do.
    constexpr c10::DispatchKeySet skipped({c10::DispatchKey::PythonTLSSnapshot, c10::DispatchKey::AutogradFunctionality});
    constexpr c10::DispatchKeySet passable = skipped | c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView);
    const uint64_t others = above_python.raw_repr() & ~passable.raw_repr() & ~c10::full_backend_mask;
    if (switched_on && !(keys.raw_repr() & others) && !observed() &&
        unrecorded(torch::jit::last(*stack, op.schema().arguments().size()), dtensor) && dtensor &&
        !autograd_was_replaced(op, keys)) {
      op.redispatchBoxed(keys - skipped, stack);
    } else {
      stock_.callBoxed(op, keys, stack);
    }
  }

  // Only then is it known that the autograd kernel does nothing but record.
  static bool suits(const Op& op) {
    const std::string& name = op.operator_name().name;
    return name.starts_with("aten::") && name != "aten::_make_dual" && name != "aten::_fw_primal" &&
           !op.hasTag(at::Tag::inplace_view) &&
           !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
           !op.hasKernelForDispatchKey(c10::DispatchKey::PythonTLSSnapshot) && has_torchs_autograd(op);
  }

 private:
  // A kernel's description names the file that registered it.
  static bool has_torchs_autograd(const Op& op) {
    const std::string origin = op.getComputedKernelForDispatchKey(c10::DispatchKey::AutogradCPU).debug();
    return origin.find("/VariableType") != origin.npos || origin.find("/VariableFallbackKernel") != origin.npos;
  }

  bool autograd_was_replaced(const Op& op, c10::DispatchKeySet keys) const {
    return keys.has(c10::DispatchKey::AutogradFunctionality) &&
           !kernel_for(op, keys.remove(c10::DispatchKey::PythonTLSSnapshot))._equalsBoxedAndUnboxed(autograd_);
  }

  static bool unrecorded(c10::ArrayRef<c10::IValue> values, bool& dtensor) {
    for (const c10::IValue& value : values) {
      if (value.isTensor() && value.toTensor().defined()) {
        const at::Tensor& tensor = value.toTensor();
        PyObject* object = is_subclass(tensor) ? object_of(tensor) : nullptr;
        dtensor |= object && Py_IS_TYPE(object, dtensor_type);
        if ((object && !Py_IS_TYPE(object, dtensor_type)) || has_tangent(tensor) ||
            (tensor.requires_grad() && c10::GradMode::is_enabled())) {
          return false;
        }
      } else if (value.isList() && !unrecorded(value.toListRef(), dtensor)) {
        return false;
      }
    }
    return true;
  }

  c10::SafeKernelFunction stock_;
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

inline void append(c10::IValue& list, c10::IValue&& value) {
  static_cast<c10::detail::ListImpl*>(const_cast<void*>(list.internalToPointer()))->list.push_back(std::move(value));
}

inline c10::IValue copy_of_list(const c10::IValue& list) { return list.toList().copy(); }

// The caller owns the list alone, and has checked the index.
inline c10::IValue& item(c10::IValue& list, size_t index) { return const_cast<c10::IValue&>(list.toListRef()[index]); }

inline void keep_items(c10::IValue& list, const std::vector<int64_t>& indices) {
  c10::List<at::Tensor> kept;
  for (int64_t index : indices) {
    kept.push_back(list.toListRef().at(index).toTensor());
  }
  list = std::move(kept);
}

}  // namespace shim
