// A consumer thread's two query rows: where they are, and their way in and out of global memory.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/hopper/params.hpp"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

/// Without a left edge, the compiler drops all work on one.
template <ForwardConfig Config>
FOVEAL_DEVICE Mask mask_of(const ForwardParams& params) {
  Mask mask = params.mask;
  if constexpr (!Config.sliding) mask.floor = Mask::kNoFloor;
  return mask;
}

struct Rows {
  int head;         ///< Counted through the whole batch.
  int first_query;  ///< Of the warpgroup.

  static FOVEAL_DEVICE int in_warpgroup(int row) {
    return thread_index() % kWarpgroupThreads / 32 * 16 + lane_index() / 4 + 8 * row;
  }
  FOVEAL_DEVICE int query(int row) const { return first_query + in_warpgroup(row); }

  /// The row's log-sum-exp, for the one lane that writes it; otherwise null.
  FOVEAL_DEVICE float* lse(const ForwardParams& params, int row) const {
    const bool mine = params.lse && query(row) < params.mask.queries && lane_index() % 4 == 0;
    return mine ? params.lse + i64(head) * params.mask.queries + query(row) : nullptr;
  }
};

/// Q in registers, on its way to shared memory. The lanes of a quad take 16-byte chunks in turn.
template <ForwardConfig Config>
struct QueryChunks {
  static constexpr int kCount = ceil_div(Config.key_dim, 32);
  using Chunk = Channels<Config.element, 8>;

  Chunk chunks[2][kCount];

  static FOVEAL_DEVICE int first_channel(int chunk) { return 32 * chunk + 8 * (lane_index() % 4); }

  /// Starts the rows towards the L2 cache, so that a later fetch() does not wait for memory.
  static FOVEAL_DEVICE void prefetch(const ForwardParams& params, Rows rows) {
    const u32 thread = thread_index() % kWarpgroupThreads;
    const int query = rows.first_query + thread / 2;
    if (query < params.mask.queries) {
      ptx::prefetch(params.query.head_start(rows.head) + query * params.query.token_stride_bytes +
                    thread % 2 * Config.key_dim);
    }
  }

  /// Rows and channels past the end are zero. A warp reads only the rows that it will write, so the
  /// output may be Q itself.
  FOVEAL_DEVICE void fetch(const ForwardParams& params, Rows rows) {
    const u8* head = params.query.head_start(rows.head) + 2 * first_channel(0);
    const int first = rows.query(0);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = first + 8 * row;
      const u8* token = head + query * params.query.token_stride_bytes;
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        chunks[row][i] = {};
        const bool inside = 32 * i + 32 <= Config.key_dim || first_channel(i) < Config.key_dim;
        if (inside && query < params.mask.queries) chunks[row][i] = load<Chunk>(token + 64 * i);
      }
    }
  }
};

/// What a thread holds of its rows' results.
template <ForwardConfig Config>
struct RowResults {
  u32 pairs[Config.output_dim() / 4];  ///< The output in its final type, in fragment order.
  float log2_sums[2];                  ///< Of 2^score.
};

/// Rows that see no key get 0.
template <ForwardConfig Config>
FOVEAL_DEVICE void store_output(const ForwardParams& params, Rows rows,
                                const RowResults<Config>& results) {
  // Neighbouring lanes trade halves, so that a quad fills a whole 32-byte sector with each store.
  const u32 lane = lane_index();
  const bool odd = lane % 2 == 1;
  constexpr int kStores = ceil_div(Config.value_dim, 16);
  const auto inside = [&](int i) { return 16 * i + 16 <= Config.value_dim || !odd; };
  u8* head = params.output.head_start(rows.head) + (lane % 2 * 16 + lane % 4 / 2 * 8);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int query = rows.query(row);
    u8* token = head + query * params.output.token_stride_bytes;
    FOVEAL_UNROLL
    for (int i = 0; i < kStores; ++i) {
      const u32 left = results.pairs[4 * i + row], right = results.pairs[4 * i + row + 2];
      const u32 traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      const Vector<u32, 2> channels{odd ? traded : left, odd ? right : traded};
      if (inside(i) && query < params.mask.queries) store(token + 32 * i, channels);
    }
    if (query < params.mask.queries && mask_of<Config>(params).is_blind(query)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStores; ++i) {
        if (inside(i)) store(token + 32 * i, Vector<u32, 2>{});
      }
    }
  }
}

}  // namespace foveal::cuda
