// The backward pass's K and V as FP8, and its Q·K and dO·V on them.
#pragma once

#include "cuda/device/codes.cuh"
#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/backward/key_job.cuh"

namespace foveal::cuda {

/// The buffer of V holds the codes of K and then of V. A stage of codes holds Q's and then dO's.
template <BackwardConfig Config>
class Fp8Products {
 public:
  /// All consumer threads call this. `copied_keys` are for dQ's product.
  static FOVEAL_DEVICE void load(const BackwardParams& params, const KeyJob<Config>& job,
                                 u8* copied_keys, u8* codes) {
    Eight keys[kPasses], values[kPasses];
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      keys[pass] = fetch(params.key, kCall.key_dim, job, key_in(pass));
      values[pass] = fetch(params.value, kCall.value_dim, job, key_in(pass));
    }
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      u8* place = codes + swizzled<kDim>(key_in(pass), channel());
      store(place, keys[pass]);
      store(place + kTileKeys * kDim, values[pass]);
      if constexpr (!Config.fp8_sums) {
        store(copied_keys + paneled<kTileKeys, 2 * kDim>(key_in(pass), 2 * channel()),
              as_channels<Config.element(), 8>(keys[pass]));
      } else if (pass % 4 == 0) {
        store_transposed<kTileKeys>(copied_keys, channel(), position_in(pass), keys + pass);
      }
    }
  }

  /// A consumer's keys by a tile's queries: of V and dO if `Second`, and else of K and Q.
  template <bool Second, int Count, int KeyBytes, int QueryBytes>
  static FOVEAL_DEVICE void multiply(float (&result)[Count], const u8 (*key_codes)[KeyBytes],
                                     int consumer, const u8 (*query_codes)[QueryBytes], u32 stage) {
    constexpr DType kRight = Second ? Config.output_gradient : kCall.input;
    const auto left = ptx::Descriptor::of<kDim>(key_codes, unhoisted(0, stage)) +
                      (Second * kTileKeys + consumer * kWarpgroupQueries) * kDim;
    const auto right = ptx::Descriptor::of<kDim>(query_codes, stage) + Second * kQueryTileElements;
    FOVEAL_UNROLL
    for (int byte = 0; byte < (Second ? kCall.value_dim : kCall.key_dim); byte += 32)
      ptx::wgmma_fp8<kCall.input, kRight>(result, left + byte, right + byte, byte > 0);
  }

 private:
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr int kDim = kCall.tile_dim();
  static_assert(kDim <= kPanelRowBytes);
  static constexpr int kLanes = kDim / 8;
  static constexpr int kPasses = kTileKeys * kLanes / kBackwardConsumerThreads;
  using Eight = Float8s<kCall.input, 8>;

  static FOVEAL_DEVICE int channel() { return threadIdx.x % kLanes * 8; }
  static FOVEAL_DEVICE int position_in(int pass) { return threadIdx.x / kLanes * kPasses + pass; }
  /// In a row of dS in FP8, the two keys of a thread lie side by side.
  static FOVEAL_DEVICE int key_in(int pass) {
    const int position = position_in(pass);
    if constexpr (Config.fp8_sums) return position / 16 * 16 + position % 16 / 2 + position % 2 * 8;
    return threadIdx.x / kLanes + pass * (kTileKeys / kPasses);
  }

  /// An unseen key is 0, since a weight of 0 would not hide its NaN.
  static FOVEAL_DEVICE Eight fetch(const TensorView& tensor, int dim, const KeyJob<Config>& job,
                                   int key) {
    if (!job.seen.has(key) || channel() >= dim) return {};
    const u8* head = tensor.head_start(job.batch * tensor.heads.value() + job.key_head);
    return cuda::load<Eight>(head + (job.first_key + key) * tensor.token_stride_bytes + channel());
  }
};

}  // namespace foveal::cuda
