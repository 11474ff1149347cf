// What the core sees of the CPU back end.
#pragma once

#include <string_view>
#include <vector>

#include "core/backward_kernel.hpp"
#include "core/staged_layout.hpp"

namespace foveal::cpu {

[[nodiscard]] std::string_view name_of(CpuIsa isa);

/// The instruction sets that this build and this processor both have, whatever FOVEAL_CPU_ISA says.
[[nodiscard]] std::vector<CpuIsa> available_isas();

/// One for each instruction set that the build has.
[[nodiscard]] std::vector<DeviceInfo> described_cpus();

/// Reads FOVEAL_CPU_ISA on first use.
[[nodiscard]] const DeviceInfo& device_info();

[[nodiscard]] KernelList kernels();
[[nodiscard]] BackwardKernelList backward_kernels();
[[nodiscard]] StagedLayoutList staged_layouts();

}  // namespace foveal::cpu
