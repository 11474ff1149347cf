// The GPUs of this machine, and their contexts.
#pragma once

#include <span>

#include "core/device_info.hpp"

namespace foveal::cuda {

/// These three throw if there is no driver. None creates a context.
[[nodiscard]] std::span<const DeviceInfo> devices();
[[nodiscard]] const DeviceInfo& device_info(int index);
/// 13000 for a driver that runs CUDA 13.0.
[[nodiscard]] int driver_version();

/// Makes a device's primary context current, then restores the thread's own. The caller may have
/// another device current, or, in a new thread, none.
class ContextScope {
 public:
  explicit ContextScope(int device_index);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace foveal::cuda
