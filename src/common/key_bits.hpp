// A bit for each key of a tile, in the order in which tensor cores deal the keys out to threads.
#pragma once

#include "common/portability.hpp"

namespace foveal {

/// Word w has the keys 2w and 2w + 1 of every eight, in rising order.
struct alignas(16) KeyBits {
  static constexpr int kKeys = 128;
  static constexpr int kWords = 4;
  static constexpr u32 kAll = 0xFFFFFFFF;

  u32 words[kWords];

  static FOVEAL_INLINE constexpr int key_at(int word, int bit) {
    return bit / 2 * 8 + 2 * word + bit % 2;
  }
  static FOVEAL_INLINE constexpr int word_of(int key) { return int(u32(key) % 8 / 2); }
  static FOVEAL_INLINE constexpr int bit_of(int key) {
    return int(u32(key) / 8 * 2 + u32(key) % 2);
  }

  /// One word of the keys before `end`, which may lie outside the tile.
  static FOVEAL_INLINE constexpr u32 word_below(int word, int end) {
    const auto keys = u32(larger(0, smaller(end - 2 * word, kKeys)));
    return u32((u64(1) << (keys / 8 * 2 + smaller(keys % 8, 2U))) - 1);
  }
  static FOVEAL_INLINE constexpr u32 word_between(int word, int begin, int end) {
    return word_below(word, end) & ~word_below(word, begin);
  }

  static FOVEAL_INLINE constexpr KeyBits below(int end) {
    return {word_below(0, end), word_below(1, end), word_below(2, end), word_below(3, end)};
  }

  [[nodiscard]] FOVEAL_INLINE constexpr bool has(int key) const {
    return (words[word_of(key)] >> bit_of(key) & 1) != 0;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool any() const {
    return (words[0] | words[1] | words[2] | words[3]) != 0;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool all() const {
    return (words[0] & words[1] & words[2] & words[3]) == kAll;
  }
};

/// The key at a position of a 16-key run of V. A thread holds the scores of keys 2t, 2t+1, 2t+8
/// and 2t+9, but an 8-bit product takes positions 4t to 4t+3 from it. Reordering V saves a shuffle.
FOVEAL_INLINE constexpr int operand_key(int position) {
  return position / 4 * 2 + position % 2 + position % 4 / 2 * 8;
}

}  // namespace foveal
