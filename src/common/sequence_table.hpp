// A call's sequences as the tiled GPU kernels see them, with their work numbered in one line.
#pragma once

#include "common/divisor.hpp"
#include "common/key_bits.hpp"
#include "common/sequences.hpp"

namespace foveal {

/// The kinds of work on one head: blocks of queries, tiles of keys, and spans of tiles that are
/// quantised together.
enum Unit { kBlocks, kTiles, kSpans, kUnits };

inline constexpr int kMaxSpans = 32;
inline constexpr int kMinSpanTiles = 2;

/// Each span reads the summaries of all spans of its head, so spans are few. They
/// depend on the length alone: a head's result is the same in any batch, on any GPU.
FOVEAL_INLINE constexpr int span_tiles(int tiles) {
  return larger(kMinSpanTiles, ceil_div(tiles, kMaxSpans));
}

struct Tiling {
  int block_queries;
  bool on_grid;  ///< Whether tiles of keys lie on the tensor's grid, as a mask's summary does.
};

struct TiledSequence {
  int index;  ///< In the caller's tables; -1 for packed tokens that belong to no sequence.
  int batch;
  int first_query;
  int first_key;     ///< Of the first tile.
  int foreign_keys;  ///< At the start of the first tile, before the sequence's own.
  Mask band;         ///< Counts queries as the tensor does, and keys from first_key.
  i64 level_key;     ///< Query i is level with key i + level_key, both counted as in `band`.
  int sizes[kUnits];
  int before[kUnits];  ///< The sizes of all earlier entries of the table.

  static FOVEAL_INLINE constexpr TiledSequence of(const Sequence& sequence, int index,
                                                  Tiling tiling) {
    const Mask& mask = sequence.mask;
    const int foreign = tiling.on_grid && mask.keys > 0 ? sequence.first_key % KeyBits::kKeys : 0;
    const int shift = foreign - sequence.first_query;
    const int tiles = ceil_div(foreign + mask.keys, KeyBits::kKeys);
    return {.index = index,
            .batch = int(sequence.batch),
            .first_query = sequence.first_query,
            .first_key = sequence.first_key - foreign,
            .foreign_keys = foreign,
            .band = {sequence.first_query + mask.queries, foreign + mask.keys,
                     mask.diagonal + shift, mask.floor + shift},
            .level_key = sequence.level_key + shift,
            .sizes = {ceil_div(mask.queries, tiling.block_queries), tiles,
                      ceil_div(tiles, span_tiles(tiles))},
            .before = {}};
  }

  /// The number of a head's first unit, in a line that has `heads` heads of every sequence.
  [[nodiscard]] FOVEAL_INLINE constexpr int first(Unit unit, int heads, int head) const {
    return before[unit] * heads + head * sizes[unit];
  }
};

/// Sequences that differ only in their batch item are not listed. Ragged ones are, by a kernel.
struct SequenceTable {
  int count;
  TiledSequence* entries;  ///< [count + 1]. The last has no work, and so gives the totals.
  TiledSequence alike;
  Divisor alike_sizes[kUnits];

  template <bool Ragged>
    requires Ragged
  [[nodiscard]] FOVEAL_INLINE const TiledSequence& at(int entry) const {
    return entries[entry];
  }

  template <bool Ragged>
  [[nodiscard]] FOVEAL_INLINE TiledSequence at(int entry) const {
    TiledSequence sequence = alike;
    sequence.index = sequence.batch = entry;
    sequence.before[kBlocks] = entry * alike.sizes[kBlocks];
    sequence.before[kTiles] = entry * alike.sizes[kTiles];
    sequence.before[kSpans] = entry * alike.sizes[kSpans];
    return sequence;
  }
};

/// Of the keys of each tile, those that some query of the sequence and the K/V head sees.
struct SeenKeys {
  KeyBits* bits;
  int heads;  ///< 1 if all K/V heads are alike.

  [[nodiscard]] FOVEAL_INLINE constexpr int first(const TiledSequence& sequence,
                                                  int key_head) const {
    return sequence.first(kTiles, heads, smaller(key_head, heads - 1));
  }
};

}  // namespace foveal
