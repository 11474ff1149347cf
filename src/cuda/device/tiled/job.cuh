// A block of queries of one head and one sequence, and all that the loop asks about it. The two
// kinds have one interface. Neither keeps its answers in registers, which the loop cannot spare.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/tiled/params.hpp"

namespace foveal::cuda {

/// Of sequences that the host knows, so that all follows from the parameters.
struct FixedJob {
  const ForwardParams* params;
  QueryBlock place;

  FOVEAL_DEVICE QueryBlock block() const { return place; }
  /// Counted through the whole batch.
  FOVEAL_DEVICE int key_head() const { return place.head / params->group_size; }
  /// The same, but counted through all sequences: whose means and scales apply.
  FOVEAL_DEVICE int quantized_head() const { return key_head(); }
  FOVEAL_DEVICE int first_slot() const { return key_head() * params->table.alike.sizes[kTiles]; }
  // These are as in TiledSequence.
  FOVEAL_DEVICE int index() const { return place.head / params->query.heads; }
  FOVEAL_DEVICE int first_key() const { return params->table.alike.first_key; }
  FOVEAL_DEVICE i64 level_key() const { return params->table.alike.level_key; }
  FOVEAL_DEVICE Mask band() const { return params->table.alike.band; }
};

/// What describe_job() found out, in shared memory.
struct alignas(16) JobRecord {
  Mask band;
  QueryBlock block;  ///< Has no queries once the work has run out.
  int key_head, quantized_head, first_slot, index, first_key;
  int first_seen, mask_slice;
  i64 level_key;
};

struct ScoutedJob {
  const JobRecord* record;

  FOVEAL_DEVICE QueryBlock block() const { return record->block; }
  FOVEAL_DEVICE int key_head() const { return record->key_head; }
  FOVEAL_DEVICE int quantized_head() const { return record->quantized_head; }
  FOVEAL_DEVICE int first_slot() const { return record->first_slot; }
  FOVEAL_DEVICE int index() const { return record->index; }
  FOVEAL_DEVICE int first_key() const { return record->first_key; }
  FOVEAL_DEVICE i64 level_key() const { return record->level_key; }
  FOVEAL_DEVICE Mask band() const { return record->band; }
};

template <ForwardConfig Config>
using Job = Select<Config.scouted(), ScoutedJob, FixedJob>;

/// Of the first key of a tile, in the caller's tensor.
struct TokenPlace {
  int batch, head, token;
};

template <class Job>
FOVEAL_DEVICE TokenPlace place_of(const ForwardParams& params, const Job& job, int tile) {
  const int head = job.key_head();
  return {head / params.key_heads, head % params.key_heads, job.first_key() + tile * kTileKeys};
}

/// In an 8-bit operand.
template <bool Staged, class Job>
FOVEAL_DEVICE HeadPlace head_place(const ForwardParams& params, StagedStrides strides,
                                   const Job& job) {
  if constexpr (Staged) {
    const int head = job.key_head();
    return HeadPlace::staged(strides, head / params.key_heads, head % params.key_heads,
                             job.first_key());
  } else {
    return {0, job.quantized_head(), job.first_slot()};
  }
}

/// Without a left edge, the compiler drops all work on one.
template <ForwardConfig Config>
FOVEAL_DEVICE Mask band_of(const Job<Config>& job) {
  Mask band = job.band();
  if constexpr (!Config.sliding) band.floor = Mask::kNoFloor;
  return band;
}

}  // namespace foveal::cuda
