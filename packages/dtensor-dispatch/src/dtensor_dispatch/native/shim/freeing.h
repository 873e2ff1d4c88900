// Freeing a DTensor without handing the GIL over.
//
// torch drops the GIL to free any tensor, in case that takes long. A wrapper has no data: its local tensor is
// freed on its own, in torch's way. This can go once torch keeps the GIL for tensors without data.
#pragma once

#include "wrapper.h"

namespace shim {

inline destructor stock_dealloc = nullptr;

// Whether `object` is the only owner of a wrapper that has no data, hooks, graph or gradient.
inline bool is_light(PyObject* object) {
  const auto& [head, tensor, hooks, accumulation_hooks] = *reinterpret_cast<TensorObject*>(object);
  if (hooks || accumulation_hooks || object_of(tensor) != object || tensor.use_count() != 1) {
    return false;
  }
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return storage && !storage->_mutable_data_ptr_no_checks() &&
         !(meta && (meta->grad_fn_ || meta->grad_.defined() || meta->fw_grad_));
}

// Python calls this last, after it has run any finalizer and cleared the weak references, slots and dict.
inline void dealloc_tensor(PyObject* object) {
  if (!Py_IS_TYPE(object, dtensor_type) || !is_light(object)) {
    return stock_dealloc(object);
  }
  PyObject_GC_UnTrack(object);
  tensor_of(object).unsafeGetTensorImpl()->pyobj_slot()->clear();
  tensor_of(object).~Tensor();
  Py_TYPE(object)->tp_free(object);
}

// Stands aside if torch's tensors have fields that TensorObject lacks, or someone else has come in between.
inline void shorten_freeing(bool on) {
  PyTypeObject* base = tensor_type->tp_base;
  if (!stock_dealloc && base->tp_basicsize == sizeof(TensorObject) && !(base->tp_flags & Py_TPFLAGS_HEAPTYPE)) {
    stock_dealloc = base->tp_dealloc;
  }
  if (base->tp_dealloc == stock_dealloc || base->tp_dealloc == dealloc_tensor) {
    base->tp_dealloc = on ? dealloc_tensor : stock_dealloc;
  }
}

}  // namespace shim
