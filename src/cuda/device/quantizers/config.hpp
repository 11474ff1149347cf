// How the plain quantisers' GPU kernels are specialised. Read by host and device.
#pragma once

#include "common/quantizer_passes.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

/// The adjacent channels of a token that one thread takes.
inline constexpr int kRunChannels = 8;
inline constexpr int kTileRuns = QuantizerTiles::kChannels / kRunChannels;

/// As a kernel's type, this stands for any type and strides, taken one element at a time. Any other
/// type means rows that can be moved a run at a time.
inline constexpr DType kAnyLayout = DType::float32;

inline constexpr int kSpanThreads = kTileRuns * ChannelStatistics::kLanes;
inline constexpr int kChannelThreads = 64;
inline constexpr int kFp8Threads = kTileRuns * Fp8Pass::kTileTokens / Fp8Pass::kRunTokens;
inline constexpr int kConversionThreads = 128;
inline constexpr int kParcelThreads = 128;

/// A thread holds a run of so many tokens, between finding their scales and encoding them.
inline constexpr int kInt8ThreadTokens = 8;

/// `runs` threads, a power of two up to 32, lie across a row.
FOVEAL_INLINE constexpr int int8_threads(int runs) {
  return runs * Int8Pass::kTileTokens / kInt8ThreadTokens;
}

}  // namespace foveal::cuda
