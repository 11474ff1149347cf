#pragma once

#include <string>

#include "core/device_info.hpp"

namespace foveal::cpu {

struct Processor {
  std::string name;
  CpuIsa isa = CpuIsa::portable;  ///< The best that both it and the operating system support.
  /// Whether it has BF16 dot products that outrun FP32 multiply-adds. AMD's do, and Intel's do not.
  bool gains_from_bfloat16 = false;
};

/// The one that this process runs on.
[[nodiscard]] const Processor& processor();

}  // namespace foveal::cpu
