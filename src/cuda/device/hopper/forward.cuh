// Forward attention on Hopper: one main loop for every precision and every feature.
//
// A block stays on its multiprocessor and takes one job after another. A producer streams tiles of
// K and V into shared memory. Consumer warpgroups of 64 queries each read the same tiles, out of
// step, so that one's softmax overlaps the others' products.
#pragma once

#include "cuda/device/hopper/cache_loader.cuh"
#include "cuda/device/hopper/fixed_route.cuh"
#include "cuda/device/hopper/fp8_values.cuh"
#include "cuda/device/hopper/score_product.cuh"
#include "cuda/device/hopper/scouted_route.cuh"
#include "cuda/device/hopper/wide_values.cuh"
#include "cuda/device/tiled/dropout.cuh"
#include "cuda/device/tiled/peaks.cuh"
#include "cuda/device/tiled/terms.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class HopperForward {
 public:
  static FOVEAL_DEVICE void run(const ForwardParams& params) {
    Shared& shared = dynamic_shared<Shared, Config.shared_bytes()>();
    if (threadIdx.x == 0) {
      shared.rings.keys.initialize();
      shared.rings.values.initialize();
      shared.route.initialize();
      shared.cache.initialize();
    }
    ptx::fence_async_proxy();
    __syncthreads();

    const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
    if (warpgroup == Config.consumers) {
      ptx::shrink_registers<kProducerRegisters>();
      CacheLoader<Config> cache(params, shared.cache);
      if (uniform(threadIdx.x % kWarpgroupThreads / 32) == 0) {
        Route::produce(params, shared.route, shared.rings, Loader{params, shared, cache});
        if (lane_index() == 0) cache.finish();
      } else if constexpr (Config.loads_cache()) {
        cache.serve();
      }
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(params, shared, warpgroup);
    }
  }

 private:
  using Route = Select<Config.scouted(), ScoutedRoute<Config>, FixedRoute<Config>>;
  using ScoreProduct = Select<Config.int8_scores, Int8Scores<Config>, FloatScores<Config>>;
  using ValueProduct = Select<Config.fp8_values, Fp8Values<Config>, WideValues<Config>>;

  /// For one thread of each warpgroup, of the multiprocessor's 65,536.
  static constexpr int kRegisters = 65536 / Config.threads() / 8 * 8 * (Config.consumers + 1);
  static constexpr int kProducerRegisters = Config.consumers == 3     ? 32
                                            : Config.roomy_producer() ? 120
                                            : Config.scouted()        ? 40
                                                                      : 24;
  static constexpr int kConsumerRegisters = (kRegisters - kProducerRegisters) / Config.consumers;

  struct Shared {
    typename ScoreProduct::Shared qk;
    typename ValueProduct::Shared pv;
    typename Terms<Config>::Shared terms;
    typename Shelf<Config>::Shared shelf;
    Rings<Config> rings;
    typename Route::Shared route;
    typename CacheLoader<Config>::Shared cache;
  };

  /// Each load completes a phase of `barrier`.
  struct Loader {
    const ForwardParams& params;
    Shared& shared;
    CacheLoader<Config>& cache;

    FOVEAL_DEVICE void load_keys(const Job<Config>& job, int tile, int stage, u32 barrier) const {
      if constexpr (Config.cache.present && !Config.int8_scores) {
        cache.give({shared.qk.keys[stage], barrier, job, tile, /*of_values=*/false});
      } else {
        ptx::barrier_expect(barrier, ScoreProduct::kLoadBytes);
        ScoreProduct::load_keys(shared.qk, stage, params, job, tile, barrier);
      }
    }
    FOVEAL_DEVICE void load_values(const Job<Config>& job, int tile, int stage, u32 barrier) const {
      if constexpr (Config.cache.present && !Config.fp8_values) {
        cache.give({shared.pv.values[stage], barrier, job, tile, /*of_values=*/true});
      } else {
        ptx::barrier_expect(barrier, Config.value_stage_bytes());
        ValueProduct::load_values(shared.pv, stage, params, job, tile, barrier);
      }
    }
    FOVEAL_DEVICE void keep_values(int stage, const KeyBits& keys) const {
      if constexpr (!Config.fp8_values)
        keep_tokens<kTileKeys>(shared.pv.values[stage], [&](int key) { return keys.has(key); });
    }
  };

  /// Calls attend(step, keys) with as few of the tile's keys as hold all that the rows see.
  template <int Keys = kTileKeys, class Step, class Attend>
  static FOVEAL_DEVICE void with_width(const Step& step, Attend attend) {
    constexpr int kFewer = Keys - 32;
    if constexpr (Step::kEdge && Config.narrows_tiles() && kFewer > 0) {
      if (uniform(step.rows.keys_from(step.index)) <= kFewer)
        return with_width<kFewer>(step, attend);
    }
    attend(step, Constant<Keys>{});
  }

  static FOVEAL_DEVICE void consume(const ForwardParams& params, Shared& shared, int consumer) {
    Feed<Config> feed(shared.rings, consumer);
    Route route(params, shared.route, feed, consumer);
    QueryChunks<Config> query;
    query.fetch(params, route.rows());

    while (route.has_job()) {
      const ScoreProduct qk(shared.qk, consumer, params, route.rows(), query);
      route.prefetch_next();
      ptx::await_earlier_launches();
      ptx::fence_async_proxy();
      ptx::sync_threads(1 + consumer, kWarpgroupThreads);
      Terms<Config> terms(shared.terms, params, route.rows());
      ValueProduct pv(shared.pv, {shared.shelf, params});
      Peaks<Config> peaks;

      // Only tiles that a mask cuts through pay for masking.
      const auto attend = [&](auto step, auto keys) {
        constexpr bool kEdge = step.kEdge;
        Visible visible{KeyBits::kAll, KeyBits::kAll}, shown = visible;
        if (step.cut) {
          shown = step.in_mask();
          if constexpr (Config.mask_rows) ptx::keep_order();  // The loads need all of Q·K's time.
          visible = step.in_band();
        }
        terms.request(step);
        const auto products =
            qk.template multiply<keys.kValue>(feed.key_stage(), [&](const auto& scales) {
              pv.anticipate(scales, step.count());
              if constexpr (Feed<Config>::kWaitsAhead) feed.await_values();
            });
        visible = {visible[0] & shown[0], visible[1] & shown[1]};
        feed.release_keys();
        auto scores = [&] {
          if constexpr (Config.with_terms()) {
            return terms.apply(products, qk.shifts(), step, visible);
          } else if constexpr (kEdge && !Config.fp8_values) {
            return products.as_floats();
          } else {
            return products;
          }
        }();
        if (step.cut || Config.early_bias) scores.keep(visible);
        // No later, or its branch would part the exponentials from the work that hides them.
        if constexpr (!Feed<Config>::kWaitsAhead) feed.await_values();
        feed.turns.await();
        peaks.observe(scores);
        const auto observed = pv.template observe<kEdge>(scores, step.count());
        auto weights = pv.template weigh<kEdge>(observed, [&] { feed.turns.pass_on(); });
        if constexpr (Config.dropout) {
          pv.drop(weights, [&](auto keep) { for_each_kept(params, step.rows, step.index, keep); });
        }
        pv.accumulate(weights, feed.value_stage(), step.count(), [&] { feed.look_ahead(); });
        feed.release_values();
      };
      route.walk([&](auto step) { with_width(step, attend); });

      terms.finish();
      const Rows<Config> rows = route.rows();
      const auto results = pv.finish(params, rows, qk.spent_rows());
      peaks.write(params, rows, results);
      // A cap has put the shifts back already.
      RowOutput<Config> output(params, rows, results,
                               Config.softcap ? Vector<float, 2>{} : qk.shifts());
      // There are no registers for a wide head's next queries until its output is packed.
      if constexpr (Config.tile_dim() > 128) ptx::keep_order();
      // The next queries travel while this output is stored.
      route.advance();
      query.fetch(params, route.rows());
      output.template write_through<ScoreProduct::kRowBytes>(qk.spent_rows(), params);
    }
  }
};

}  // namespace foveal::cuda
