// Forward attention on Hopper: one main loop for every precision.
//
// A block stays on its multiprocessor and takes 192 queries at a time. One producer thread streams
// tiles of K and V into shared memory. Three consumer warpgroups of 64 queries each read the same
// tiles, out of step, so that one's softmax overlaps the others' products.
#pragma once

#include "cuda/device/hopper/fp8_values.cuh"
#include "cuda/device/hopper/ring.cuh"
#include "cuda/device/hopper/score_product.cuh"
#include "cuda/device/hopper/turns.cuh"
#include "cuda/device/hopper/wide_values.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class HopperForward {
 public:
  static FOVEAL_DEVICE void run(const ForwardParams& params) {
    static_assert(sizeof(Shared) <= Config.shared_bytes());
    extern __shared__ __align__(1024) u8 shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    if (threadIdx.x == 0) {
      shared.key_ring.initialize();
      shared.value_ring.initialize();
    }
    ptx::fence_async_proxy();
    __syncthreads();

    const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
    if (warpgroup == kConsumers) {
      ptx::shrink_registers<kProducerRegisters>();
      if (threadIdx.x % kWarpgroupThreads == 0) produce(params, shared);
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(params, shared, warpgroup);
    }
  }

 private:
  using ScoreProduct = Select<Config.int8_scores, Int8Scores<Config>, WideScores<Config>>;
  using ValueProduct = Select<Config.fp8_values, Fp8Values<Config>, WideValues<Config>>;
  using SoftmaxTurns = Turns<Config.take_turns>;
  using Cursor = RingCursor<Config.stages>;

  static constexpr int kProducerRegisters = 32;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers;

  struct Shared {
    typename ScoreProduct::Shared qk;
    typename ValueProduct::Shared pv;
    Ring<Config.stages> key_ring, value_ring;
  };

  static FOVEAL_DEVICE bool has_block(const ForwardParams& params, int round) {
    return params.schedule.has_block(blockIdx.x, round);
  }

  static FOVEAL_DEVICE QueryBlock block_of(const ForwardParams& params, int round) {
    return params.schedule.block(blockIdx.x, round);
  }

  static FOVEAL_DEVICE KeyTiles tiles_loaded(const ForwardParams& params, QueryBlock block) {
    return mask_of<Config>(params).key_tiles(block.first_query, block.queries, kTileKeys);
  }

  /// A consumer that a short block leaves out gets rows past the end.
  static FOVEAL_DEVICE Rows rows_of(const ForwardParams& params, QueryBlock block, int consumer) {
    const int offset = consumer * kWarpgroupQueries;
    return {block.head, offset < block.queries ? block.first_query + offset : params.mask.queries};
  }

  static FOVEAL_DEVICE void produce(const ForwardParams& params, Shared& shared) {
    Cursor cursor;
    for (int round = 0; has_block(params, round); ++round) {
      const QueryBlock block = block_of(params, round);
      const KeyTiles tiles = tiles_loaded(params, block);
#pragma unroll 1
      for (KeyTile tile{params.key_head_of(block.head), tiles.begin}; tile.index < tiles.end;
           ++tile.index) {
        ScoreProduct::load_keys(shared.qk, cursor.stage(), params, tile,
                                shared.key_ring.claim(cursor, ScoreProduct::kLoadBytes));
        ValueProduct::load_values(shared.pv, cursor.stage(), params, tile,
                                  shared.value_ring.claim(cursor, ValueProduct::kLoadBytes));
        cursor.advance();
      }
    }
  }

  static FOVEAL_DEVICE void consume(const ForwardParams& params, Shared& shared, int consumer) {
    Cursor cursor;
    const SoftmaxTurns turns(consumer);
    QueryBlock block = block_of(params, 0);
    QueryChunks<Config> query;
    query.fetch(params, rows_of(params, block, consumer));

    for (int round = 1;; ++round) {
      const Rows rows = rows_of(params, block, consumer);
      const ScoreProduct qk(shared.qk, consumer, params, rows, query);
      const bool more = has_block(params, round);
      if (more) query.prefetch(params, rows_of(params, block_of(params, round), consumer));
      ptx::fence_async_proxy();
      ptx::sync_threads(1 + consumer, kWarpgroupThreads);
      ValueProduct pv(shared.pv);

      // Only tiles that the mask cuts through pay for masking.
      const auto attend = [&](int tile, auto edge) {
        shared.key_ring.wait(cursor);
        auto scores = qk.multiply(cursor.stage());
        shared.key_ring.release(cursor);
        if constexpr (edge.kValue) {
          scores.template apply<Config.sliding>(mask_of<Config>(params).from_key(tile * kTileKeys),
                                                rows.query(0));
        }
        // Early, since its branch would part the exponentials from the work that hides them.
        shared.value_ring.wait(cursor);
        turns.await();
        const auto observed = pv.template observe<edge.kValue>(scores, tile);
        turns.pass_on();
        pv.accumulate(pv.template weigh<edge.kValue>(observed), cursor.stage(), tile);
        shared.value_ring.release(cursor);
        cursor.advance();
      };
      const auto tiles = [&] {
        return mask_of<Config>(params).key_tiles(rows.first_query, kWarpgroupQueries, kTileKeys);
      };
      int tile = tiles_loaded(params, block).begin;
      if constexpr (Config.sliding) {
#pragma unroll 1
        for (; tile < min(tiles().begin, tiles().end); ++tile) pass_over(shared, turns, cursor);
#pragma unroll 1
        for (; tile < min(tiles().first_whole, tiles().end); ++tile) attend(tile, Flag<true>{});
      }
#pragma unroll 1
      for (const int whole = tiles().whole; tile < whole; ++tile) attend(tile, Flag<false>{});
#pragma unroll 1
      for (const int end = tiles().end; tile < end; ++tile) attend(tile, Flag<true>{});
#pragma unroll 1
      for (; tile < tiles_loaded(params, block).end; ++tile) pass_over(shared, turns, cursor);

      const RowResults<Config> results = pv.finish(params, rows);

      // The next queries travel while this output is stored.
      if (more) block = block_of(params, round);
      query.fetch(params, more ? rows_of(params, block, consumer) : Rows{0, params.mask.queries});
      store_output(params, rows, results);
      store_lse(params, rows, results.log2_sums);
      if (!more) break;
    }
  }

  /// For a tile that only other consumers need.
  static FOVEAL_DEVICE void pass_over(Shared& shared, SoftmaxTurns turns, Cursor& cursor) {
    shared.key_ring.wait(cursor);
    shared.key_ring.release(cursor);
    shared.value_ring.wait(cursor);
    shared.value_ring.release(cursor);
    turns.await();
    turns.pass_on();
    cursor.advance();
  }

  static FOVEAL_DEVICE void store_lse(const ForwardParams& params, Rows rows,
                                      const float (&log2_sums)[2]) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      float* lse = rows.lse(params, row);
      if (lse == nullptr) continue;
      if (mask_of<Config>(params).is_blind(rows.query(row))) {
        *lse = -infinity();
      } else {
        ScoreProduct::store_lse(lse, log2_sums[row] * kLn2);
      }
    }
  }
};

}  // namespace foveal::cuda
