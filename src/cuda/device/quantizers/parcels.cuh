// A tile of whole rows into a parcel, or out of one.
#pragma once

#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/quantizers/runs.cuh"

namespace foveal::cuda {

template <DType Source>
class ParcelTile {
 public:
  FOVEAL_DEVICE explicit ParcelTile(const ParcelPass& pass)
      : pass_(pass),
        tile_(pass.tiles[blockIdx.x]),
        first_token_(tile_.first_token + threadIdx.x / kAcross) {}

  /// Writes visit(token, mean, scale_at) for each run of each token. All threads make the same
  /// visits, and `scale_at` is null for what does not exist.
  template <DType Target, class Visit>
  FOVEAL_DEVICE void convert(const ElementView& from, const ElementView& to, Visit visit) const {
    for (int first = 0; first * kRunChannels < pass_.tiles.dim; first += kAcross) {
      const Run run(pass_.tiles, tile_, first + int(threadIdx.x % kAcross));
      const Column<Source> source(from, run, pass_.tiles.tokens, first_token_, kStep);
      const Column<Target> target(to, run, pass_.tiles.tokens, first_token_, kStep);
      const FloatRun mean = run.channels(pass_.mean, 0);
      const int scale = run.first_channel / pass_.run_channels;
#pragma unroll 1
      for (int start = 0; start < kTokens; start += kInFlight) {
        typename Column<Source>::Token tokens[kInFlight];
        FOVEAL_UNROLL
        for (int i = 0; i < kInFlight; ++i) tokens[i] = source.read(start + i);
        FOVEAL_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          u8* scale_at = pass_.scale_at(tile_, first_token_ + (start + i) * kStep, scale);
          target.write(start + i,
                       visit(tokens[i], mean, source.has(start + i) ? scale_at : nullptr));
        }
      }
    }
  }

 private:
  static constexpr int kAcross = ParcelPass::kLongestRun / kRunChannels;
  static constexpr int kStep = kParcelThreads / kAcross;
  static constexpr int kTokens = ParcelPass::kTileTokens / kStep;
  static constexpr int kInFlight = Source == kAnyLayout ? 1 : kTokens;

  const ParcelPass& pass_;
  QuantizerTile tile_;
  int first_token_;
};

template <DType Numbers>
inline constexpr DType kCodesBeside = Numbers == kAnyLayout ? kAnyLayout : DType::int8;

template <DType Numbers>
FOVEAL_DEVICE void pack_parcel(const ParcelPass& pass) {
  const int lanes = pass.run_channels / kRunChannels;  // They share a scale.
  const auto codes_of = [&](const auto& token, const FloatRun& mean, u8* scale_at) {
    FloatRun values;
    u32 reach = 0;  // As integers, magnitudes keep their order and NaN is the largest.
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; ++c) {
      values[c] = token[c] - mean[c];
      reach = max(reach, bits_of(magnitude_of(values[c])));
    }
    for (int distance = 1; distance < lanes; distance *= 2)
      reach = max(reach, __shfl_xor_sync(kAllLanes, reach, distance));
    const ParcelScale scale(float_from_bits(reach));
    if (scale_at != nullptr && (threadIdx.x & (lanes - 1)) == 0)
      encode(DType::bfloat16, scale_at, scale.step());
    return Int8Run::of(values, scale);
  };
  ParcelTile<Numbers>(pass).template convert<kCodesBeside<Numbers>>(pass.numbers, pass.codes,
                                                                    codes_of);
}

template <DType Numbers>
FOVEAL_DEVICE void unpack_parcel(const ParcelPass& pass) {
  const DType dtype = Numbers == kAnyLayout ? pass.numbers.dtype : Numbers;
  const auto numbers_of = [&](const auto& codes, const FloatRun& mean, const u8* scale_at) {
    const float step = scale_at != nullptr ? decode(DType::bfloat16, scale_at) : 0;
    FloatRun values;
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; ++c)
      values[c] = ParcelScale::number(codes[c], step, mean[c], dtype);
    return values;
  };
  ParcelTile<kCodesBeside<Numbers>>(pass).template convert<Numbers>(pass.codes, pass.numbers,
                                                                    numbers_of);
}

}  // namespace foveal::cuda
