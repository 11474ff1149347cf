// What kernel choice may know of a device. Plain data, so that tests can describe any machine.
#pragma once

#include <cstddef>
#include <string>

#include "foveal/tensor.hpp"

namespace foveal {

/// Each level includes those before it.
enum class CpuIsa { portable, avx2, avx512, amx };

struct DeviceInfo {
  Device device;
  std::string name;

  CpuIsa isa = CpuIsa::portable;  ///< The best that the processor has and FOVEAL_CPU_ISA allows.

  int sm = 0;  ///< 90 for compute capability 9.0.
  int multiprocessors = 0;
  size_t shared_memory_bytes = 0;  ///< The most that one block may ask for.
  size_t l2_bytes = 0;
  size_t memory_bytes = 0;
};

}  // namespace foveal
