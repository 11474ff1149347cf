#include "stand_in_driver.hpp"

#include <elf.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "cuda/runtime/driver.hpp"

using namespace foveal::cuda;
using namespace stand_in;

namespace {

constexpr Result kSuccess = 0;
constexpr Result kInvalidValue = 1;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidImage = 200;
constexpr Result kInvalidContext = 201;
constexpr Result kNoBinaryForGpu = 209;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kNotSupported = 801;
constexpr Result kUnknown = 999;

struct Function {
  explicit Function(Context* owner) : context(owner) {}

  Context* context;
  std::atomic<unsigned> max_shared_bytes = 48 << 10;
};

struct Kernel {
  int sm;
  std::map<Context*, Function> functions;
};

using Library = std::map<std::string, Kernel>;

struct State {
  std::mutex mutex;
  std::array<Context, kSmOfDevice.size()> primary_contexts{{{0}, {1}, {2}}};
  std::deque<Library> libraries;
  std::vector<Call> calls;
  std::map<std::string, int> successes_before_failure;
};

State& state() {
  static State instance;
  return instance;
}

int shared_bytes_of(int device) { return (kSmOfDevice.at(device) == 90 ? 227 : 163) << 10; }

Context* current_context() { return context_stack().empty() ? nullptr : context_stack().back(); }

/// The null stream is the current context's.
Context* context_of(const void* stream) {
  return stream != nullptr ? static_cast<const Stream*>(stream)->context : current_context();
}

Result record(const char* name, const Context* context, const void* stream = nullptr) {
  if (context == nullptr) return kInvalidContext;
  const std::scoped_lock lock(state().mutex);
  auto& failures = state().successes_before_failure;
  if (const auto failure = failures.find(name);
      failure != failures.end() && failure->second-- == 0) {
    failures.erase(failure);
    return kUnknown;
  }
  state().calls.push_back({name, context->device, static_cast<const Stream*>(stream)});
  return kSuccess;
}

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

/// A cubin is an ELF file, with a section ".text.NAME" for each kernel.
Library kernels_in(const char* cubin) {
  const auto header = read_at<Elf64_Ehdr>(cubin);
  // Version 8 of NVIDIA's ABI moved the architecture from the flags' first byte to the second.
  const int shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  const auto sm = static_cast<int>((header.e_flags >> shift) & 0xFF);
  const auto section = [&](size_t index) {
    return read_at<Elf64_Shdr>(cubin + header.e_shoff + index * header.e_shentsize);
  };
  constexpr std::string_view kPrefix = ".text.";
  Library kernels;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const std::string name = cubin + section(header.e_shstrndx).sh_offset + section(index).sh_name;
    if (name.starts_with(kPrefix)) kernels.emplace(name.substr(kPrefix.size()), Kernel{sm});
  }
  return kernels;
}

}  // namespace

Context* stand_in::primary_context(int device) { return &state().primary_contexts.at(device); }

std::vector<Context*>& stand_in::context_stack() {
  thread_local std::vector<Context*> stack;
  return stack;
}

std::vector<Call> stand_in::take_calls() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().calls, {});
}

size_t stand_in::loaded_libraries() {
  const std::scoped_lock lock(state().mutex);
  return state().libraries.size();
}

void stand_in::fail_once(const std::string& name, int successes) {
  const std::scoped_lock lock(state().mutex);
  state().successes_before_failure[name] = successes;
}

