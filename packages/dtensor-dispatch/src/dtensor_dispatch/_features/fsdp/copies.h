// The copies into and out of the buffers of FSDP2's collectives. They run the kernels that torch's do.
#pragma once

#include <ATen/ops/_chunk_cat_ops.h>
#include <ATen/ops/_foreach_copy_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/split_with_sizes_copy_ops.h>
#include <c10/util/strides.h>
#include <torch/csrc/Device.h>

#include "shim/wrapper.h"

namespace shim {

// A contiguous view for one kernel to use. Autograd does not know of it, and where it can, nor does the dispatcher.
inline at::Tensor passing_view(const at::Tensor& base, at::IntArrayRef sizes, int64_t start) {
  if (!base.is_cpu() && !base.is_cuda()) {  // other backends may keep more in a tensor
    at::AutoDispatchBelowADInplaceOrView below;
    return base.as_strided(sizes, c10::contiguous_strides(sizes), base.storage_offset() + start);
  }
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                       base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  view.unsafeGetTensorImpl()->set_storage_offset(base.storage_offset() + start);
  const size_t end = (view.storage_offset() + view.numel()) * view.itemsize();
  TORCH_CHECK(end <= view.storage().nbytes(), "a buffer of FSDP2's is smaller than its tensor");
  return view;
}

// Returns this rank's part of `gathered`. A shard of another dtype is cast on the way, which saves torch's extra copy.
inline at::Tensor copy_shards_in(const at::Tensor& gathered, const std::vector<at::Tensor>& shards, int64_t rank) {
  DropGil unlocked;
  int64_t total = 0, start = 0;
  for (const at::Tensor& shard : shards) {
    total += shard.numel();
  }
  at::Tensor own = gathered.narrow(0, rank * total, total);
  TORCH_CHECK(own.dim() == 1 && own.is_contiguous(), "the buffer of an all-gather must be flat");
  std::vector<at::Tensor> parts;
  for (const at::Tensor& shard : shards) {
    parts.push_back(passing_view(own, {shard.numel()}, std::exchange(start, start + shard.numel())));
    if (!own.is_inference()) {
      parts.back().unsafeGetTensorImpl()->set_version_counter(own.unsafeGetTensorImpl()->version_counter());
    }
  }
  at::_ops::_foreach_copy_::call(parts, shards, /*non_blocking=*/false);
  return own;
}

// Where one tensor is gathered to.
struct GatherTarget {
  at::Tensor whole;  // flat
  int64_t slabs;     // how many pieces of each rank lie in it: one, unless a later dimension is sharded

  bool takes(const at::Tensor& gathered, int64_t elements) const {
    return whole.dim() == 1 && whole.is_contiguous() && whole.storage_offset() == 0 && elements > 0 && slabs > 0 &&
           whole.device() == gathered.device() && whole.nbytes() == elements * gathered.itemsize() &&
           (whole.dtype() == gathered.dtype() || gathered.scalar_type() == at::kByte);
  }
};

inline void copy_gathered_out(const at::Tensor& gathered, const std::vector<GatherTarget>& targets, int64_t ranks) {
  DropGil unlocked;
  at::AutoDispatchBelowADInplaceOrView below;  // autograd must not see a parameter change
  std::vector<at::Tensor> by_rank, rows;
  at::DimVector sizes;
  for (const auto& [whole, slabs] : targets) {
    const at::Tensor& flat = by_rank.emplace_back(slabs == 1 ? whole : whole.new_empty(whole.sizes()));
    const at::Tensor as_sent = flat.dtype() == gathered.dtype() ? flat : flat.view(at::kByte);
    sizes.push_back(as_sent.numel() / ranks);
    rows.push_back(passing_view(as_sent, {ranks, sizes.back()}, 0));
  }
  at::_ops::split_with_sizes_copy_out::call(gathered.view({ranks, -1}), c10::fromIntArrayRefSlow(sizes), 1, rows);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (const auto& [whole, slabs] = targets[i]; slabs != 1) {
      at::Tensor joined = whole.view({slabs, -1});
      at::_ops::cat_out::call(by_rank[i].view({ranks, slabs, -1}).unbind(0), 1, joined);
    }
  }
}

inline void copy_gradients_in(const at::Tensor& buffer, const std::vector<at::Tensor>& gradients, int64_t ranks) {
  DropGil unlocked;
  at::Tensor rows = buffer.view({ranks, -1});
  at::_ops::_chunk_cat_out::call(gradients, 0, ranks, rows);
}

inline at::Tensor new_buffer(int64_t length, int64_t dtype, PyObject* device) {
  const at::Device place = reinterpret_cast<THPDevice*>(device)->device;
  DropGil unlocked;
  return at::empty({length}, at::device(place).dtype(static_cast<at::ScalarType>(dtype)));
}

inline at::Tensor strided_part(const at::Tensor& flat, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t start) {
  return flat.as_strided(sizes, strides, flat.storage_offset() + start);
}

// By the storage's Python method, which knows how for every device.
inline void resize_memory(const at::Tensor& tensor, bool is_needed) {
  const size_t bytes = is_needed ? tensor.nbytes() : 0;
  if (tensor.storage().nbytes() != bytes) {
    static PyObject* const resize = PyUnicode_InternFromString("resize_");
    pybind11::object storage = checked(torch::createPyObject(tensor.storage()));
    checked(PyObject_CallMethodOneArg(storage.ptr(), resize, checked(PyLong_FromSize_t(bytes)).ptr()));
  }
}

}  // namespace shim
