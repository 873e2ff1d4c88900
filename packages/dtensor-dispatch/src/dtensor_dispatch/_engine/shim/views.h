// Making a view again without the dispatcher, which costs several times what the view does.
#pragma once

#include <ATen/ops/mm_ops.h>
#include <c10/util/strides.h>

#include "wrapper.h"

namespace shim {

// What a view op made of one tensor. It makes the same of any other that has the same geometry.
class KnownView {
 public:
  // False for anything but an ordinary alias on the CPU or CUDA. Other backends may keep more in a tensor.
  bool learn(const at::Tensor& base, const at::Tensor& view) {
    const bool is_alias = is_dense(base) && (base.is_cpu() || base.is_cuda()) && !base.is_quantized() &&
                          is_dense(view) && view.key_set() == base.key_set() && view.dtype() == base.dtype() &&
                          view.is_alias_of(base) && view.storage_offset() == base.storage_offset();
    if (is_alias) {
      keys_ = base.key_set();
      base_sizes_ = base.sizes(), base_strides_ = base.strides(), sizes_ = view.sizes(), strides_ = view.strides();
    }
    return is_alias;
  }

  at::IntArrayRef sizes() const { return sizes_; }

  bool fits(const at::Tensor& base) const {
    return base.key_set() == keys_ && base.sizes().equals(base_sizes_) && base.strides().equals(base_strides_) &&
           is_in_bounds(base);
  }

  at::Tensor of(const at::Tensor& base) const {
    auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()), keys_,
                                                         base.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, base.storage_offset());
    return view;
  }

 private:
  // Not so once its storage has been freed, as FSDP does to a parameter's. torch's own views then raise.
  static bool is_in_bounds(const at::Tensor& base) {
    return base.storage().nbytes() >=
           at::detail::computeStorageNbytes(base.sizes(), base.strides(), base.itemsize(), base.storage_offset());
  }

  c10::DispatchKeySet keys_;
  at::DimVector base_sizes_, base_strides_, sizes_, strides_;
};

// Under inference mode `linear` has a sharding rule of its own, so it is the local op. With no bias and a contiguous
// input, torch makes it one `mm` between three views.
class KnownLinear {
 public:
  // With the local op's dispatch state.
  bool learn(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& result) {
    return is_dense(input) && is_dense(weight) && is_dense(result) && input.dim() > 2 && weight.dim() == 2 &&
           input.numel() && result.numel() && input.strides().equals(c10::contiguous_strides(input.sizes())) &&
           rows_.learn(input, input.view({-1, input.size(-1)})) && columns_.learn(weight, weight.t()) &&
           result.is_contiguous() && unfolded_.learn(result.view({-1, result.size(-1)}), result);
  }

  bool fits(const at::Tensor& input, const at::Tensor& weight) const { return rows_.fits(input) && columns_.fits(weight); }

  at::Tensor of(const at::Tensor& input, const at::Tensor& weight) const {
    at::Tensor product = at::_ops::mm::call(rows_.of(input), columns_.of(weight));
    return unfolded_.fits(product) ? unfolded_.of(product) : product.view(unfolded_.sizes());
  }

 private:
  KnownView rows_, columns_, unfolded_;
};

}  // namespace shim
