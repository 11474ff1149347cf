// Writes the SequenceTable of a ragged call. One block does it, a batch of entries at a time.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/survey/params.hpp"

namespace foveal::cuda {

/// Packed tokens before the first sequence and after the last get an entry each.
FOVEAL_DEVICE int end_of_entry(const ElementView& offsets, int entry, int entries, int tokens) {
  return entry < entries - 1 ? clamped(offsets.integer(entry), 0, tokens) : tokens;
}

/// An offset counts as at least any earlier one, so sequences never overlap and their work stays
/// within what the host allowed for. In each batch those with most keys come first, so that the
/// attention kernel ends on its shortest blocks.
FOVEAL_DEVICE void list_sequences(const ListParams& params) {
  ptx::take_place_in_queue();
  using Pair = Vector<int, 2>;  // Of queries and keys.
  __shared__ Pair ends[kSurveyThreads];
  __shared__ Vector<int, 1 + kUnits> weights[kSurveyThreads];  // The keys, then the sizes.
  const Sequences& sequences = params.sequences;
  const int count = params.table.count, own = threadIdx.x;
  const bool share_keys = sequences.key_offsets.present;
  Pair reached{};
  TiledSequence last{};
  for (int first = 0; first < count; first += kSurveyThreads) {
    const int members = min(kSurveyThreads, count - first);
    int index = first + own;
    Pair begin{}, end{sequences.queries, sequences.keys};
    if (sequences.packed()) {
      ends[own] = {
          end_of_entry(sequences.query_offsets, index, count, sequences.queries),
          share_keys ? end_of_entry(sequences.key_offsets, index, count, sequences.keys) : 0};
      __syncthreads();
      for (int other = 0; other < members; ++other) {
        if (other == own) begin = reached;
        reached = {max(reached[0], ends[other][0]), max(reached[1], ends[other][1])};
        if (other == own) end = reached;
      }
      if (!share_keys) end[1] = sequences.keys;
      --index;
    }
    Sequence sequence{.first_query = begin[0], .mask = {end[0] - begin[0], 0, 0, 0}};
    if (index >= 0 && index < sequences.count) {
      sequence = sequences.between(index, begin[0], end[0], begin[1], end[1]);
    } else {
      index = -1;
    }
    TiledSequence entry = TiledSequence::of(sequence, index, params.tiling);
    weights[own] = {entry.band.keys, entry.sizes[0], entry.sizes[1], entry.sizes[2]};
    __syncthreads();

    int place = first;
    FOVEAL_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) entry.before[unit] = last.before[unit];
    for (int other = 0; other < members; ++other) {
      const auto weight = weights[other];
      const bool earlier =
          weight[0] > entry.band.keys || (weight[0] == entry.band.keys && other < own);
      place += earlier;
      FOVEAL_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        entry.before[unit] += earlier ? weight[1 + unit] : 0;
        last.before[unit] += weight[1 + unit];
      }
    }
    if (own < members) params.table.entries[place] = entry;
    __syncthreads();
  }
  if (own > 0) return;
  params.table.entries[count] = last;
  *params.tickets = {0,
                     BlockLine(last.before[kBlocks] * params.heads, params.block_units,
                               params.tiling.block_queries / params.block_units, params.workers)};
}

}  // namespace foveal::cuda
