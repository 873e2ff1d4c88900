// A wrapper is a tensor without data whose Python object holds the real one: a DTensor or an
// AsyncCollectiveTensor.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/detach_ops.h>
#include <torch/csrc/autograd/variable.h>

#include "attach.h"
#include "modes.h"
#include "python.h"

namespace shim {

inline std::atomic<bool> switched_on{false};
inline PyTypeObject* tensor_type = nullptr;
inline PyTypeObject* dtensor_type = nullptr;
inline PyTypeObject* async_type = nullptr;

// How torch's Python tensors begin. Making wrappers through torch's Python would slow a tensor-parallel training step
// by 8 to 25%.
struct TensorObject {
  PyObject_HEAD at::Tensor tensor;
};

// The caller has checked the type.
inline at::Tensor& tensor_of(PyObject* object) { return reinterpret_cast<TensorObject*>(object)->tensor; }

// For what Python code has returned. As in autograd, None stands for an undefined tensor.
inline at::Tensor checked_tensor(PyObject* object) {
  if (object == Py_None) {
    return {};
  }
  TORCH_CHECK_TYPE(PyObject_TypeCheck(object, tensor_type), "expected a tensor, got ", Py_TYPE(object)->tp_name);
  return tensor_of(object);
}

// Borrowed. Null if Python has never seen the tensor.
inline PyObject* object_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

inline int64_t device_type(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.device().type()); }

// A device with no index is the current one.
inline bool is_on(const at::Tensor& tensor, const c10::IValue& device) {
  const c10::Device named = device.toDevice();
  return named.has_index() ? named == tensor.device() : named.type() == tensor.device().type();
}

inline bool is_subclass(const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

inline bool has_known_strides(const at::Tensor& tensor) {
  return !tensor.is_nested() && tensor.layout() == at::kStrided &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// Without and with a __torch_dispatch__ of its own.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.defined() && !is_subclass(tensor) && has_known_strides(tensor);
}

inline bool has_own_ops(const at::Tensor& tensor) {
  return tensor.defined() && is_subclass(tensor) && has_known_strides(tensor);
}

// For each tensor subclass among its arguments, even in `x.shape`, torch looks `__torch_function__` up
// by a C string, which it must first decode and hash. A type can take that lookup over.
inline PyObject* get_attribute(PyObject* object, char* name) {
  static PyObject* const torch_function = PyUnicode_InternFromString("__torch_function__");
  if (std::strcmp(name, "__torch_function__") == 0) {
    PyObject* found = _PyType_Lookup(Py_TYPE(object), torch_function);
    return found && !Py_TYPE(found)->tp_descr_get ? Py_NewRef(found) : PyObject_GetAttr(object, torch_function);
  }
  auto decoded = pybind11::reinterpret_steal<pybind11::object>(PyUnicode_FromString(name));
  return decoded ? PyObject_GetAttr(object, decoded.ptr()) : nullptr;
}

inline void shorten_attribute_lookups(bool on) {
  dtensor_type->tp_getattr = async_type->tp_getattr = on ? get_attribute : nullptr;
}

inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

inline size_t storage_address(const at::Tensor& tensor) {
  return tensor.has_storage() ? reinterpret_cast<size_t>(tensor.storage().unsafeGetStorageImpl()) : 0;
}

// Whether the tensor may be written to unseen, if the caller knows of this many references to its Python object.
inline bool is_only_holder(PyObject* object, Py_ssize_t references) {
  const at::Tensor& tensor = tensor_of(object);
  return Py_REFCNT(object) == references && tensor.use_count() == 1 && tensor.has_storage() &&
         tensor.storage().use_count() == 1 && tensor.is_contiguous();
}

inline bool has_tangent(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta && (meta->fw_grad_ || tensor.is_view()) && tensor._fw_grad(0).defined();
}

// Autograd saves outputs through shallow_copy_and_detach, which calls Python directly, past the
// dispatcher. This sends it to the dispatcher's `detach`, where our kernel is.
class WrapperImpl final : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;
  using Pointer = c10::intrusive_ptr<TensorImpl>;

  Pointer shallow_copy_and_detach(const c10::VariableVersion& version, bool mutable_metadata) const override {
    if (!switched_on || observed() || c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python) ||
        !is_python_dispatch()) {
      return TensorImpl::shallow_copy_and_detach(version, mutable_metadata);
    }
    at::Tensor self(Pointer::unsafe_reclaim_from_nonowning(const_cast<WrapperImpl*>(this)));
    Pointer copy = at::_ops::detach::redispatch(key_set() - above_python, self).unsafeReleaseIntrusivePtr();
    if (!copy->is_inference()) {
      copy->set_version_counter(version);
    }
    copy->set_allow_tensor_metadata_change(mutable_metadata);
    return copy;
  }

  Pointer shallow_copy_and_detach(c10::VariableVersion&& version, bool mutable_metadata) const override {
    return shallow_copy_and_detach(std::as_const(version), mutable_metadata);
  }
};

inline c10::Storage storage_without_data(const at::Tensor& inner, at::IntArrayRef sizes, at::IntArrayRef strides) {
  static c10::Allocator* const allocator = c10::GetAllocator(c10::kMeta);
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, inner.itemsize(), inner.storage_offset());
  return {c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(nullptr, inner.device()), allocator, true};
}

// A new `type` object that stands for `inner`, with its slots still empty. As a view of `base`
// it has a version counter whenever `base` has one, inference mode or not. Both pointers may be null.
inline PyObject* new_wrapper(PyTypeObject* type, const at::Tensor& inner, at::IntArrayRef sizes,
                             at::IntArrayRef strides, const at::Tensor* base, const at::Tensor* storage_owner) {
  constexpr c10::DispatchKeySet lazy_bits({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  const c10::Device device = inner.device();
  // `to` is declared as a view, yet its result may lie on another device, which a wrapper reads from its storage.
  base = base && base->defined() && base->device() == device ? base : nullptr;
  const bool shares = storage_owner && storage_owner->has_storage() && storage_owner->device() == device;
  c10::Storage storage = shares ? storage_owner->storage() : storage_without_data(inner, sizes, strides);
  auto inherited = c10::DispatchKeySet::from_raw_repr(inner.key_set().raw_repr() & lazy_bits.raw_repr() &
                                                      ~c10::full_backend_mask);
  at::Tensor wrapper =
      base && !base->is_inference() && c10::InferenceMode::is_enabled()
          ? at::detail::make_tensor<WrapperImpl>(c10::TensorImpl::VIEW, std::move(storage),
                                                 (base->key_set() - lazy_bits) | inherited, inner.dtype())
          : at::detail::make_tensor<WrapperImpl>(
                std::move(storage), inherited.add(c10::computeDispatchKey(inner.scalar_type(), inner.layout(), device)),
                inner.dtype());
  c10::TensorImpl* impl = wrapper.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(sizes, strides, inner.storage_offset());
  impl->set_python_dispatch(true);

  PyObject* object = type->tp_alloc(type, 0);
  if (object) {
    new (&tensor_of(object)) at::Tensor(std::move(wrapper));
    attach(*impl, object);
  }
  return object;
}

// After an op that changed the shape of `inner` in place.
inline void reshape_wrapper(const at::Tensor& wrapper, const at::Tensor& inner, at::IntArrayRef sizes,
                            at::IntArrayRef strides) {
  wrapper.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, inner.storage_offset());
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, wrapper.itemsize(), inner.storage_offset());
  if (bytes > wrapper.storage().nbytes()) {
    wrapper.storage().set_nbytes(bytes);
  }
}

}  // namespace shim
