// The policy for softmax and P·V in 16 bits.
#pragma once

#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/hopper/shelf.cuh"
#include "cuda/device/leading_bits.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/softmax.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class WideValues {
 public:
  struct alignas(1024) Shared {
    u8 values[Config.stages][Config.value_stage_bytes()];
  };

  static FOVEAL_DEVICE void load_values(Shared& shared, int stage, const ForwardParams& params,
                                        const Job<Config>& job, int tile, u32 barrier) {
    copy_panels<kTileKeys>(shared.values[stage], params.value_map, place_of(params, job, tile),
                           barrier);
  }

  FOVEAL_DEVICE WideValues(Shared& shared, Shelf<Config> shelf) : shared_(shared), shelf_(shelf) {}

  FOVEAL_DEVICE void anticipate(const float (&)[2], int /*count*/) {}

  template <bool Edge, class Raw, int Keys>
  FOVEAL_DEVICE Scores<float, Keys> observe(const Scores<Raw, Keys>& given, int /*count*/) {
    return softmax_.observe(given, [&](const float (&factors)[2]) {
      scale_rows<kOutputs>(output_, factors);
      bank_factors_[0] *= factors[0];
      bank_factors_[1] *= factors[1];
    });
  }

  /// Calls midway() after half of the weights.
  template <bool Edge, int Keys, class Midway>
  FOVEAL_DEVICE WideWeights<Keys> weigh(const Scores<float, Keys>& scores, Midway midway) {
    return softmax_.weigh(scores, [&](float (&sums)[2]) {
      // Left free, the assembler holds all 64 exponentials at once, and spills.
      ptx::pin(sums);
      ptx::keep_order();
      midway();
      // Otherwise the call sinks to the end, which suits only products that fill the tensor cores.
      if constexpr (Config.int8_scores && Config.output_dim() < 128) ptx::keep_order();
    });
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(WideWeights<kTileKeys>& weights, ForEach for_each) const {
    weights.drop(for_each);
  }

  /// Calls meanwhile() while the tensor cores work.
  template <int Keys, class Meanwhile>
  FOVEAL_DEVICE void accumulate(WideWeights<Keys> weights, int stage, int count,
                                Meanwhile meanwhile) {
    const auto values = ptx::Descriptor::of<kPanelRowBytes>(shared_.values, stage, kPanelBytes);
    ptx::pin(weights.words);
    ptx::pin(output_);
    ptx::wgmma_begin();
    FOVEAL_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      ptx::wgmma_transposed<Config.element(), kOutputs>(output_, weights.words + key / 4,
                                                        values + key * kPanelRowBytes, kPanelBytes);
    }
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_await<0>();
    ptx::pin(output_);
    ptx::pin(weights.words);
    // A narrowed tile is the last.
    if (Keys == kTileKeys && u32(count) % kBankTiles == kBankTiles - 1) bank();
  }

  FOVEAL_DEVICE RowResults<Config> finish(const ForwardParams&, Rows<Config>, void*) {
    withdraw();
    return softmax_.finish(output_);
  }

 private:
  static constexpr int kOutputs = Config.output_dim() / 2;

  /// Moves the leading bits of the output to the shelf. Otherwise 130,000 keys shrink it by 0.08%.
  FOVEAL_DEVICE void bank() {
    withdraw();
    const u32 thread = thread_index();
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 8; ++group) {
      Vector<u32, 4> pairs;
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = take_leading_bits(output_ + 8 * group + 2 * i);
      shelf_.template at<Vector<u32, 4>>(group, thread) = pairs;
    }
    bank_factors_[0] = bank_factors_[1] = 1;
  }

  FOVEAL_DEVICE void withdraw() {
    // An infinite score makes a factor NaN, whether or not anything is on the shelf.
    if (!(bank_factors_[0] > 0 || bank_factors_[1] > 0)) return;
    const u32 thread = thread_index();
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 8; ++group) {
      shelf_.pace(group);
      const auto banked = shelf_.template at<Channels<DType::bfloat16, 8>>(group, thread);
      FOVEAL_UNROLL
      for (int i = 8 * group; i < 8 * group + 8; ++i) {
        output_[i] = fmaf(banked[i % 8], bank_factors_[row_of(i)], output_[i]);
      }
    }
  }

  Shared& shared_;
  Shelf<Config> shelf_;
  float bank_factors_[2] = {};  // The rescaling since bank(); 0 while nothing is banked.
  float output_[kOutputs] = {};
  Softmax<Config> softmax_;
};

}  // namespace foveal::cuda
