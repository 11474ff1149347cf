// The backward pass on Hopper.
//
// A block keeps one tile of K and V, and a producer streams tiles of Q and dO past it. Each of two
// consumers sums dK and dV for 64 of the keys, and half of each tile's dQ.
#pragma once

#include "cuda/device/hopper/fp8_products.cuh"
#include "cuda/device/hopper/key_bank.cuh"
#include "cuda/device/hopper/query_sums.cuh"
#include "cuda/device/tiled/backward/key_codes.cuh"
#include "cuda/device/tiled/backward/key_sums.cuh"
#include "cuda/device/tiled/backward/score_gradient.cuh"
#include "cuda/device/tiled/backward/slots.cuh"

namespace foveal::cuda {

template <BackwardConfig Config>
class HopperBackward {
 public:
  static FOVEAL_DEVICE void run(const BackwardParams& params) {
    Shared& shared = dynamic_shared<Shared, Config.shared_bytes()>();
    ptx::await_earlier_launches();
    if (threadIdx.x < 32) shared.job.find(params);
    if (threadIdx.x == 32) shared.initialize();
    ptx::fence_async_proxy();
    __syncthreads();
    if (!shared.job.exists) return;

    const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
    if (warpgroup == kBackwardConsumers) {
      ptx::shrink_registers<kProducerRegisters>();
      if (uniform(threadIdx.x % kWarpgroupThreads / 32) == 0) produce(params, shared);
    } else {
      ptx::grow_registers<(504 - kProducerRegisters) / kBackwardConsumers>();
      HopperBackward(params, shared, warpgroup).consume();
    }
  }

 private:
  using Gradient = ScoreGradient<Config>;
  using Operands = typename Gradient::Operands;
  using Target = typename QuerySums<Config>::Target;
  using Cursor = RingCursor<Config.stages>;
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr DType kElement = Config.element();
  static constexpr int kProducerRegisters =
      !Config.with_codes() && (Config.packed || kCall.with_seen) ? 40 : 24;
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kQueryPanelBytes = kQueries * kPanelRowBytes;
  static constexpr int kGradientBytes = Config.gradient_bytes();
  static constexpr int kRowTermCount = Config.row_terms() * kQueries;
  static constexpr int kKeySums = padded_value_dim(kCall.key_dim) / 2;
  static constexpr int kValueSums = padded_value_dim(kCall.value_dim) / 2;

  struct alignas(1024) Shared {
    u8 keys[1][Config.key_bytes()], values[1][Config.value_bytes()];
    u8 queries[Config.stages][Config.query_bytes()],
        output_gradients[Config.stages][kGradientBytes];
    u8 query_codes[Config.code_stages][Config.code_bytes()];
    typename QuerySums<Config>::Buffers score_gradients;
    typename KeyBank<Config>::Shared bank;
    float row_terms[Config.stages][kRowTermCount];
    KeyJob<Config> job;
    Ring<Config.stages, kBackwardConsumerThreads> ring;
    Ring<Config.code_stages, kBackwardConsumerThreads> code_ring;
    typename QuerySums<Config>::Barriers score_barriers;
    u64 keys_ready;
    u64 landed;  // For tiles that the producer must clean first.

    FOVEAL_DEVICE void initialize() {
      ring.initialize();
      if constexpr (Config.with_codes()) code_ring.initialize();
      score_barriers.initialize();
      ptx::barrier_init(ptx::shared_address(&keys_ready),
                        kCall.fp8_scores ? kBackwardConsumerThreads : 1);
      ptx::barrier_init(ptx::shared_address(&landed), 1);
    }
  };

