// From a position in the line of blocks to its head, its sequence and its queries.
#pragma once

#include "cuda/device/find_sequence.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/tiled/job.cuh"

namespace foveal::cuda {

/// Says whether there is a block at this position. One warp calls this, and its first lane
/// writes the record.
template <ForwardConfig Config>
FOVEAL_DEVICE bool describe_job(const ForwardParams& params, JobRecord& record, int position) {
  const BlockLine& line = Config.ragged ? params.tickets->line : params.line;
  if (position >= line.positions()) {
    if (lane_index() == 0) record = {};
    return false;
  }
  const BlockLine::Piece piece = line.at(position);
  const int entry =
      find_sequence<Config.ragged>(params.table, kBlocks, piece.place / params.query.heads);
  if (lane_index() != 0) return true;

  const TiledSequence& sequence = params.table.at<Config.ragged>(entry);
  record.band = sequence.band;
  record.index = sequence.index;
  record.first_key = sequence.first_key;
  record.level_key = sequence.level_key;
  ptx::keep_order();
  const int heads = params.query.heads.value(), key_heads = params.key_heads.value();
  const int cached_heads = min(params.cached_keys / max(sequence.band.keys, 1), key_heads);
  const auto [head, block] =
      longest_first(piece.place - sequence.before[kBlocks] * heads, heads, sequence.sizes[kBlocks],
                    max(cached_heads * params.group_size.value(), 1));
  const int key_head = head / params.group_size;
  record.block = {sequence.batch * heads + head,
                  sequence.first_query + block * Config.block_queries() + piece.first_query,
                  piece.queries};
  record.key_head = sequence.batch * key_heads + key_head;
  record.quantized_head = entry * key_heads + key_head;
  record.first_slot = sequence.first(kTiles, key_heads, key_head);
  record.first_seen = params.seen.first(sequence, key_head);
  record.mask_slice = params.summary.slice(sequence.batch, head);
  return true;
}

}  // namespace foveal::cuda
