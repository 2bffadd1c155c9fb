// A pretend accelerator: torch's PrivateUse1 device, with its values in host memory.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>

namespace {

using at::Tensor;
using c10::DeviceIndex;
using c10::IValue;
using c10::Storage;
using c10::Stream;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex N_DEVICES = 2;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1), CPU_KEYS(c10::DispatchKey::CPU);

enum Counter { TO_HOST, TO_DEVICE, SCALAR_READS };
std::atomic<int64_t> counters[3], allocations[N_DEVICES];

// As with CUDA, each thread has a current device, which is the first until the thread sets another.
thread_local DeviceIndex current = 0;

c10::Device device_at(DeviceIndex index) {
  TORCH_CHECK(index < N_DEVICES, "invalid device ordinal");
  return {TYPE, index < 0 ? current : index};
}

// Memory

constexpr size_t MEMORY = 1 << 30;  // What the device reports as free, whatever it holds.

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t n) override {
    void* data = c10::alloc_cpu(n);
    ++allocations[current];
    return {data, data, &c10::free_cpu, device_at(current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override { return {MEMORY, MEMORY}; }
} allocator;

// Gives a device storage new memory, filled as far as `from` reaches.
void refill(const Storage& storage, size_t n, const Storage& from) {
  c10::DeviceGuard guard(storage.device());
  auto data = allocator.allocate(n);
  if (size_t kept = std::min(n, from.nbytes())) std::memcpy(data.get(), from.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(n);
}

// Makes `tensor` read `storage` the way that `like` reads its own.
Tensor lay_out(Tensor tensor, const Storage& storage, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

Tensor tensor_over(const Storage& storage, c10::DispatchKeySet keys, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(Storage(storage), keys, like.dtype());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return lay_out(tensor, storage, like);
}

// For one call, pairs each device storage with a CPU storage over the same bytes.
class Twins {
  std::map<c10::StorageImpl*, Storage> host_, device_;

 public:
  Storage on_host(const Storage& storage) {
    auto& twin = host_[storage.unsafeGetStorageImpl()];
    if (!twin) {
      c10::DataPtr borrowed(storage.mutable_data(), c10::kCPU);
      twin = Storage({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
      device_[twin.unsafeGetStorageImpl()] = storage;
    }
    return twin;
  }
  Tensor on_host(const Tensor& tensor) {
    return tensor.is_cpu() ? tensor : tensor_over(on_host(tensor.storage()), CPU_KEYS, tensor);
  }
  Storage on_device(const Storage& twin) {
    auto& storage = device_[twin.unsafeGetStorageImpl()];
    if (!storage) storage = Storage({}, 0, &allocator, true);
    if (storage.data() != twin.data()) refill(storage, twin.nbytes(), twin);  // New, or grown.
    return storage;
  }
};

// Random numbers: the CPU's algorithm, in a stream that differs from the CPU's for every seed.

struct Generator final : c10::GeneratorImpl {
  static constexpr uint64_t SALT = 0x9E3779B9;
  at::Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ SALT);

  explicit Generator(DeviceIndex index) : GeneratorImpl(device_at(index), KEYS) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return host.current_seed() ^ SALT; }
  uint64_t seed() override { return host.seed() ^ SALT; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static const at::Generator generators[N_DEVICES] = {at::make_generator<Generator>(0),
                                                      at::make_generator<Generator>(1)};
  return generators[device_at(index).index()];
}

// Each device has one stream, on which all work is done at once.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  DeviceIndex deviceCount() const noexcept override { return N_DEVICES; }
  c10::Device getDevice() const override { return device_at(current); }
  void setDevice(c10::Device device) const override { current = device_at(device.index()).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(c10::Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device_at(device.index()));
  }
  Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t n) const override {
    refill(storage, n, storage);
  }
};

// Operators

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, type);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (from.is_cpu() != to.is_cpu() && to.numel()) ++counters[to.is_cpu() ? TO_HOST : TO_DEVICE];
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  Twins twins;
  twins.on_host(to).copy_(twins.on_host(from));
  return to;
}

// Lets `parameter.data = ...` cross between host and device, as it may with CUDA.
bool can_swap_data(const Tensor& a, const Tensor& b) {
  return a.layout() == c10::kStrided && b.layout() == c10::kStrided && !a.is_meta() && !b.is_meta();
}

// Applies `change` to the tensor, or to each tensor of the list, that `value` holds.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// Whether the host has to wait for values, to return one or to size the result.
bool reads_values(const c10::OperatorHandle& op) {
  if (op.schema().name() == "aten::index") return false;  // A mask goes through `nonzero`.
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// Returns the device of the first argument that is on a pretend device or names one.
c10::Device device_of(c10::ArrayRef<IValue> arguments) {
  std::vector<c10::Device> devices;
  for (const auto& value : arguments) {
    if (value.isDevice()) devices.push_back(value.toDevice());
    map_tensors(value, [&](const Tensor& tensor) {
      devices.push_back(tensor.device());
      return tensor;
    });
  }
  for (auto device : devices)
    if (device.is_privateuseone()) return device_at(device.index());
  return device_at(current);
}

// Runs any operator with its CPU kernel. This covers views and resizing too.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto device = device_of(torch::jit::last(*stack, schema.arguments().size()));
  c10::DeviceGuard guard(device);
  Twins twins;
  std::map<c10::TensorImpl*, std::pair<Tensor, Tensor>> written;  // Twin and original, by twin.

  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = value->isOptionalTensorList() && argument.name() == "indices";
    if (value->isDevice()) {
      *value = c10::Device(c10::kCPU);
    } else if (value->isStorage()) {
      TORCH_CHECK(value->toStorage().device() == device, "Expected a storage on ", device);
      *value = twins.on_host(value->toStorage());
    } else if (argument.name() == "generator") {
      auto given = value->isNone() ? default_generator(current) : value->toGenerator();
      TORCH_CHECK(given.device().type() == TYPE, "Expected a '", TYPE,
                  "' device type for generator but found '", given.device().type(), "'");
      *value = given.get<Generator>()->host;
    } else {
      *value = map_tensors(*value, [&](const Tensor& tensor) {
        if (tensor.device() == device) {
          auto twin = twins.on_host(tensor);
          if (writes) written[twin.unsafeGetTensorImpl()] = {twin, tensor};
          return twin;
        }
        bool is_number = tensor.dim() == 0 && value->isTensor();  // Not one of a list.
        TORCH_CHECK(tensor.is_cpu() && !writes && (is_number || is_index),
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, ", device, " and ", tensor.device(), "! (argument ",
                    argument.name(), " of ", schema.name(), ")");
        if (tensor.dim()) ++counters[TO_DEVICE];  // Indices are sent over unasked.
        return tensor;
      });
    }
    ++value;
  }

  if (reads_values(op)) ++counters[SCALAR_READS];
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(CPU_KEYS, stack);

  // Values were written in place, but a shape or a storage may have changed as well.
  for (auto& [_, pair] : written) {
    auto& [twin, tensor] = pair;
    if (!twin.is_set_to(twins.on_host(tensor)))
      lay_out(tensor, twins.on_device(twin.storage()), twin);
  }
  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& result) {
      auto found = written.find(result.unsafeGetTensorImpl());
      if (found != written.end()) return found->second.second;
      return tensor_over(twins.on_device(result.storage()), KEYS, result);
    });
  }
}

