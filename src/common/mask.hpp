// Which keys each query sees by its position alone. Every back end walks its tiles by this header.
#pragma once

#include "common/portability.hpp"

namespace foveal {

/// The key tiles that a block of queries must visit: [begin, end). Those in [first_whole, whole)
/// need no masking.
struct KeyTiles {
  int begin;
  int first_whole;
  int whole;
  int end;

  [[nodiscard]] FOVEAL_INLINE constexpr bool is_cut(int tile) const {
    return tile < first_whole || tile >= whole;
  }
};

/// Query i sees key j if j < keys and i + floor <= j <= i + diagonal.
struct Mask {
  static constexpr int kNoFloor = -(1 << 30);

  int queries;
  int keys;  ///< Keys that no query sees are left out, so they enter no mean and no scale.
  int diagonal;
  int floor = kNoFloor;

  /// A query sees the keys [key_begin, key_end).
  [[nodiscard]] FOVEAL_INLINE constexpr int key_end(int query) const {
    return larger(0, smaller(keys, query + diagonal + 1));
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int key_begin(int query) const {
    return floor == kNoFloor ? 0 : larger(0, smaller(key_end(query), query + floor));
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool is_blind(int query) const {
    return key_begin(query) == key_end(query);
  }

  /// Whether some query does not see the first key although it sees a later one.
  [[nodiscard]] FOVEAL_INLINE constexpr bool slides() const { return queries - 1 + floor > 0; }

  /// The same mask with keys counted from `first_key`.
  [[nodiscard]] FOVEAL_INLINE constexpr Mask from_key(int first_key) const {
    return {queries, keys - first_key, diagonal - first_key, floor - first_key};
  }

  /// Rows from `queries` on are padding and need no tile.
  [[nodiscard]] FOVEAL_INLINE constexpr KeyTiles key_tiles(int first_query, int query_count,
                                                           int tile_keys) const {
    const int last_query = smaller(first_query + query_count, queries) - 1;
    const int any = first_query < queries ? 1 : 0;
    return {key_begin(first_query) / tile_keys, ceil_div(key_begin(last_query), tile_keys),
            any * (key_end(first_query) / tile_keys),
            any * ceil_div(key_end(last_query), tile_keys)};
  }
};

}  // namespace foveal
