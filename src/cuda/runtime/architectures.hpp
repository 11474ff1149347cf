// The kinds of GPU that can be described without one at hand.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/device_info.hpp"

namespace foveal::cuda {

inline constexpr int kTuringSm = 75, kAmpereSm = 80, kAdaSm = 89, kHopperSm = 90;

/// As DeviceInfo::sm, oldest first.
[[nodiscard]] std::vector<int> known_architectures();

/// From "sm_86". Throws unless it is known. `what` is the argument or variable that holds it.
[[nodiscard]] int parse_architecture(std::string_view what, std::string_view text);

/// A typical card of a known architecture. It runs the same programs as any other.
[[nodiscard]] DeviceInfo described_gpu(int sm);

/// What FOVEAL_GPU_ARCH names, as it stood when it was first read.
[[nodiscard]] std::optional<int> forced_architecture();

/// The instructions that stand in for a forced architecture's. Hopper's and later ones run nowhere
/// else, so those architectures get Ada's.
[[nodiscard]] inline int portable_instructions(int sm) { return sm < kAdaSm ? sm : kAdaSm; }

/// How many blocks that each ask for so much shared memory fit on a multiprocessor.
[[nodiscard]] int blocks_that_fit(const DeviceInfo& device, int shared_bytes);

}  // namespace foveal::cuda
