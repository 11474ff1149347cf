// What the general forward and backward kernels share on the host.
#pragma once

#include "core/kernel.hpp"
#include "cuda/device/general/params.hpp"

namespace foveal::cuda {

[[nodiscard]] Refusal why_not_general(const AttentionProblem& problem, const DeviceInfo& device);

/// The tiles that hold so many channels, rounded up to a power of two.
[[nodiscard]] int general_tiles(int64_t channels);

/// A grid for a kernel that strides over so many jobs.
[[nodiscard]] unsigned general_grid(int64_t jobs);

[[nodiscard]] GeneralParams general_params(const AttentionProblem& problem,
                                           const AttentionBuffers& buffers);

}  // namespace foveal::cuda