  static FOVEAL_DEVICE void produce(const BackwardParams& params, Shared& shared) {
    const KeyJob<Config>& job = shared.job;
    u32 landed_parity = 0;
    // A weight of 0 would not hide the NaN of an unseen key or of another sequence's query.
    const auto load = [&](u32 ready, int bytes, bool unclean, auto copy, auto clean) {
      const u32 landed = ptx::shared_address(&shared.landed);
      if (lane_index() == 0) {
        ptx::barrier_expect(unclean ? landed : ready, bytes);
        copy(unclean ? landed : ready);
      }
      if (!unclean) return;
      ptx::barrier_wait(landed, landed_parity);
      landed_parity ^= 1;
      clean();
      ptx::fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) ptx::barrier_arrive(ready);
    };

    constexpr bool kWide = Config.wide_operands();
    if constexpr (!kCall.fp8_scores) {
      load(
          ptx::shared_address(&shared.keys_ready),
          kWide * Config.key_bytes() + Config.sums_keys * Config.value_bytes(),
          Config.sums_keys && kCall.scouted() && !job.seen.all(),
          [&](u32 barrier) {
            const TokenPlace place{job.batch, job.key_head, job.first_key};
            if (kWide) copy_panels<kTileKeys>(shared.keys[0], params.key_map, place, barrier);
            if (Config.sums_keys)
              copy_panels<kTileKeys>(shared.values[0], params.value_map, place, barrier);
          },
          [&] {
            const auto is_seen = [&](int key) { return job.seen.has(key); };
            keep_tokens<kTileKeys>(shared.keys[0], is_seen);
            keep_tokens<kTileKeys>(shared.values[0], is_seen);
          });
    }

    Cursor cursor;
    RingCursor<Config.code_stages> code_cursor;
#pragma unroll 1
    for (TileWalk<Config> walk(params, job); walk.advance();) {
      const QueryTile tile = walk.tile();
      const u32 stage = cursor.stage();
      const int queries = job.band.queries - job.first_query_of(tile);
      const auto copy_slot = [&](auto& destination, const void* slots, u32 barrier) {
        constexpr int kBytes = sizeof(destination);
        ptx::copy_bytes(ptx::shared_address(destination),
                        static_cast<const u8*>(slots) + i64(job.slot_of(tile)) * kBytes, kBytes,
                        barrier);
      };
      shared.ring.claim(cursor);
      load(
          shared.ring.filled(cursor),
          kWide * Config.query_bytes() + kGradientBytes + kRowTermCount * sizeof(float),
          !kCall.fp8_scores && Config.packed && queries < kQueries,
          [&](u32 barrier) {
            const TokenPlace place{job.batch, tile.head, job.first_query_of(tile)};
            auto& gradients = shared.output_gradients[stage];
            if constexpr (kCall.fp8_scores) {
              copy_slot(shared.queries[stage], params.slots.copied_queries, barrier);
            } else if (kWide) {
              copy_panels<kQueries>(shared.queries[stage], params.query_map, place, barrier);
            }
            if constexpr (Config.copies_gradient()) {
              copy_slot(gradients, params.slots.copied_gradients, barrier);
            } else {
              copy_panels<kQueries>(gradients, params.output_gradient_map, place, barrier);
            }
            copy_slot(shared.row_terms[stage], params.slots.row_terms, barrier);
          },
          [&] {
            const auto is_own = [&](int query) { return query < queries; };
            if (kWide) keep_tokens<kQueries>(shared.queries[stage], is_own);
            keep_tokens<kQueries>(shared.output_gradients[stage], is_own);
          });
      cursor.advance();
      if constexpr (Config.with_codes()) {
        shared.code_ring.claim(code_cursor);
        if (const u32 barrier = shared.code_ring.filled(code_cursor); lane_index() == 0) {
          ptx::barrier_expect(barrier, Config.code_bytes());
          copy_slot(shared.query_codes[code_cursor.stage()], params.slots.query_codes, barrier);
        }
        code_cursor.advance();
      }
      __syncwarp();  // A lane that fell two laps behind would wait for ever.
    }
  }

