// A tile of whole rows to INT8: find each group's reach, then encode.
#pragma once

#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/quantizers/runs.cuh"

namespace foveal::cuda {

/// `Runs` threads lie across a row. They keep their tokens in registers between the two steps,
/// except with kAnyLayout, where a row may be wider than they are and is read twice.
template <DType Input, int Runs, bool Triton>
class Int8Tile {
 public:
  FOVEAL_DEVICE explicit Int8Tile(const Int8Pass& pass)
      : pass_(pass), tile_(pass.tiles[blockIdx.x]), first_row_(threadIdx.x / Runs) {}

  FOVEAL_DEVICE void encode() {
    // As integers, magnitudes keep their order and NaN is the largest.
    __shared__ u32 reaches[Int8Pass::kMaxTileGroups];
    __shared__ FloatRun means[Runs];
    if constexpr (kHeld) {
      const auto input = column<Input>(pass_.input, run_at(0));
      FOVEAL_UNROLL
      for (int i = 0; i < kInt8ThreadTokens; ++i) held_[i] = input.read(i);
      if (const int c = threadIdx.x; c < Runs * kRunChannels) {
        means[c / kRunChannels][c % kRunChannels] =
            c < pass_.tiles.dim ? of_channel(pass_.mean, tile_, c, 0) : 0;
      }
    }
    if (threadIdx.x < Int8Pass::kMaxTileGroups) reaches[threadIdx.x] = 0;
    __syncthreads();

    for_each_token(means, [&](const Run&, int i, bool exists, const FloatRun& values) {
      const u32 reach = reach_of_row(exists ? reach_of(values) : 0);
      if (threadIdx.x % Runs == 0) atomicMax(&reaches[group_of(i)], reach);
    });
    __syncthreads();

    if constexpr (kHeld) {  // Unpacked, the tokens would take twice the registers.
      FOVEAL_UNROLL
      for (auto& token : held_) {
        FOVEAL_UNROLL
        for (u32& pair : token.pairs.items) ptx::forget_uses(pair);
      }
    }
    const auto scale_of = [&](int group) {
      return Scale(float_from_bits(reaches[group]), pass_.groups);
    };
    for_each_token(means, [&](const Run& run, int i, bool, const FloatRun& values) {
      const Scale scale = scale_of(group_of(i));
      column<kHeld ? DType::int8 : kAnyLayout>(pass_.codes, run)
          .write(i, scale.is_usable() ? Int8Run::of(values, scale) : Int8Run{});
    });
    if (threadIdx.x < Int8Pass::kMaxTileGroups)
      pass_.write_scale(tile_, threadIdx.x, scale_of(threadIdx.x).step());
  }

 private:
  using Scale = Int8Scale<Triton>;
  static constexpr bool kHeld = Input != kAnyLayout;
  static constexpr int kRowStep = Int8Pass::kTileTokens / kInt8ThreadTokens;

  FOVEAL_DEVICE Run run_at(int first) const {
    return {pass_.tiles, tile_, first + int(threadIdx.x % Runs)};
  }

  template <DType Type>
  FOVEAL_DEVICE Column<Type> column(const ElementView& view, const Run& run) const {
    return {view, run, pass_.tiles.tokens, tile_.first_token + first_row_, kRowStep};
  }

  FOVEAL_DEVICE int group_of(int i) const { return pass_.groups.of(first_row_ + i * kRowStep); }

  /// All threads make the same visits, whether or not their tokens exist.
  template <class Visit>
  FOVEAL_DEVICE void for_each_token(const FloatRun* means, Visit visit) {
    const int runs = kHeld ? Runs : ceil_div(pass_.tiles.dim, kRunChannels);
    for (int first = 0; first < runs; first += Runs) {
      const Run run = run_at(first);
      const auto input = column<Input>(pass_.input, run);
      const FloatRun mean = kHeld ? means[threadIdx.x % Runs] : run.channels(pass_.mean, 0);
#pragma unroll(kHeld ? kInt8ThreadTokens : 1)
      for (int i = 0; i < kInt8ThreadTokens; ++i) {
        const auto token = kHeld ? held_[i] : input.read(i);
        FloatRun values;
        FOVEAL_UNROLL
        for (int c = 0; c < kRunChannels; ++c)
          values[c] = Scale::prepared(token[c], mean[c], pass_.multiplier, input.rounding());
        visit(run, i, input.has(i), values);
      }
    }
  }

  static FOVEAL_DEVICE u32 reach_of(const FloatRun& values) {
    float reach = 0;
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; ++c) {
      if constexpr (kHeld) {
        reach = ptx::max_or_nan(reach, fabsf(values[c]));
      } else {
        reach = larger_or_nan(reach, magnitude_of(values[c]));
      }
    }
    return bits_of(reach);
  }

  static FOVEAL_DEVICE u32 reach_of_row(u32 reach) {
    FOVEAL_UNROLL
    for (int distance = 1; distance < Runs; distance *= 2)
      reach = max(reach, __shfl_xor_sync(kAllLanes, reach, distance));
    return reach;
  }

  const Int8Pass& pass_;
  QuantizerTile tile_;
  int first_row_;
  typename Column<Input>::Token held_[kInt8ThreadTokens];
};

template <DType Input, int Runs, bool Triton>
FOVEAL_DEVICE void encode_int8(const Int8Pass& pass) {
  Int8Tile<Input, Runs, Triton>(pass).encode();
}

}  // namespace foveal::cuda
