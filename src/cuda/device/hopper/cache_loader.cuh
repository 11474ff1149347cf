// How the three warps beside the scout fill a 16-bit tile from a cache. Numbers come through the
// copy engine, a page at a time. Codes are turned into numbers on the way.
#pragma once

#include "cuda/device/cache/codes.cuh"
#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/hopper/ring.cuh"
#include "cuda/device/tiled/tile_survey.cuh"

namespace foveal::cuda {

/// A tile of K or V, and where it goes.
struct TileOrder {
  u8* tile;     ///< Null once the work has run out.
  u32 barrier;  ///< It completes a phase.
  ScoutedJob job;
  int index;
  bool of_values;
};

/// A plain object is the scout's end of the orders. Only one lane may use it.
template <ForwardConfig Config>
class CacheLoader {
 public:
  static constexpr int kThreads = kWarpgroupThreads - 32;
  static constexpr int kOrders = 2;

  struct Shared {
    TileOrder orders[kOrders];
    Ring<kOrders, kThreads> ring;

    FOVEAL_DEVICE void initialize() {
      if constexpr (Config.loads_cache()) ring.initialize();
    }
  };

  FOVEAL_DEVICE CacheLoader(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void give(const TileOrder& order) {
    shared_.ring.claim(cursor_);
    shared_.orders[cursor_.stage()] = order;
    ptx::barrier_arrive(shared_.ring.filled(cursor_));
    cursor_.advance();
  }

  FOVEAL_DEVICE void finish() {
    if constexpr (Config.loads_cache()) give({});
  }

  /// The three warps come here.
  FOVEAL_DEVICE void serve() {
    for (;; cursor_.advance()) {
      shared_.ring.wait(cursor_);
      const TileOrder& order = shared_.orders[cursor_.stage()];
      if (order.tile == nullptr) return;
      if (order.of_values) {
        if constexpr (!Config.fp8_values) {
          fill<Config.cache.values, Config.value_dim, Config.value_stage_bytes()>(
              params_.cache.values, params_.value_map, order);
        }
      } else if constexpr (!Config.int8_scores) {
        fill<Config.cache.keys, Config.key_dim, kTileKeys * Config.key_row_bytes()>(
            params_.cache.keys, params_.key_map, order);
      }
      shared_.ring.release(cursor_);
    }
  }

 private:
  static constexpr int kBarrier = 1 + 2 * Config.consumers;  ///< After those of the Turns.

  static FOVEAL_DEVICE u32 thread() { return thread_index() % kWarpgroupThreads - 32; }
  FOVEAL_DEVICE KeyPlaces places() const {
    return known_places<Config.cache>(params_.cache.places);
  }

  template <StoredFormat Format, int Dim, int Bytes>
  FOVEAL_DEVICE void fill(const StoredTokens& stored, const TensorMap& map,
                          const TileOrder& order) const {
    const TokenPlace first = place_of(params_, order.job, order.index);
    const int row = places().row_of(order.job.index(), first.batch);
    if constexpr (Format.is_wide()) {
      if (thread() == 0) ptx::barrier_expect(order.barrier, Bytes);
      const int key =
          thread() * (Config.cache.paged ? min(1 << places().page_log2, kTileKeys) : kTileKeys);
      if (key >= kTileKeys) return;
      const KeyPlace page = places().at(row, first.token + key);
      copy_panels<kTileKeys>(*reinterpret_cast<u8(*)[Bytes]>(order.tile), map,
                             {page.item, first.head, page.token}, order.barrier, key);
    } else {
      dequantize<Format, Dim>(stored, order, row, first.head, first.token);
      ptx::fence_async_proxy();
      ptx::sync_threads(kBarrier, kThreads);
      if (thread() == 0) ptx::barrier_arrive(order.barrier);
    }
  }

  /// Keys that no query sees become zeros, since a weight of 0 would not hide their NaN.
  template <StoredFormat Format, int Dim>
  FOVEAL_DEVICE void dequantize(const StoredTokens& stored, const TileOrder& order, int row,
                                int head, int first_key) const {
    constexpr int kChannels = Dim % 32 == 0 && Config.roomy_producer() ? 32 : 8;
    constexpr u32 kPieces = Dim / kChannels, kAll = kTileKeys * kPieces;
    constexpr int kAtOnce = Config.roomy_producer() ? 6 : 2;
    u8* const tile = order.tile;
    const auto chunk = [&](int key, int channel) {
      return tile + paneled<kTileKeys, round_up(2 * Dim, kPanelRowBytes)>(key, 2 * channel);
    };
#pragma unroll 1
    for (u32 first = thread(); first < kAll; first += kAtOnce * kThreads) {
      KeyPlace keys[kAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int key = min(first + i * kThreads, kAll - 1) / kPieces;
        keys[i] = places().at(row, min(first_key + key, params_.keys - 1));
      }
      StoredChannels<Format, Dim, kChannels> pieces[kAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        pieces[i].fetch(stored, keys[i], head, (first + i * kThreads) % kPieces * kChannels);
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 piece = first + i * kThreads;
        if (piece >= kAll) break;
        if (!is_seen<Config>(params_, order.job, order.index, piece / kPieces)) pieces[i] = {};
        FOVEAL_UNROLL
        for (int run = 0; run < kChannels / 8; ++run) {
          store(chunk(piece / kPieces, piece % kPieces * kChannels + 8 * run),
                pieces[i].template numbers<Config.element()>(run));
        }
      }
    }
    // Q·K takes 16 channels at a time. What P·V makes of padding is not stored.
    for (int key = thread(); Dim % 16 != 0 && key < kTileKeys; key += kThreads)
      store(chunk(key, Dim), Vector<u32, 4>{});
  }

  const ForwardParams& params_;
  Shared& shared_;
  RingCursor<kOrders> cursor_;
};

}  // namespace foveal::cuda
