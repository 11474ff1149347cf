#pragma once

#include <array>
#include <cstdint>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// The vector of int32 that holds a mask's summary, on the mask's device. It is empty if the mask
/// is. `block` is as AttentionProblem::mask_block.
[[nodiscard]] TensorDesc mask_summary_for(const TensorDesc& mask,
                                          std::array<int64_t, 2> block = {1, 1});

/// Records which tiles of scores the mask hides, leaves alone or cuts. As
/// AttentionExtras::mask_summary, the result serves every call on this device whose mask has the
/// same block, type, values and extents, where an axis of stride 0 has an extent of 1. Attention
/// can check only its size. Its last bytes are padding, and are not written.
///
/// On a GPU, the first call for a type compiles a kernel, and no call waits for the device.
/// `cpu_threads` and `stream` are as for attention.
void summarize_mask(const TensorDesc& mask, const void* mask_data, std::array<int64_t, 2> block,
                    const TensorDesc& summary, void* summary_data, int cpu_threads = 0,
                    void* stream = nullptr);

}  // namespace foveal
