// Putting our kernels into torch's dispatch table.
#pragma once

#include "unboxed.h"

namespace shim {

struct Installed {
  PyObject* signature = nullptr;  // owned; the kernel's callee fills it in
  std::vector<c10::RegistrationHandleRAII> registrations;
};

// Guarded by the GIL, and never destroyed: other threads may still run ops while the process exits.
inline auto& installed = *new std::unordered_map<c10::OperatorName, Installed>;

template <typename Functor, typename... Extra>
c10::RegistrationHandleRAII put_in_front(const Op& op, c10::DispatchKey key, Extra... extra) {
  auto functor = std::make_unique<Functor>(op.getComputedKernelForDispatchKey(key), std::move(extra)...);
  auto kernel = CommonSignatures::kernel(op, std::move(functor));
  return c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel), std::nullopt, nullptr,
                                                   "dtensor-dispatch");
}

// For as long as the op is defined: the dispatch table cannot change under threads that run the op.
// Leaves alone an op that has a kernel at this key, ours or not.
inline void install_kernel(const std::string& name, const std::string& overload) {
  std::optional<Op> op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (op && !op->hasKernelForDispatchKey(c10::DispatchKey::Python)) {
    Installed& ours = installed[op->operator_name()];
    ours.registrations.push_back(put_in_front<Kernel>(*op, c10::DispatchKey::Python, &ours.signature));
    if (AutogradBypass::suits(*op)) {
      const c10::KernelFunction& autograd = kernel_for(*op, c10::DispatchKeySet(c10::DispatchKey::AutogradCPU));
      ours.registrations.push_back(put_in_front<AutogradBypass>(*op, c10::DispatchKey::PythonTLSSnapshot, autograd));
    } else if (!op->hasKernelForDispatchKey(c10::DispatchKey::PythonTLSSnapshot) && CommonSignatures::include(*op)) {
      ours.registrations.push_back(put_in_front<Snapshot>(*op, c10::DispatchKey::PythonTLSSnapshot));
    }
  }
}

// For an op whose definition is gone. Our kernel would keep its entry in the dispatcher alive, and with
// it the old Python object, which torch would then pass for a new op of the same name.
inline void remove_kernel(const std::string& name, const std::string& overload) {
  if (c10::Dispatcher::singleton().findSchema({name, overload})) {
    return;
  }
  if (auto removed = installed.extract({name, overload})) {
    removed.mapped().registrations.clear();
    Py_XDECREF(removed.mapped().signature);
  }
}

// Only for torch's own ops, which are never freed, so that a handle may be kept by pointer.
inline const Op* find_op(const std::string& name, const std::string& overload) {
  static auto* const handles = new std::unordered_map<c10::OperatorName, Op>;
  Op op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  return &handles->try_emplace(op.operator_name(), op).first->second;
}

}  // namespace shim
