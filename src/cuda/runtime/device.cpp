#include "cuda/runtime/device.hpp"

#include <atomic>
#include <vector>

#include "core/text.hpp"
#include "cuda/runtime/architectures.hpp"
#include "cuda/runtime/driver.hpp"

namespace foveal::cuda {
namespace {

DeviceHandle handle_of(int index) {
  DeviceHandle handle = 0;
  check(driver().cuDeviceGet(&handle, index), "finding a GPU");
  return handle;
}

/// The GPU, as kernel choice sees it under FOVEAL_GPU_ARCH.
DeviceInfo posing_as(int sm, DeviceInfo real) {
  const size_t shared_bytes = described_gpu(sm).shared_memory_bytes;
  const bool runs = sm == kHopperSm ? real.sm == sm : real.sm >= portable_instructions(sm);
  if (!runs || real.shared_memory_bytes < shared_bytes) {
    fail(ErrorCode::unsupported, "FOVEAL_GPU_ARCH is sm_", sm, ", but ", real.name, " (sm_",
         real.sm,
         ") lacks its instructions or its shared memory. Unset it, or name an older architecture.");
  }
  if (sm != real.sm) real.name += concat(" as sm_", sm);
  real.sm = sm;
  real.shared_memory_bytes = shared_bytes;
  return real;
}

DeviceInfo query_device(int index) {
  const DeviceHandle handle = handle_of(index);
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle), "reading a GPU's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), "reading a GPU's name");

  DeviceInfo info{.device = {DeviceKind::cuda, index}, .name = name.data()};
  info.sm = 10 * attribute(DeviceAttribute::compute_capability_major) +
            attribute(DeviceAttribute::compute_capability_minor);
  info.multiprocessors = attribute(DeviceAttribute::multiprocessor_count);
  info.shared_memory_bytes = attribute(DeviceAttribute::max_shared_memory_per_block_optin);
  info.l2_bytes = attribute(DeviceAttribute::l2_cache_size);
  check(driver().cuDeviceTotalMem_v2(&info.memory_bytes, handle), "reading a GPU's memory size");
  const auto forced = forced_architecture();
  return forced ? posing_as(*forced, info) : info;
}

/// Retained for the life of the process, since loaded kernels live in it.
ContextHandle primary_context(int index) {
  static auto& contexts = *new std::vector<std::atomic<ContextHandle>>(devices().size());
  ContextHandle context = contexts.at(index).load();
  if (context == nullptr) {
    // Threads that race here get the same handle.
    check(driver().cuDevicePrimaryCtxRetain(&context, handle_of(index)), "opening a GPU");
    contexts[index].store(context);
  }
  return context;
}

}  // namespace

std::span<const DeviceInfo> devices() {
  static const std::vector<DeviceInfo>& all = *[] {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "counting GPUs");
    std::vector<DeviceInfo> found(count);
    for (int index = 0; index < count; ++index) found[index] = query_device(index);
    return new std::vector(std::move(found));
  }();
  return all;
}

const DeviceInfo& device_info(int index) {
  if (index < 0 || static_cast<size_t>(index) >= devices().size()) {
    fail(ErrorCode::invalid_argument, "there is no cuda:", index, "; this process sees ",
         devices().size(), " GPUs. Check CUDA_VISIBLE_DEVICES.");
  }
  return devices()[index];
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "reading the driver's version");
  return version;
}

bool is_capturing(int device_index, void* stream) {
  const ContextScope context(device_index);
  int status = 0;
  check(driver().cuStreamIsCapturing(stream, &status), "asking for a stream's state");
  return status != 0;
}

std::vector<std::byte> read(int device_index, const void* address, size_t bytes, void* stream) {
  const ContextScope context(device_index);
  std::vector<std::byte> copy(bytes);
  check(driver().cuMemcpyDtoHAsync_v2(copy.data(), reinterpret_cast<uintptr_t>(address), bytes,
                                      stream),
        "reading from the GPU");
  check(driver().cuStreamSynchronize(stream), "waiting for the GPU");
  return copy;
}

void clear(int device_index, void* address, size_t bytes, void* stream) {
  const ContextScope context(device_index);
  check(driver().cuMemsetD8Async(reinterpret_cast<uintptr_t>(address), 0, bytes, stream),
        "clearing memory on the GPU");
}

ContextScope::ContextScope(int device_index) {
  ContextHandle needed = primary_context(device_index);
  ContextHandle current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "reading the current GPU");
  if (current == needed) return;
  check(driver().cuCtxPushCurrent_v2(needed), "switching GPU");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  ContextHandle popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace foveal::cuda
