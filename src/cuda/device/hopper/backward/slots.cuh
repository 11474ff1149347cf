// The launches round the main one: the row terms before it, and dQ's rounding after.
#pragma once

#include "cuda/device/find_sequence.cuh"
#include "cuda/device/hopper/backward/params.hpp"
#include "cuda/device/hopper/rows.cuh"
#include "cuda/device/packed_rows.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda {

template <BackwardConfig Config>
struct Slot {
  i64 number;
  int head;  ///< Counted through the whole batch.
  int first_query, end_query;
  bool exists;  ///< The host launches as many blocks as ragged sequences could need.

  FOVEAL_DEVICE explicit Slot(const SlotParams& params) {
    const Divisor heads = params.output.heads;
    const int own_head = int(blockIdx.x) % heads, block = int(blockIdx.x) / heads;
    const int entry = find_sequence<Config.call.ragged>(params.table, kBlocks, block);
    const TiledSequence& sequence = params.table.at<Config.call.ragged>(entry);
    const int tile = block - sequence.before[kBlocks];
    number = sequence.first(kBlocks, heads.value(), own_head) + tile;
    head = sequence.batch * heads.value() + own_head;
    first_query = sequence.first_query + tile * Config.tile_queries();
    end_query = sequence.band.queries;
    exists = entry < params.table.count;
  }
};

/// A thread's four sums of one run of eight channels.
FOVEAL_DEVICE Vector<float, 4>* query_sums_of(const SlotArrays& slots, i64 slot) {
  const u32 thread = thread_index();
  return reinterpret_cast<Vector<float, 4>*>(slots.query_sums + slot * kQueryTileElements) +
         (thread / kWarpgroupThreads * 8 * kWarpgroupThreads + thread % kWarpgroupThreads);
}

/// A row that sees no key, or does not exist, gets a log-sum-exp of +inf, and so weights of 0.
template <BackwardConfig Config>
FOVEAL_DEVICE void start_slot(const SlotParams& params) {
  ptx::take_place_in_queue();
  constexpr int kWarps = kBackwardConsumerThreads / 32;
  if (Config.deterministic && blockIdx.x == 0 && threadIdx.x == 0)
    params.slots.turns[params.slots.count * kWarps] = 0;
  const Slot<Config> slot(params);
  if (!slot.exists) return;
  if (Config.deterministic && threadIdx.x < kWarps)
    params.slots.turns[slot.number * kWarps + threadIdx.x] = 0;

  constexpr int kLanes = Config.call.tile_dim() / 8,
                kRowsAtOnce = kBackwardConsumerThreads / kLanes;
  constexpr int kPasses = Config.tile_queries() / kRowsAtOnce;
  const int channel = threadIdx.x % kLanes * 8, first_row = threadIdx.x / kLanes;
  Channels<Config.call.input, 8> outputs[kPasses] = {}, gradients[kPasses] = {};
  FOVEAL_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int query = slot.first_query + first_row + pass * kRowsAtOnce;
    if (query >= slot.end_query || channel >= Config.call.value_dim) continue;
    const auto fetch = [&](const TensorView& tensor) {
      return load_channels<Config.call.input, 8>(tensor.head_start(slot.head) +
                                                 query * tensor.token_stride_bytes + 2 * channel);
    };
    outputs[pass] = fetch(params.output);
    gradients[pass] = fetch(params.output_gradient);
  }
  Vector<float, 4>* sums = query_sums_of(params.slots, slot.number);
  FOVEAL_UNROLL
  for (int run = 0; run < 8; ++run) sums[run * kWarpgroupThreads] = {};

  FOVEAL_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    float term = 0;
    FOVEAL_UNROLL
    for (int c = 0; c < 8; ++c) term = fmaf(outputs[pass][c], gradients[pass][c], term);
    u32 magnitudes = 0;
    FOVEAL_UNROLL
    for (const u32 pair : gradients[pass].pairs.items) magnitudes |= pair & 0x7FFF7FFF;
    FOVEAL_UNROLL
    for (int lanes = 1; lanes < kLanes; lanes *= 2) {
      term += __shfl_xor_sync(kAllLanes, term, lanes);
      if constexpr (Config.call.with_terms())
        magnitudes |= __shfl_xor_sync(kAllLanes, magnitudes, lanes);
    }
    if (channel != 8 * pass) continue;

    const int row = first_row + pass * kRowsAtOnce, query = slot.first_query + row;
    float lse = -infinity();
    if (query < slot.end_query) {
      const i64 index = i64(slot.head) * params.queries + query;
      const Divisor heads = params.output.heads;
      lse = params.lse[index];
      if (params.lse_gradient.present)
        term -= load<float>(params.lse_gradient.at(0, slot.head / heads, slot.head % heads, query));
      if (lse == -infinity()) term = 0;
      constexpr float kCoarseLse = 0x1p14F;  // From here on, its rounding moves weights by 0.1%.
      const bool huge = is_finite(lse) && fabsf(lse) >= kCoarseLse;
      if (Config.call.with_terms() && params.coarse && huge && (magnitudes != 0 || term != 0))
        *params.coarse = 1;
      if (params.plain_row_terms) params.plain_row_terms[index] = term;
    }
    float* terms = params.slots.row_terms + slot.number * (2 * Config.tile_queries());
    terms[row] = lse == -infinity() ? infinity() : __fmul_rz(lse, kLog2E);
    terms[Config.tile_queries() + row] = term;
  }
}

template <BackwardConfig Config>
FOVEAL_DEVICE void finish_slot(const SlotParams& params) {
  ptx::take_place_in_queue();
  const Slot<Config> slot(params);
  if (!slot.exists) return;
  const Vector<float, 4>* sums = query_sums_of(params.slots, slot.number);
  float elements[32];
  FOVEAL_UNROLL
  for (int run = 0; run < 8; ++run) {
    const Vector<float, 4> four = sums[run * kWarpgroupThreads];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) elements[4 * run + i] = four[i] * params.scale;
  }
  PackedRows<Config.gradient, 32> rows;
  rows.pack(elements);

  constexpr int kDim = Config.call.key_dim;
  constexpr bool kSideBySide = Config.tile_queries() == 64;
  const bool second = threadIdx.x >= kWarpgroupThreads;
  const TensorView& gradient = params.query_gradient;
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int query = slot.first_query + (second && !kSideBySide ? 64 : 0) + row_in_warpgroup(row);
    u8* token = gradient.head_start(slot.head) + query * gradient.token_stride_bytes;
    const bool exists = query < slot.end_query;
    if (second && kSideBySide) {
      rows.template write<larger(kDim - 64, 0)>(row, token + 64 * bytes_of(Config.gradient), exists,
                                                false);
    } else {
      rows.template write<smaller(kDim, 64)>(row, token, exists, false);
    }
  }
}

FOVEAL_DEVICE void clear(const ClearParams& params) {
  ptx::take_place_in_queue();
  for (i64 chunk = i64(blockIdx.x) * kClearThreads + threadIdx.x; chunk < params.chunks;
       chunk += i64(gridDim.x) * kClearThreads) {
    const i64 token = chunk / params.row_chunks;
    u8* row = params.tensor.head_start(int(token / params.tokens)) +
              token % params.tokens * params.tensor.token_stride_bytes;
    if (params.words) {
      store(row + chunk % params.row_chunks * 4, 0U);
    } else {
      store(row + chunk % params.row_chunks * 16, Vector<u32, 4>{});
    }
  }
}

}  // namespace foveal::cuda
