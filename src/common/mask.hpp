// Which keys each query sees. Every back end walks its tiles by this header.
#pragma once

#include "common/portability.hpp"

namespace foveal {

/// The key tiles that a block of queries must visit: [0, end), of which [0, whole) need no masking.
struct KeyTiles {
  int whole;
  int end;
};

/// Query i sees key j if j < keys and j <= i + diagonal.
struct Mask {
  int queries;
  int keys;  ///< Keys that no query sees are left out, so they enter no mean and no scale.
  int diagonal;

  /// One past the last key that the query sees.
  [[nodiscard]] FOVEAL_INLINE constexpr int key_end(int query) const {
    return larger(0, smaller(keys, query + diagonal + 1));
  }

  /// The same mask with keys counted from `first_key`.
  [[nodiscard]] FOVEAL_INLINE constexpr Mask from_key(int first_key) const {
    return {queries, keys - first_key, diagonal - first_key};
  }

  /// Rows from `queries` on are padding and need no tile.
  [[nodiscard]] FOVEAL_INLINE constexpr KeyTiles key_tiles(int first_query, int query_count,
                                                           int tile_keys) const {
    const int last_query = smaller(first_query + query_count, queries) - 1;
    const int any = first_query < queries ? 1 : 0;
    return {any * (key_end(first_query) / tile_keys),
            any * ceil_div(key_end(last_query), tile_keys)};
  }
};

}  // namespace foveal
