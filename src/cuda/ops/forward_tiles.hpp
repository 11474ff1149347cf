// How each family divides a multiprocessor's registers and shared memory in the forward pass.
#pragma once

#include "core/device_info.hpp"
#include "cuda/device/tiled/config.hpp"
#include "foveal/attention.hpp"

namespace foveal::cuda {

inline constexpr int kMaxConsumers = 3;

// Each takes a configuration that has its features and precision, and completes it.
[[nodiscard]] ForwardConfig with_hopper_tiles(ForwardConfig config, const AttentionProblem& problem,
                                              const DeviceInfo& device);
[[nodiscard]] ForwardConfig with_mma_tiles(ForwardConfig config, const DeviceInfo& device);

/// Whether the card's tensor cores take FP8 from a warp. Those of data centres take it only from
/// their own instructions.
[[nodiscard]] bool warps_multiply_fp8(const DeviceInfo& device);

}  // namespace foveal::cuda
