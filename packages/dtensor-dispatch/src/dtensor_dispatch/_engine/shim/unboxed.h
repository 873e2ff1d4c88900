// A second way into our kernels, for the most common C++ signatures.
//
// To call a boxed kernel, torch copies the arguments to a stack, and takes the GIL to copy a DTensor.
// An unboxed kernel is given them as they are. Ops with other signatures, and calls with no DTensor,
// still come in boxed.
#pragma once

#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/chunk_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/softmax_ops.h>
#include <ATen/ops/split_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>

#include "kernel.h"

namespace shim {

template <typename Functor, typename Signature>
class Unboxed;

// `Functor` is a boxed kernel that also has an `unboxed` method, for calls with a DTensor.
template <typename Functor, typename Result, typename... Arguments>
class Unboxed<Functor, Result(Arguments...)> final : public c10::OperatorKernel {
 public:
  Unboxed(const Op& op, c10::KernelFunction boxed, Functor* functor)
      : op_(op), boxed_(std::move(boxed)), functor_(functor) {}

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) {
    if (switched_on && (is_dtensor(arguments) || ...)) {
      return functor_->template unboxed<Result, Arguments...>(op_, keys, std::forward<Arguments>(arguments)...);
    }
    return call_kernel<Result, Arguments...>(boxed_, op_, keys, std::forward<Arguments>(arguments)...);
  }

  Functor& functor() { return *functor_; }

 private:
  Op op_;
  c10::KernelFunction boxed_;  // owns the functor
  Functor* functor_;
};

}  // namespace shim

// A boxed call stays boxed. torch would unbox it, only for us to box it again.
template <typename Functor, typename Signature, bool legacy>
struct c10::impl::make_boxed_from_unboxed_functor<shim::Unboxed<Functor, Signature>, legacy> {
  static void call(OperatorKernel* kernel, const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    static_cast<shim::Unboxed<Functor, Signature>*>(kernel)->functor()(op, keys, stack);
  }
};

namespace shim {

inline bool same_types(const std::vector<c10::Argument>& these, const std::vector<c10::Argument>& those) {
  auto written = [](const c10::Argument& one) { return one.alias_info() && one.alias_info()->isWrite(); };
  return std::equal(these.begin(), these.end(), those.begin(), those.end(), [&](auto& one, auto& other) {
    return *one.real_type() == *other.real_type() && written(one) == written(other);
  });
}

// torch derives an aten op's C++ signature from its schema, with a few exceptions that the dispatcher knows of.
template <typename Example>
bool has_signature_of(const Op& op) {
  static const auto& example =
      c10::Dispatcher::singleton().findSchemaOrThrow(Example::name, Example::overload_name).schema();
  if (!same_types(op.schema().arguments(), example.arguments()) ||
      !same_types(op.schema().returns(), example.returns())) {
    return false;
  }
  try {
    op.typed<typename Example::schema>();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

template <typename... Examples>
struct Signatures {
  static bool include(const Op& op) { return is_aten(op) && (has_signature_of<Examples>(op) || ...); }

  // A kernel that can be called boxed, and also unboxed if the op and the functor allow it.
  template <typename Functor>
  static c10::KernelFunction kernel(const Op& op, std::unique_ptr<Functor> owned) {
    Functor* functor = owned.get();
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(owned)));
    if constexpr (requires { &Functor::template unboxed<at::Tensor, const at::Tensor&>; }) {
      (void)(is_aten(op) && (add_unboxed<Examples>(op, kernel, functor) || ...));
    }
    return kernel;
  }

 private:
  template <typename Example, typename Functor>
  static bool add_unboxed(const Op& op, c10::KernelFunction& kernel, Functor* functor) {
    using Both = Unboxed<Functor, typename Example::schema>;
    if (!has_signature_of<Example>(op)) {
      return false;
    }
    kernel = c10::KernelFunction::makeFromUnboxedFunctor<false, Both>(
        std::unique_ptr<c10::OperatorKernel>(new Both(op, kernel, functor)));
    return true;
  }
};

namespace ops = at::_ops;

// Each stands for all ops with its signature, and adds to the build time. The kernels look for tensors only in
// arguments of type Tensor, so none may have an optional tensor or a list of them.
using CommonSignatures =
    Signatures<ops::detach, ops::mul_Tensor, ops::mul_Scalar, ops::add_Tensor, ops::addmm, ops::mul__Tensor,
               ops::add__Tensor, ops::mul_out, ops::add_out, ops::view, ops::expand, ops::permute, ops::unsqueeze,
               ops::transpose_int, ops::select_int, ops::slice_Tensor, ops::split_Tensor, ops::chunk,
               ops::sum_dim_IntList, ops::softmax_int, ops::_softmax, ops::clone>;

}  // namespace shim