// CUDA's kernel asserts on the device, after which the process cannot use the GPU any more.
void run_binary_cross_entropy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  try {
    run_on_host(op, stack);
  } catch (const c10::Error& error) {
    bool is_range = error.msg().find("between 0 and 1") != std::string::npos;
    TORCH_CHECK(false, is_range ? "device-side assert triggered" : error.msg());
  }
}

void ban(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, op.schema().name(), " is unsafe to autocast.");
}

auto on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<&run_binary_cross_entropy>());
  // It takes no generator, so it must draw through the device's `bernoulli_`.
  m.impl("native_dropout", at::native::native_dropout_cpu);
  // Their generic kernels, which outrank the fallback, do not serve a foreign device.
  for (auto name : {"convolution", "_convolution", "convolution_backward", "set_.source_Storage",
                    "native_layer_norm", "native_group_norm"})
    m.impl(name, on_host());
}

// Autocast, with CUDA's lists of operators.

namespace at::autocast {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FULL(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FULL_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FULL)
  AT_FORALL_FP32_SET_OPT_DTYPE(FULL_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
  m.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<&ban>());
}

}  // namespace at::autocast

// Called from Python

TORCH_LIBRARY(pretend, m) {
  m.def("default_generator", [](int64_t index) { return default_generator(index); });
}

extern "C" void pretend_register() {
  c10::SetAllocator(TYPE, &allocator);
  c10::impl::registerDeviceGuard(TYPE, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

extern "C" int64_t pretend_count(int counter) { return counters[counter]; }

extern "C" int64_t pretend_allocations(int index) { return allocations[index]; }
