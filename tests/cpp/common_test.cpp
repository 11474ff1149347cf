// The headers that the GPU kernels share with the host, run here without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <vector>

#include "common/divisor.hpp"
#include "common/mask.hpp"
#include "common/tile_schedule.hpp"
#include "core/problem.hpp"
#include "cuda/device/operands.hpp"

namespace foveal {
namespace {

TEST(Divisor, AgreesWithDivisionAtEveryEdge) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 12, 132, 641, 65535, 65536, 65537, 1 << 30, kLargest}) {
    const int last_multiple = kLargest / value * value;
    for (const int number : {0, 1, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(number / Divisor(value), number / value) << number << " / " << value;
      EXPECT_EQ(number % Divisor(value), number % value) << number << " % " << value;
    }
  }
}

std::vector<Mask> small_masks() {
  std::vector<Mask> masks;
  for (int queries = 1; queries <= 12; ++queries) {
    for (int keys = 0; keys <= 12; ++keys) {
      for (const int diagonal : {0, keys - queries, keys})
        masks.push_back({queries, keys, diagonal});
    }
  }
  return masks;
}

/// Of the queries [first_query, end_query) and the keys [first_key, end_key).
int count_visible(const Mask& mask, int first_query, int end_query, int first_key, int end_key) {
  int count = 0;
  for (int query = first_query; query < end_query; ++query) {
    for (int key = first_key; key < end_key; ++key) {
      count += key < mask.keys && key <= query + mask.diagonal ? 1 : 0;
    }
  }
  return count;
}

TEST(Mask, SortsTilesIntoWholeCutAndDead) {
  constexpr int kRows = 3;
  constexpr int kKeys = 4;
  for (const Mask& mask : small_masks()) {
    for (int first = 0; first < mask.queries + kRows; first += kRows) {
      const KeyTiles tiles = mask.key_tiles(first, kRows, kKeys);
      const int end = std::min(first + kRows, mask.queries);
      for (int tile = 0; tile < 4; ++tile) {
        const int visible = count_visible(mask, first, end, tile * kKeys, (tile + 1) * kKeys);
        EXPECT_EQ(tile < tiles.end, visible > 0);
        EXPECT_EQ(tile < tiles.whole, visible > 0 && visible == (end - first) * kKeys);
      }
    }
  }
}

TEST(Mask, CountsItsPairs) {
  for (const Mask& mask : small_masks()) {
    EXPECT_EQ(visible_pairs(mask), count_visible(mask, 0, mask.queries, 0, mask.keys));
    EXPECT_EQ(mask.from_key(5).key_end(7), count_visible(mask, 7, 8, 5, mask.keys));
  }
}

template <class Visit>
void for_each_block(const TileSchedule& schedule, Visit visit) {
  for (int worker = 0; worker < schedule.workers(); ++worker) {
    ASSERT_TRUE(schedule.has_block(worker, 0));
    for (int round = 0; schedule.has_block(worker, round); ++round) {
      visit(worker, schedule.block(worker, round));
    }
  }
}

TEST(TileSchedule, DealsEveryBlockOnce) {
  for (const int heads : {1, 5, 64}) {
    for (const int queries : {1, 192, 193, 5000}) {
      for (const int group_heads : {1, 3, 64}) {
        std::multiset<std::pair<int, int>> dealt;
        std::multiset<std::pair<int, int>> expected;
        for_each_block(
            TileSchedule(heads, queries, 192, group_heads, 132),
            [&](int, QueryBlock block) { dealt.emplace(block.head, block.first_query); });
        for (int head = 0; head < heads; ++head) {
          for (int first = 0; first < queries; first += 192) expected.emplace(head, first);
        }
        EXPECT_EQ(dealt, expected);
      }
    }
  }
}

TEST(TileSchedule, EvensOutCausalWork) {
  const Mask mask{8192, 8192, 0};
  std::vector<double> tiles(132);
  for_each_block(TileSchedule(64, mask.queries, 192, 24, 132), [&](int worker, QueryBlock block) {
    tiles[worker] += mask.key_tiles(block.first_query, 192, 128).end;
  });
  EXPECT_LT(std::ranges::max(tiles), 1.03 * std::reduce(tiles.begin(), tiles.end()) / 132);
}

TEST(Operands, SwizzlePermutesChunksWithinARow) {
  EXPECT_EQ(cuda::swizzled<128>(0, 37), 37);
  EXPECT_EQ(cuda::swizzled<128>(11, 37), 11 * 128 + (2 ^ 3) * 16 + 5);
  EXPECT_EQ(cuda::swizzled<64>(7, 37), 7 * 64 + (2 ^ 3) * 16 + 5);
}

TEST(Operands, KeysAreInTheOrderOfAnAccumulator) {
  const std::array expected{0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  for (int position = 0; position < 16; ++position) {
    EXPECT_EQ(cuda::operand_key(position), expected.at(position));
  }
}

}  // namespace
}  // namespace foveal
