// What a mask does to each tile of scores. It depends on the mask alone, so it can be reused.
#pragma once

#include "common/divisor.hpp"
#include "common/elements.hpp"
#include "common/key_bits.hpp"

namespace foveal {

/// Of some scores. The covers of several tiles combine by OR.
struct TileCover {
  static constexpr u8 kShows = 1;   ///< Some score is not hidden.
  static constexpr u8 kAlters = 2;  ///< Some score is hidden or changed.
  static constexpr u8 kMixed = kShows | kAlters;

  static FOVEAL_INLINE u8 of(DType dtype, const u8* element) {
    if (dtype == DType::boolean) return *element != 0 ? kShows : kAlters;
    if (dtype == DType::float32) return of_bits<u32>(element, 0xFF800000);
    return of_bits<u16>(element, dtype == DType::float16 ? 0xFC00 : 0xFF80);
  }

 private:
  template <class Bits>
  static FOVEAL_INLINE u8 of_bits(const u8* element, Bits minus_infinity) {
    const Bits bits = *reinterpret_cast<const Bits*>(element);
    const bool is_zero = Bits(bits << 1) == 0;
    return u8((bits != minus_infinity ? kShows : 0) | (is_zero ? 0 : kAlters));
  }
};

/// Tiles lie on the tensors' own grid. Past the mask's end, its last row and column repeat. Along
/// an axis on which it broadcasts there is one entry, which serves every index.
struct MaskSummary {
  static constexpr int kTileQueries = 64;
  static constexpr int kTileKeys = KeyBits::kKeys;

  u8* data = nullptr;          ///< Aligned to 16 bytes. The bits, then the covers.
  int batches = 0, heads = 0;  ///< These four are the mask's extents.
  int rows = 0, columns = 0;
  Divisor block_queries, block_keys;  ///< The scores that one mask element covers.
  int query_tiles = 0, key_tiles = 0;
  bool with_bits = false;  ///< Whether it has each row of a boolean mask as well.

  [[nodiscard]] FOVEAL_INLINE constexpr i64 tiles() const {
    return i64(batches) * heads * query_tiles * key_tiles;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr i64 bit_bytes() const {
    return with_bits ? i64(batches) * heads * key_tiles * rows * i64(sizeof(KeyBits)) : 0;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr i64 bytes() const { return bit_bytes() + tiles(); }

  /// The number of the mask's matrix for a batch item and a query head.
  [[nodiscard]] FOVEAL_INLINE constexpr int slice(int batch, int head) const {
    return smaller(batch, batches - 1) * heads + smaller(head, heads - 1);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int row_of(int query) const {
    return smaller(query / block_queries, rows - 1);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int column_of(int key) const {
    return smaller(key / block_keys, columns - 1);
  }

  /// [slice][query tile][key tile]
  [[nodiscard]] FOVEAL_INLINE u8& cover(int slice, int query_tile, int key_tile) const {
    const i64 line = i64(slice) * query_tiles + smaller(query_tile, query_tiles - 1);
    return data[bit_bytes() + line * key_tiles + smaller(key_tile, key_tiles - 1)];
  }

  /// [slice][key tile][row]
  [[nodiscard]] FOVEAL_INLINE KeyBits& bits(int slice, int row, int key_tile) const {
    const i64 line = i64(slice) * key_tiles + smaller(key_tile, key_tiles - 1);
    return reinterpret_cast<KeyBits*>(data)[line * rows + row];
  }
};

/// One of a summary's tiles(), and the rows of the mask that it meets.
struct SummaryTile {
  int slice, query_tile, key_tile;
  int first_row, last_row;
  int first_own_row;  ///< The rows before it begin in an earlier tile, which writes their bits.

  FOVEAL_INLINE constexpr SummaryTile(const MaskSummary& summary, i64 index)
      : slice(int(index / summary.key_tiles / summary.query_tiles)),
        query_tile(int(index / summary.key_tiles % summary.query_tiles)),
        key_tile(int(index % summary.key_tiles)),
        first_row(summary.row_of(query_tile * MaskSummary::kTileQueries)),
        last_row(summary.row_of((query_tile + 1) * MaskSummary::kTileQueries - 1)),
        first_own_row(
            query_tile == 0 ? 0 : summary.row_of(query_tile * MaskSummary::kTileQueries - 1) + 1) {}

  [[nodiscard]] FOVEAL_INLINE const u8* row_start(const MaskSummary& summary,
                                                  const ElementView& mask, int row) const {
    return mask.at(slice / summary.heads, slice % summary.heads, row, 0);
  }
};

/// One element of the mask at a time.
FOVEAL_INLINE void summarize_tile(const MaskSummary& summary, const ElementView& mask, i64 index) {
  const SummaryTile tile(summary, index);
  const int first_key = tile.key_tile * MaskSummary::kTileKeys;
  const int first_column = summary.column_of(first_key);
  const int last_column = summary.column_of(first_key + MaskSummary::kTileKeys - 1);
  u8 cover = 0;
  for (int row = tile.first_row; row <= tile.last_row; ++row) {
    if (cover == TileCover::kMixed && !summary.with_bits) break;
    const u8* elements = tile.row_start(summary, mask, row);
    KeyBits bits{};
    for (int column = first_column; column <= last_column; ++column) {
      const u8 own = TileCover::of(mask.dtype, elements + column * mask.stride_bytes[3]);
      cover |= own;
      if (!summary.with_bits || own != TileCover::kShows) continue;
      if (first_column == last_column) {
        bits = KeyBits::below(KeyBits::kKeys);
        break;
      }
      const int begin = column * summary.block_keys.value() - first_key;
      const int end = column == last_column ? KeyBits::kKeys : begin + summary.block_keys.value();
      for (int word = 0; word < KeyBits::kWords; ++word) {
        bits.words[word] |= KeyBits::word_between(word, begin, end);
      }
    }
    if (summary.with_bits && row >= tile.first_own_row) {
      summary.bits(tile.slice, row, tile.key_tile) = bits;
    }
  }
  summary.cover(tile.slice, tile.query_tile, tile.key_tile) = cover;
}

}  // namespace foveal
