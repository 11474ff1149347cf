// From a problem to the tiled backward kernels that are compiled for it.
#pragma once

#include <optional>
#include <vector>

#include "core/device_info.hpp"
#include "cuda/device/prepare/params.hpp"
#include "cuda/device/tiled/backward/params.hpp"
#include "cuda/runtime/program.hpp"
#include "foveal/backward.hpp"

namespace foveal::cuda {

/// Whether dQ is summed in 16 bits.
[[nodiscard]] bool takes_short_sums(const ForwardConfig& call, int64_t keys);

/// The launch that sums dK, and dV too if both fit in registers.
[[nodiscard]] BackwardConfig backward_config_of(Family family, const BackwardProblem& problem,
                                                const DeviceInfo& device);
/// The launch that sums dV otherwise.
[[nodiscard]] BackwardConfig values_config_of(const BackwardConfig& keys, const DeviceInfo& device);
[[nodiscard]] std::optional<PrepareConfig> preparation_of(const BackwardConfig& config);

[[nodiscard]] Program program_of(const BackwardConfig& config, int sm);
/// All that a call runs.
[[nodiscard]] std::vector<Program> programs_of(const BackwardConfig& config,
                                               const BackwardProblem& problem,
                                               const DeviceInfo& device);

}  // namespace foveal::cuda
