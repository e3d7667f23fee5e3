// Gives a non-Apple build of torch a device called "mps", backed by host memory.
// Only allocation, views and generators live here; the Python files supply the kernels and the rules.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <unistd.h>

#include <atomic>
#include <cstring>

namespace {

const c10::Device kMps(c10::DeviceType::MPS, 0);
constexpr c10::DispatchKeySet kMpsKeys(c10::DispatchKey::MPS);

std::atomic<size_t> allocated_bytes;
std::pair<unsigned, unsigned> macos_version;

// The host waits for the GPU. That is when a Mac reports what went wrong in the work before; see stream.py.
void wait_for_device() {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("virtual_mps::wait", "").typed<void()>();
  op.call();
}

// Keeps a storage alive while the other device uses its memory.
struct Loan {
  c10::Storage owner;
  size_t charged_bytes;
  ~Loan() { allocated_bytes -= charged_bytes; }
};

c10::DataPtr lend(const c10::Storage& owner, c10::Device borrower) {
  auto* loan = new Loan{owner, borrower.is_mps() ? owner.nbytes() : 0};
  allocated_bytes += loan->charged_bytes;
  return {const_cast<void*>(owner.data()), loan, [](void* p) { delete static_cast<Loan*>(p); }, borrower};
}

struct HostAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), n, c10::GetCPUAllocator());
    if (n) std::memset(host.mutable_data(), 0xFF, n);  // NaN or -1: memory that nothing wrote shows in results
    return lend(host, kMps);
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} allocator;

// A CPU generator that says it is on mps, so that the device has a random stream of its own.
struct HostGenerator final : c10::GeneratorImpl {
  at::Generator host;
  explicit HostGenerator(at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(kMps, kMpsKeys), host(std::move(host)) {}
  static c10::DeviceType device_type() { return c10::DeviceType::MPS; }
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.get_state().getIntrusivePtr(); }
  HostGenerator* clone_impl() const override { return new HostGenerator(host.clone()); }
};

const at::Generator default_generator = at::make_generator<HostGenerator>();

at::Generator host_generator(std::optional<at::Generator> generator) {
  return at::get_generator_or_default<HostGenerator>(generator, default_generator)->host;
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::MPS> {
  c10::Device exchangeDevice(c10::Device) const override { return kMps; }
  c10::Device getDevice() const override { return kMps; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kMps); }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kMps); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeStream(const c10::Stream&) const override { wait_for_device(); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device(); }
};

void refuse_float64(std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble && dtype != at::kComplexDouble, "virtual mps: Metal has no float64");
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  refuse_float64(dtype);
  return at::detail::empty_generic(size, &allocator, kMpsKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  refuse_float64(dtype);
  return at::detail::empty_strided_generic(size, stride, &allocator, kMpsKeys, c10::dtype_or_default(dtype));
}

// The same memory, seen from the other device.
at::Tensor retag(const at::Tensor& t) {
  const bool to_mps = t.is_cpu();
  if (to_mps) refuse_float64(t.scalar_type());
  c10::Storage storage(c10::Storage::use_byte_size_t(), t.storage().nbytes(),
                       lend(t.storage(), to_mps ? kMps : c10::Device(c10::kCPU)),
                       to_mps ? &allocator : c10::GetCPUAllocator(), /*resizable=*/true);
  auto out = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), to_mps ? kMpsKeys : c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  out._set_conj(t.is_conj());
  out._set_neg(t.is_neg());
  return out;
}

// Points `t` at the memory and shape of `source`, after a kernel resized an output.
void adopt(const at::Tensor& t, const at::Tensor& source) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(source.storage());
  t.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

at::Tensor& set_storage(at::Tensor& t, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_sizes_and_strides(
      size, stride.empty() ? at::IntArrayRef(c10::contiguous_strides(size)) : stride, offset);
  return t;
}

struct Hooks final : at::MPSHooksInterface {
  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return macos_version >= std::pair(major, minor);
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<HostGenerator>(); }
  c10::Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  size_t getCurrentAllocatedMemory() const override { return allocated_bytes; }
  size_t getDriverAllocatedMemory() const override { return allocated_bytes; }
  size_t getRecommendedMaxMemory() const override { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
  void deviceSynchronize() const override { wait_for_device(); }
  void emptyCache() const override {}
};

// torch creates its hooks once, at the first question about a device, so they are replaced where they stand.
static_assert(sizeof(Hooks) == sizeof(at::MPSHooksInterface));
const auto* mps_shown = new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks();
// torch allows one accelerator per process, so a CUDA build gets the hooks of a build without CUDA.
const auto* cuda_hidden =
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) at::CUDAHooksInterface();

}  // namespace

C10_REGISTER_GUARD_IMPL(MPS, Guard)
static const bool allocator_set = (c10::SetAllocator(c10::DeviceType::MPS, &allocator), true);

TORCH_LIBRARY(virtual_mps, m) {
  m.def("retag", retag);
  m.def("adopt", adopt);
  m.def("host_generator", host_generator);
  m.def("set_macos", [](int64_t major, int64_t minor) { macos_version = {major, minor}; });
  m.def("wait() -> ()");
}

// Lazily conjugated or negated tensors must reach retag as they are.
TORCH_LIBRARY_IMPL(virtual_mps, Conjugate, m) { m.impl("retag", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(virtual_mps, Negative, m) { m.impl("retag", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, MPS, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}
