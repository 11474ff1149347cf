// What the backward pass keeps in shared memory, and how it gets there.
#pragma once

#include "cuda/device/codes.cuh"
#include "cuda/device/mma/tile.cuh"
#include "cuda/device/tiled/backward/key_job.cuh"

namespace foveal::cuda::mma {

/// All threads ask for a tile. It is there after ptx::await_chunks() and a barrier.
template <BackwardConfig Config>
struct BackwardTiles {
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kRowTermCount = Config.row_terms() * kQueries;

  u8 keys[Config.key_bytes()], values[Config.value_bytes()];
  u8 queries[Config.stages][Config.query_bytes()];
  u8 output_gradients[Config.stages][Config.gradient_bytes()];
  u8 query_codes[Config.stages][kCall.int8_scores ? Config.code_bytes() : Config.unused_bytes()];
  u8 own_score_gradients[Config.one_buffer ? Config.unused_bytes() : Config.score_bytes()];
  float row_terms[Config.stages][kRowTermCount];
  KeyJob<Config> job;

  /// [key][query]
  FOVEAL_DEVICE u8* score_gradients() {
    static_assert(!Config.one_buffer || (Config.stages == 1 && !Config.sums_values &&
                                         Config.score_bytes() <= Config.gradient_bytes()));
    return Config.one_buffer ? output_gradients[0] : own_score_gradients;
  }

  FOVEAL_DEVICE const u8* first_key_of(const TensorView& tensor) const {
    return tensor.head_start(job.batch * tensor.heads.value() + job.key_head) +
           job.first_key * tensor.token_stride_bytes;
  }

  /// A weight of 0 would not hide the NaN of an unseen key or of another sequence's query, so those
  /// become zeros.
  FOVEAL_DEVICE void request_keys(const BackwardParams& params) {
    const auto request = [&]<int Dim>(u8* tile, const TensorView& tensor) {
      request_tokens<kTileKeys, Dim>(tile, first_key_of(tensor), tensor.token_stride_bytes,
                                     [&](int key) { return job.seen.has(key); });
    };
    if constexpr (Config.wide_operands())
      request.template operator()<kCall.key_dim>(keys, params.key);
    if constexpr (Config.sums_keys && Config.values_on_chip)
      request.template operator()<kCall.value_dim>(values, params.value);
  }

  FOVEAL_DEVICE void request_queries(const BackwardParams& params, QueryTile tile, int stage) {
    const i64 slot = job.slot_of(tile);
    const int first = job.first_query_of(tile), count = job.band.queries - first;
    const auto request = [&]<int Dim>(u8* destination, const TensorView& tensor) {
      const u8* head = tensor.head_start(job.batch * params.heads.value() + tile.head);
      request_tokens<kQueries, Dim>(destination, head + first * tensor.token_stride_bytes,
                                    tensor.token_stride_bytes,
                                    [&](int query) { return query < count; });
    };
    const SlotArrays& slots = params.slots;
    if constexpr (kCall.fp8_scores) {
      request_bytes(queries[stage], slots.copied_queries + slot * Config.copy_bytes());
    } else if constexpr (Config.wide_operands()) {
      request.template operator()<kCall.key_dim>(queries[stage], params.query);
    }
    if constexpr (Config.copies_gradient()) {
      request_bytes(output_gradients[stage], slots.copied_gradients + slot * Config.copy_bytes());
    } else {
      request.template operator()<kCall.value_dim>(output_gradients[stage], params.output_gradient);
    }
    if constexpr (kCall.int8_scores)
      request_bytes(query_codes[stage], slots.query_codes + slot * Config.code_bytes());
    request_bytes(row_terms[stage], slots.row_terms + slot * kRowTermCount);
  }

 private:
  template <class Array>
  static FOVEAL_DEVICE void request_bytes(Array& destination, const void* source) {
    constexpr int kAtOnce = 16 * kBackwardConsumerThreads;
    FOVEAL_UNROLL
    for (int first = 0; first < sizeof(Array); first += kAtOnce) {
      const int byte = first + 16 * thread_index();
      if (sizeof(Array) % kAtOnce != 0 && byte >= sizeof(Array)) break;
      ptx::copy_chunk(ptx::shared_address(destination) + byte,
                      static_cast<const u8*>(source) + byte, 16);
    }
  }

  /// From the inputs' type.
  template <int Tokens, int Dim, class IsWanted>
  static FOVEAL_DEVICE void request_tokens(u8* tile, const u8* first, i64 stride_bytes,
                                           IsWanted is_wanted) {
    using Own = Chunks<Tokens, Dim, kBackwardConsumerThreads>;
    const Own own;
    if (!own.is_stored()) return;
    first += own.token(0) * stride_bytes + own.channel() * bytes_of(kCall.input);
    FOVEAL_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      const bool wanted = own.has_numbers() && is_wanted(own.token(i));
      const u8* source = first + i * Own::kTokenStep * stride_bytes;
      if constexpr (kCall.fp8_scores) {
        using Codes = Float8s<kCall.input, 8>;
        store(tile + own.offset(i),
              as_channels<Config.element(), 8>(wanted ? load<Codes>(source) : Codes{}));
      } else {
        ptx::copy_chunk(ptx::shared_address(tile) + own.offset(i), source, wanted ? 16 : 0);
      }
    }
  }
};

}  // namespace foveal::cuda::mma
