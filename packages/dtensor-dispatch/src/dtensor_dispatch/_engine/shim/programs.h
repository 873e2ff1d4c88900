// The arguments and results of a program's instructions.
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

inline c10::IValue value_from(at::Tensor& tensor, bool is_last_use) {
  return is_last_use ? c10::IValue(std::move(tensor)) : c10::IValue(tensor);
}

// Empties the stack into `values`, at those `places` that are not -1. A list counts as its items.
inline void take_results(Stack& stack, const std::vector<int>& places, std::vector<at::Tensor>& values) {
  if (stack.size() == 1 && stack[0].isList()) {
    stack = stack[0].toListRef().vec();
  }
  TORCH_CHECK(stack.size() == places.size(), "an op gave another number of results than when it was planned");
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] >= 0) {
      values[places[i]] = std::move(stack[i]).toTensor();
    }
  }
  stack.clear();
}

}  // namespace shim
