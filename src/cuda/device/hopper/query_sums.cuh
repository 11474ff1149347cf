// dQ: its product from the tiles of dS in shared memory, and its sum in the workspace.
#pragma once

#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/hopper/ring.cuh"
#include "cuda/device/ptx/global.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/backward/key_job.cuh"
#include "cuda/device/tiled/backward/sum_slot.cuh"

namespace foveal::cuda {

/// dQ needs both consumers' halves of dS, so those meet in shared memory. Its product comes a tile
/// later, which lets the consumers run out of step. An object belongs to one consumer thread.
template <BackwardConfig Config>
class QuerySums {
 public:
  using Buffers =
      u8[kScoreBuffers][Config.score_bytes()];  // [panel][key][query]; in FP8, [query][key]

  /// Where a tile's dQ goes, and how many are added there before it.
  struct Target {
    int slot = -1;
    u32 turn = 0;

    static FOVEAL_DEVICE Target of(const KeyJob<Config>& job, QueryTile tile) {
      return {uniform(job.slot_of(tile)), Config.deterministic ? uniform(job.turn_at(tile)) : 0U};
    }
  };

  /// Lives in shared memory.
  struct Barriers {
    u64 ready[kScoreBuffers];

    FOVEAL_DEVICE void initialize() {
      for (u64& barrier : ready)
        ptx::barrier_init(ptx::shared_address(&barrier), kBackwardConsumerThreads);
    }
  };

  FOVEAL_DEVICE QuerySums(Buffers& buffers, Barriers& barriers, int consumer)
      : buffers_(buffers), barriers_(barriers), consumer_(consumer) {}

  FOVEAL_DEVICE bool is_pending() const { return target_.slot >= 0; }

  /// After this, both consumers are also done with the buffer that the next tile takes.
  FOVEAL_DEVICE void await_pending() const {
    ptx::barrier_wait(ptx::shared_address(barriers_.ready + pending_.stage()),
                      pending_.lap_parity());
  }

  FOVEAL_DEVICE void store_next(const u32* words) const {
    const u32 thread = thread_index();
    const u32 first = ptx::shared_address(buffers_[pending_.next().stage()]);
    if constexpr (Config.fp8_sums) {
      FOVEAL_UNROLL
      for (int query = 0; query < kQueries; query += 32) {
        u32 pairs[4];  // Matrices are transposed in 16 bits, so two keys travel as one number.
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const u32* rows = words + query / 8 + i / 2 * 2;
          pairs[i] = __byte_perm(rows[0], rows[1], i % 2 == 0 ? 0x5140 : 0x7362);
        }
        ptx::store_transposed_matrices(
            first + query * kTileKeys + swizzled<kTileKeys>(thread % 32, thread / 32 * 16), pairs);
      }
    } else {
      const int key = thread / 32 * 16 + thread % 16;
      FOVEAL_UNROLL
      for (int run = 0; run < kQueries / 16; ++run) {
        ptx::store_matrices(first + run / 4 * kPanelBytes +
                                swizzled<kRowBytes>(key, run % 4 * 32 + thread % 32 / 16 * 16),
                            words + 4 * run);
      }
    }
  }

  FOVEAL_DEVICE void announce_next() const {
    ptx::fence_async_proxy();
    ptx::barrier_arrive(ptx::shared_address(barriers_.ready + pending_.next().stage()));
  }

  /// The consumers divide dQ by channels, or by queries if the head is narrow. A wide head's tile
  /// has too few queries for the rows of a product, so its dQ is made transposed.
  template <int Bytes>
  FOVEAL_DEVICE void multiply_pending(float (&sums)[32], const u8 (*key_tiles)[Bytes]) const {
    if constexpr (Config.fp8_sums) {
      multiply_in_fp8(sums, key_tiles);
    } else {
      multiply_in_16_bits(sums, key_tiles);
    }
  }

  /// Awaits the product, after which `Later` groups were queued. Before the first tile is pending,
  /// it reads a buffer that holds nothing, and is dropped.
  template <int Later>
  FOVEAL_DEVICE void add_pending(float (&sums)[32], const SlotArrays& slots) const {
    const SumSlot<Config> slot{slots, max(target_.slot, 0)};
    const auto factors = slot.factors(thread_index());
    ptx::wgmma_await<Later>();
    ptx::pin(sums);
    const bool wanted = is_pending();
    slot.in_turn(target_.turn, wanted, [&] { slot.add(thread_index(), 0, sums, factors, wanted); });
  }

  /// Makes the next tile the pending one.
  FOVEAL_DEVICE void advance(Target next) {
    pending_.advance();
    target_ = next;
  }

 private:
  static constexpr DType kElement = Config.element();
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kRowBytes = smaller(2 * kQueries, kPanelRowBytes);

  template <int Bytes>
  FOVEAL_DEVICE void multiply_in_fp8(float (&sums)[32], const u8 (*key_tiles)[Bytes]) const {
    const int half = consumer_ * 64 * kTileKeys;
    const u32 buffer = pending_.stage();
    const auto scores =
        ptx::Descriptor::of<kTileKeys>(buffers_, buffer) + (kQueries == 128 ? half : 0);
    const auto keys = ptx::Descriptor::of<kTileKeys>(key_tiles, unhoisted(0, buffer)) +
                      (kQueries == 128 ? 0 : half);
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 32) {
      ptx::wgmma_fp8<Config.score_gradient_type(), Config.call.input>(sums, scores + key,
                                                                      keys + key, key > 0);
    }
  }

  template <int Bytes>
  FOVEAL_DEVICE void multiply_in_16_bits(float (&sums)[32], const u8 (*key_tiles)[Bytes]) const {
    const int panel = consumer_ * kPanelBytes;
    const u32 buffer = pending_.stage();
    const auto scores = ptx::Descriptor::of<kRowBytes>(buffers_, buffer, kPanelBytes) +
                        (kQueries == 128 ? panel : 0);
    const auto keys =
        ptx::Descriptor::of<kPanelRowBytes>(key_tiles, unhoisted(0, buffer), kPanelBytes) +
        64 / kQueries * panel;
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 16) {
      const auto some_scores = scores + key * kRowBytes, some_keys = keys + key * kPanelRowBytes;
      if constexpr (kQueries >= 64) {
        ptx::wgmma_both_transposed<kElement, 32>(sums, some_scores, some_keys, key > 0);
      } else {
        ptx::wgmma_both_transposed<kElement, 16>(sums, some_keys, some_scores, key > 0);
        ptx::wgmma_both_transposed<kElement, 16>(sums + 16, some_keys + kPanelBytes, some_scores,
                                                 key > 0);
      }
    }
  }

  Buffers& buffers_;
  Barriers& barriers_;
  int consumer_;
  RingCursor<kScoreBuffers> pending_ = RingCursor<kScoreBuffers>::before_first();
  Target target_;
};

}  // namespace foveal::cuda
