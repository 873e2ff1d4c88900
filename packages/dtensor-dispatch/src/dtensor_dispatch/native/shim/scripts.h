// The arguments and results of a script's lines.
#pragma once

#include "kernel.h"

// Declared here because its header would slow the build.
namespace at::detail {
TORCH_API Tensor scalar_tensor_static(const Scalar&, std::optional<ScalarType>, std::optional<Device>);
}

namespace shim {

// An argument as a dispatch mode was shown it. A number in place of a tensor was one that torch had wrapped.
inline c10::IValue to_constant(const Op& op, size_t index, PyObject* value) {
  const c10::Argument& argument = op.schema().arguments().at(index);
  if (argument.type()->kind() != c10::TypeKind::TensorType || value == Py_None) {
    return torch::jit::toIValue(value, argument.real_type(), argument.N());
  }
  const at::Scalar number =
      PyBool_Check(value) ? at::Scalar(value == Py_True)
                          : torch::jit::toIValue(value, c10::NumberType::get(), std::nullopt).toScalar();
  at::Tensor wrapped = at::detail::scalar_tensor_static(number, number.type(), at::kCPU);
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

// An empty list of the type that the argument has.
inline c10::IValue list_for(const Op& op, size_t index) {
  return c10::impl::GenericList(op.schema().arguments().at(index).type()->expectRef<c10::ListType>().getElementType());
}

// Empties `results`. A list counts as its items.
inline void append_results(Stack& values, Stack& results) {
  for (c10::IValue& result : results) {
    if (result.isList()) {
      values.insert(values.end(), result.toListRef().begin(), result.toListRef().end());
    } else {
      values.push_back(std::move(result));
    }
  }
  results.clear();
}

}  // namespace shim
