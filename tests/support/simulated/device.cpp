// A PrivateUse1 device whose memory is the host's and whose kernels are the CPU's. torch treats it as an
// accelerator: backward runs on its thread, and the engine keeps its streams in order. Work is done at
// once, so what a real device would get wrong shows only in the log.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

namespace {

const c10::Device the_device(c10::kPrivateUse1, 0);
thread_local c10::StreamId current_stream = 0;

// Never destroyed: the device's thread may outlive the main one.
struct State {
  std::mutex mutex;
  std::string log;
  int64_t allocated = 0, peak = 0;
  std::atomic<c10::StreamId> last_stream = 0;
  uint64_t random[2] = {0, 0};  // a seed and an offset, as CUDA has
}& state = *new State;

// One line: what happened, whether on the main thread, and the streams concerned.
void note(const std::string& what, c10::StreamId stream, std::optional<c10::StreamId> other = std::nullopt) {
  std::lock_guard lock(state.mutex);
  state.log += c10::str(what, "\t", gettid() == getpid(), "\t", stream, other ? c10::str("\t", *other) : "", "\n");
}

void count_bytes(int64_t change) {
  std::lock_guard lock(state.mutex);
  state.allocated += change;
  state.peak = std::max(state.peak, state.allocated);
}

struct CountingAllocator final : c10::Allocator {
  struct Block {
    void* data;
    int64_t size;
  };

  c10::Device device = the_device;

  c10::DataPtr allocate(size_t size) override {
    auto* block = new Block{c10::alloc_cpu(size), static_cast<int64_t>(size)};
    count_bytes(block->size);
    return {block->data, block, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    count_bytes(-block->size);
    c10::free_cpu(block->data);
  }

  void copy_data(void* target, const void* source, size_t size) const override { default_copy_data(target, source, size); }
} allocator;

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr data = allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    std::memcpy(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, the_device, id); }

  c10::DeviceType type() const override { return the_device.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return the_device; }
  c10::Device exchangeDevice(c10::Device) const override { return the_device; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(++state.last_stream); }
  c10::Stream exchangeStream(c10::Stream next) const override { return stream(std::exchange(current_stream, next.id())); }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& user) const override {
    note(data ? "record_stream" : "record_stream of no data", user.id());
  }

  // An event is the stream that it was last recorded on.
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new c10::StreamId(on.id());
  }
  void block(void* event, const c10::Stream& waiter) const override {
    if (event) {
      note("stream wait", waiter.id(), *static_cast<c10::StreamId*>(event));
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<c10::StreamId*>(event); }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

at::Tensor host_alias(const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor copy(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  note("kernel", current_stream);
  host_alias(target).copy_(host_alias(source));
  return target;
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != sizes) {
    impl->set_sizes_contiguous(sizes);
  }
  if (format) {
    impl->empty_tensor_restride(*format);
  }
  size_t needed = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
  return tensor;
}

// As on a GPU, only a scalar or an index may come from the host.
void refuse_host_tensors(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isTensorList()) {
      refuse_host_tensors(op, value.toListRef());
    } else if (value.isTensor() && value.toTensor().defined()) {
      TORCH_CHECK(!value.toTensor().is_cpu() || value.toTensor().dim() == 0, op.operator_name(), " got a CPU tensor");
    }
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_host_tensors(op, torch::jit::last(*stack, op.schema().arguments().size()));
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
    return at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  }
  // The CPU's generator is borrowed, so that the device's random numbers follow from its own state alone.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  at::Tensor host_state = generator.get_state();
  generator.set_current_seed(c10::hash_combine(state.random[0], state.random[1]));
  state.random[1] += 4;
  at::native::cpu_fallback(op, stack);
  generator.set_state(host_state);
}

constexpr c10::DispatchKeySet device_keys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, device_keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, device_keys, c10::dtype_or_default(dtype));
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, all) { all.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, aten) {
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("_copy_from", copy);
  aten.impl("_copy_from_and_resize", [](const at::Tensor& source, const at::Tensor& target) {
    return copy(source, target.resize_(source.sizes()), false);
  });
  aten.impl("_local_scalar_dense", [](const at::Tensor& tensor) { return host_alias(tensor).item(); });
  aten.impl("record_stream", [](at::Tensor&, c10::Stream user) { note("record_stream", user.id()); });

  // Views cannot go through a copy on the host.
  aten.impl("view", at::native::view);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("set_.source_Storage", at::native::set_);
  aten.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
}

extern "C" {

void add_to_log(const char* what) { note(what, current_stream); }

// Valid until the next call.
const char* take_log() {
  static std::string taken;
  std::lock_guard lock(state.mutex);
  taken = std::exchange(state.log, "");
  return taken.c_str();
}

int64_t memory_allocated() { return state.allocated; }

int64_t max_memory_allocated() { return state.peak; }

void reset_peak_memory_stats() { state.peak = state.allocated; }

// In place of the device's, for a test that does not use that.
void count_host_memory() {
  auto* on_host = new CountingAllocator;
  on_host->device = c10::kCPU;
  c10::SetAllocator(c10::kCPU, on_host, /*priority=*/100);
}

uint64_t* random_state() { return state.random; }
}
