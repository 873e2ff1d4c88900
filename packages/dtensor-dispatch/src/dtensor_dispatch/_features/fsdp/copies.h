// The copies into and out of the buffers of FSDP2's collectives. They run the kernels that torch's do.
#pragma once

#include <ATen/ops/_chunk_cat_ops.h>
#include <ATen/ops/_foreach_copy_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/split_with_sizes_copy_ops.h>

#include "shim/wrapper.h"

namespace shim {

// Returns this rank's part of `gathered`. A shard of another dtype is cast on the way, which saves torch's extra copy.
inline at::Tensor copy_shards_in(const at::Tensor& gathered, const std::vector<at::Tensor>& shards, int64_t rank) {
  DropGil unlocked;
  at::DimVector sizes;
  for (const at::Tensor& shard : shards) {
    sizes.push_back(shard.numel());
  }
  const int64_t total = c10::sum_integers(sizes);
  at::Tensor own = gathered.narrow(0, rank * total, total);
  at::_ops::_foreach_copy_::call(own.split_with_sizes(sizes), shards, /*non_blocking=*/false);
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
    rows.push_back((flat.dtype() == gathered.dtype() ? flat : flat.view(at::kByte)).view({ranks, -1}));
    sizes.push_back(rows.back().size(1));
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