#pragma GCC visibility push(default)
extern "C" {

Result cuInit(unsigned /*flags*/) { return kSuccess; }

Result cuDriverGetVersion(int* version) {
  *version = 13000;
  return kSuccess;
}

Result cuGetErrorString(Result /*result*/, const char** text) {
  *text = "the stand-in driver refused";
  return kSuccess;
}

Result cuDeviceGetCount(int* count) {
  *count = kSmOfDevice.size();
  return kSuccess;
}

Result cuDeviceGet(DeviceHandle* device, int index) {
  *device = index;
  return index >= 0 && std::cmp_less(index, kSmOfDevice.size()) ? kSuccess : kInvalidDevice;
}

Result cuDeviceGetName(char* name, int capacity, DeviceHandle device) {
  std::snprintf(name, capacity, "stand-in %d", device);
  return kSuccess;
}

Result cuDeviceTotalMem_v2(size_t* bytes, DeviceHandle /*device*/) {
  *bytes = size_t{80} << 30;
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, DeviceAttribute attribute, DeviceHandle device) {
  const int sm = kSmOfDevice.at(device);
  const std::map<DeviceAttribute, int> values{
      {DeviceAttribute::multiprocessor_count, sm == 90 ? 132 : 108},
      {DeviceAttribute::l2_cache_size, (sm == 90 ? 50 : 40) << 20},
      {DeviceAttribute::compute_capability_major, sm / 10},
      {DeviceAttribute::compute_capability_minor, sm % 10},
      {DeviceAttribute::max_shared_memory_per_block_optin, shared_bytes_of(device)}};
  if (!values.contains(attribute)) return kInvalidValue;
  *value = values.at(attribute);
  return kSuccess;
}

Result cuDevicePrimaryCtxRetain(ContextHandle* context, DeviceHandle device) {
  *context = reinterpret_cast<ContextHandle>(primary_context(device));
  return record("cuDevicePrimaryCtxRetain", primary_context(device));
}

Result cuCtxGetCurrent(ContextHandle* context) {
  *context = reinterpret_cast<ContextHandle>(current_context());
  return kSuccess;
}

Result cuCtxPushCurrent_v2(ContextHandle context) {
  if (context == nullptr) return kInvalidContext;
  context_stack().push_back(reinterpret_cast<Context*>(context));
  return kSuccess;
}

Result cuCtxPopCurrent_v2(ContextHandle* context) {
  if (context_stack().empty()) return kInvalidContext;
  if (context != nullptr) cuCtxGetCurrent(context);
  context_stack().pop_back();
  return kSuccess;
}

Result cuStreamIsCapturing(void* stream, int* status) {
  *status = 0;
  return record("cuStreamIsCapturing", context_of(stream), stream);
}

Result cuStreamSynchronize(void* stream) {
  return record("cuStreamSynchronize", context_of(stream), stream);
}

Result cuMemcpyDtoHAsync_v2(void* destination, uint64_t source, size_t bytes, void* stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::memcpy(destination, reinterpret_cast<const void*>(source), bytes);
  return record("cuMemcpyDtoHAsync_v2", context_of(stream), stream);
}

Result cuMemsetD8Async(uint64_t destination, unsigned char value, size_t bytes, void* stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::memset(reinterpret_cast<void*>(destination), value, bytes);
  return record("cuMemsetD8Async", context_of(stream), stream);
}

// A library belongs to no context. Its code reaches a device, or fails to, in cuKernelGetFunction.
Result cuLibraryLoadData(LibraryHandle* library, const void* code, int* /*jit_options*/,
                         void** /*jit_values*/, unsigned /*jit_count*/, int* /*options*/,
                         void** /*values*/, unsigned /*count*/) {
  if (std::memcmp(code, ELFMAG, SELFMAG) != 0) return kInvalidImage;
  const std::scoped_lock lock(state().mutex);
  *library = reinterpret_cast<LibraryHandle>(
      &state().libraries.emplace_back(kernels_in(static_cast<const char*>(code))));
  return kSuccess;
}

Result cuLibraryGetKernel(KernelHandle* kernel, LibraryHandle library, const char* name) {
  Library& kernels = *reinterpret_cast<Library*>(library);
  if (!kernels.contains(name)) return kNotFound;
  *kernel = reinterpret_cast<KernelHandle>(&kernels.at(name));
  return kSuccess;
}

Result cuKernelGetFunction(FunctionHandle* function, KernelHandle handle) {
  Kernel& kernel = *reinterpret_cast<Kernel*>(handle);
  Context* context = current_context();
  if (context != nullptr && kernel.sm != kSmOfDevice.at(context->device)) return kNoBinaryForGpu;
  if (const Result result = record("cuKernelGetFunction", context)) return result;
  const std::scoped_lock lock(state().mutex);
  *function = reinterpret_cast<FunctionHandle>(
      &kernel.functions.try_emplace(context, context).first->second);
  return kSuccess;
}

Result cuFuncSetAttribute(FunctionHandle handle, FunctionAttribute attribute, int value) {
  Function& function = *reinterpret_cast<Function*>(handle);
  if (attribute != FunctionAttribute::max_dynamic_shared_size_bytes ||
      value > shared_bytes_of(function.context->device)) {
    return kInvalidValue;
  }
  function.max_shared_bytes = value;
  return record("cuFuncSetAttribute", function.context);
}

Result cuLaunchKernelEx(const LaunchConfig* config, FunctionHandle handle, void** /*parameters*/,
                        void** /*extra*/) {
  void* stream = config->stream;
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (current_context() == nullptr) return kInvalidContext;
  if (function.context != current_context() || function.context != context_of(stream)) {
    return kInvalidHandle;
  }
  if (config->grid[0] == 0 || config->shared_bytes > function.max_shared_bytes)
    return kInvalidValue;
  if (config->attribute_count > 0 && kSmOfDevice.at(function.context->device) < 90)
    return kNotSupported;
  return record("cuLaunchKernelEx", function.context, stream);
}

Result cuTensorMapEncodeTiled(void* /*map*/, TensorMapType /*type*/, uint32_t /*rank*/,
                              void* /*address*/, const uint64_t* /*sizes*/,
                              const uint64_t* /*strides_bytes*/, const uint32_t* /*box*/,
                              const uint32_t* /*element_steps*/, TensorMapInterleave /*interleave*/,
                              TensorMapSwizzle /*swizzle*/, TensorMapL2Promotion /*promotion*/,
                              TensorMapFill /*fill*/) {
  const Context* context = current_context();
  if (context != nullptr && kSmOfDevice.at(context->device) < 90) return kNotSupported;
  return record("cuTensorMapEncodeTiled", context);
}

}  // extern "C"
#pragma GCC visibility pop