  FOVEAL_DEVICE HopperBackward(const BackwardParams& params, Shared& shared, int consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        key_codes_(params.quantized_keys, shared.job),
        query_sums_(shared.score_gradients, shared.score_barriers, consumer),
        bank_(shared.bank) {}

  FOVEAL_DEVICE void consume() {
    const KeyJob<Config>& job = shared_.job;
    if constexpr (kCall.fp8_scores) {
      Fp8Products<Config>::load(params_, job, shared_.keys[0], shared_.values[0]);
      ptx::fence_async_proxy();
      ptx::barrier_arrive(ptx::shared_address(&shared_.keys_ready));
    }
    ptx::barrier_wait(ptx::shared_address(&shared_.keys_ready), 0);
#pragma unroll 1
    for (TileWalk<Config> walk(params_, job); walk.advance();) visit(walk.tile());
    if constexpr (Config.sums_keys) {
      if (query_sums_.is_pending()) {
        float sums[32];
        query_sums_.await_pending();
        ptx::wgmma_begin();
        query_sums_.multiply_pending(sums, shared_.keys);
        ptx::wgmma_commit();
        query_sums_.template add_pending<0>(sums, params_.slots);
      }
    }
    bank_.withdraw(key_sums_, value_sums_);
    write_key_sums<Config>(params_, job, key_sums_, value_sums_, score_amax_);
  }

  FOVEAL_DEVICE void visit(QueryTile tile) {
    const u32 stage = cursor_.stage();
    Target target;
    Operands operands = find_operands(tile, stage, target);
    if constexpr (Config.sums_keys) {
      query_sums_.await_pending();
      query_sums_.store_next(operands.gradients);
    }

    float query_sums[32];
    pin(operands);
    ptx::wgmma_begin();
    if constexpr (Config.sums_keys) {
      query_sums_.multiply_pending(query_sums, shared_.keys);
      ptx::wgmma_commit();
    }
    if constexpr (Config.sums_values)
      multiply_queries<Config.weight_type(), Config.output_gradient>(
          value_sums_, operands.weights, shared_.output_gradients, stage);
    if constexpr (Config.sums_keys)
      multiply_queries<Config.score_gradient_type(), kCall.input>(key_sums_, operands.gradients,
                                                                  shared_.queries, stage);
    ptx::wgmma_commit();
    if constexpr (Config.sums_keys) {
      query_sums_.announce_next();
      query_sums_.template add_pending<1>(query_sums, params_.slots);
      query_sums_.advance(target);
    }
    ptx::wgmma_await<0>();
    pin(operands);
    shared_.ring.release(cursor_);
    cursor_.advance();
    bank_.end_tile(key_sums_, value_sums_);
  }

  /// Q·K and dO·V, and from them the weights and dS.
  FOVEAL_DEVICE Operands find_operands(QueryTile tile, u32 stage, Target& target) {
    Select<kCall.int8_scores, int, float> raw[Gradient::kCount];
    float products[Gradient::kCount], changes[Gradient::kCount];
    shared_.ring.wait(cursor_);
    if constexpr (Config.with_codes()) shared_.code_ring.wait(code_cursor_);
    ptx::wgmma_begin();
    if constexpr (kCall.int8_scores) {
      multiply_in_int8(raw);
    } else if constexpr (kCall.fp8_scores) {
      multiply_in_fp8<false>(raw);
    } else {
      multiply_channels<kCall.key_dim>(raw, shared_.keys, shared_.queries, stage);
    }
    ptx::wgmma_commit();
    const Gradient gradient(params_, shared_.job, tile, shared_.row_terms[stage]);
    if constexpr (Config.sums_keys) {
      ptx::wgmma_begin();
      if constexpr (kCall.fp8_scores) {
        multiply_in_fp8<true>(changes);
      } else {
        multiply_channels<kCall.value_dim>(changes, shared_.values, shared_.output_gradients,
                                           stage);
      }
      ptx::wgmma_commit();
    }
    target = Target::of(shared_.job, tile);
    ptx::wgmma_await<Config.sums_keys ? 1 : 0>();
    ptx::pin(raw);
    if constexpr (kCall.int8_scores) release_codes();
    gradient.begin(raw, products);
    if constexpr (Config.sums_keys) {
      ptx::pin(products);
      ptx::wgmma_await<0>();
      ptx::pin(changes);
      if constexpr (kCall.fp8_scores) release_codes();
      return gradient.finish(products, changes, score_amax_);
    } else {
      return gradient.finish(products, {}, score_amax_);
    }
  }

  FOVEAL_DEVICE void multiply_in_int8(int (&result)[Gradient::kCount]) const {
    constexpr int kDim = kCall.tile_dim();
    const auto queries = ptx::Descriptor::of<smaller(kDim, kPanelRowBytes)>(shared_.query_codes,
                                                                            code_cursor_.stage());
    FOVEAL_UNROLL
    for (int channel = 0; channel < kCall.key_dim; channel += 32) {
      ptx::wgmma_int8(result, key_codes_.words() + channel / 8,
                      queries + paneled<kQueries, kDim>(0, channel), channel > 0);
    }
  }

  template <bool Second>
  FOVEAL_DEVICE void multiply_in_fp8(float (&result)[Gradient::kCount]) const {
    Fp8Products<Config>::template multiply<Second>(result, shared_.values, consumer_,
                                                   shared_.query_codes, code_cursor_.stage());
  }

  FOVEAL_DEVICE void release_codes() {
    shared_.code_ring.release(code_cursor_);
    code_cursor_.advance();
  }

  FOVEAL_DEVICE void pin(Operands& operands) {
    if constexpr (Config.sums_values) ptx::pin(operands.weights), ptx::pin(value_sums_);
    if constexpr (Config.sums_keys) ptx::pin(operands.gradients), ptx::pin(key_sums_);
  }

  /// This consumer's keys by the tile's queries.
  template <int Dim, int KeyBytes>
  FOVEAL_DEVICE void multiply_channels(float (&result)[Gradient::kCount],
                                       const u8 (*keys)[KeyBytes],
                                       const u8 (*queries)[kGradientBytes], u32 stage) const {
    const auto left = ptx::Descriptor::of<kPanelRowBytes>(keys, unhoisted(0, stage)) +
                      consumer_ * kWarpgroupQueries * kPanelRowBytes;
    const auto right = ptx::Descriptor::of<kPanelRowBytes>(queries, stage);
    FOVEAL_UNROLL
    for (int byte = 0; byte < 2 * Dim; byte += 32) {
      const int panel = byte / kPanelRowBytes, within = byte % kPanelRowBytes;
      ptx::wgmma<kElement>(result, left + (panel * kPanelBytes + within),
                           right + (panel * kQueryPanelBytes + within), byte > 0);
    }
  }

  /// The formats are for FP8 sums.
  template <DType Left, DType Right, int Count>
  static FOVEAL_DEVICE void multiply_queries(float (&sums)[Count], const u32* left,
                                             const u8 (*tiles)[kGradientBytes], u32 stage) {
    if constexpr (Config.fp8_sums) {
      const auto right = ptx::Descriptor::of<kQueries>(tiles, stage);
      FOVEAL_UNROLL
      for (int query = 0; query < kQueries; query += 32)
        ptx::wgmma_fp8<Left, Right, Count>(sums, left + query / 8, right + query);
    } else {
      const auto right = ptx::Descriptor::of<kPanelRowBytes>(tiles, stage, kQueryPanelBytes);
      FOVEAL_UNROLL
      for (int query = 0; query < kQueries; query += 16) {
        ptx::wgmma_transposed<kElement, Count>(sums, left + query / 4,
                                               right + query * kPanelRowBytes, kQueryPanelBytes);
      }
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  int consumer_;
  Cursor cursor_;
  RingCursor<Config.code_stages> code_cursor_;
  const KeyCodes<Config> key_codes_;
  QuerySums<Config> query_sums_;
  KeyBank<Config> bank_;
  float key_sums_[kKeySums] = {}, value_sums_[kValueSums] = {};
  float score_amax_ = 0;
};

}  // namespace foveal::cuda
