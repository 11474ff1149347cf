// Reads a mask's summary, whose tiles lie on the tensors' grid and not on a sequence's.
#pragma once

#include "cpu/tiled/term_tensor.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// What the summary, if the call has one, knows of the scores of one sequence.
class MaskCovers {
 public:
  /// The covers of one row of tiles.
  using Line = const u8*;

  MaskCovers(const Call& call, const Sequence& sequence)
      : summary_(call.mask_summary), sequence_(sequence) {}

  [[nodiscard]] bool present() const { return summary_.data != nullptr; }

  [[nodiscard]] Line line(i64 head, int query) const {
    const int slice = summary_.slice(static_cast<int>(sequence_.batch), static_cast<int>(head));
    return &summary_.cover(slice, (sequence_.first_query + query) / MaskSummary::kTileQueries, 0);
  }

  /// The first query of the same row of tiles. It may be negative.
  [[nodiscard]] int first_alike(int query) const {
    return query - (sequence_.first_query + query) % MaskSummary::kTileQueries;
  }

  /// The TileCover of all tiles that the keys meet. Those hold other scores too, so a mixed one
  /// says nothing of these.
  [[nodiscard]] FOVEAL_INLINE u8 cover(const Line* lines, int line_count, KeyRange keys) const {
    static_assert(kTileKeys <= MaskSummary::kTileKeys, "A range may meet only two tiles");
    const int first = tile_of(keys.first);
    const int last = tile_of(keys.first + keys.count - 1);
    u8 cover = 0;
    for (int i = 0; i < line_count; ++i) cover |= lines[i][first] | lines[i][last];
    return cover;
  }

 private:
  [[nodiscard]] int tile_of(int key) const {
    return smaller((sequence_.first_key + key) / MaskSummary::kTileKeys, summary_.key_tiles - 1);
  }

  const MaskSummary& summary_;
  const Sequence& sequence_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
