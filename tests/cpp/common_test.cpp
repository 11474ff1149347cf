// The headers that the GPU kernels share with the host, run here without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>
#include <vector>

#include "common/divisor.hpp"
#include "common/mask.hpp"
#include "common/sequences.hpp"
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

std::vector<Band> small_bands() {
  std::vector<Band> bands;
  for (const i64 left : {Band::kUnbounded, 0LL, 5LL}) {
    for (const i64 right : {Band::kUnbounded, 0LL, 2LL}) {
      bands.push_back({true, 0, left, right});
      for (const i64 shift : {-20, -3, 0, 7, 20}) bands.push_back({false, shift, left, right});
    }
  }
  return bands;
}

std::vector<Mask> small_masks() {
  std::vector<Mask> masks;
  for (const Band& band : small_bands()) {
    for (int queries = 1; queries <= 12; ++queries) {
      for (int keys = 0; keys <= 12; ++keys)
        masks.push_back(Sequences{.band = band}.of_lengths(queries, keys).mask);
    }
  }
  return masks;
}

/// Of the queries [first_query, end_query) and the keys [first_key, end_key).
int count_visible(const Mask& mask, int first_query, int end_query, int first_key, int end_key) {
  int count = 0;
  for (int query = first_query; query < end_query; ++query) {
    for (int key = first_key; key < end_key; ++key) {
      count += key < mask.keys && key >= query + mask.floor && key <= query + mask.diagonal ? 1 : 0;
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
        const bool visited = tile >= tiles.begin && tile < tiles.end;
        EXPECT_TRUE(visited || visible == 0);
        EXPECT_TRUE(!visited || visible > 0 || mask.is_blind(end - 1));
        EXPECT_EQ(visited && !tiles.is_cut(tile), visible > 0 && visible == (end - first) * kKeys);
      }
    }
  }
}

TEST(Mask, CountsItsPairs) {
  for (const Mask& mask : small_masks()) {
    EXPECT_EQ(visible_pairs(mask), count_visible(mask, 0, mask.queries, 0, mask.keys));
    const Mask later = mask.from_key(5);
    EXPECT_EQ(later.key_end(7) - later.key_begin(7), count_visible(mask, 7, 8, 5, mask.keys));
  }
}

TEST(Sequences, EachQueryReachesItsBand) {
  for (const Band& band : small_bands()) {
    for (const auto& [queries, keys] : {std::pair{9, 4}, std::pair{4, 30}}) {
      const Sequences sequences{.count = 1, .queries = queries, .keys = keys, .band = band};
      for (int query = 0; query < queries; ++query) {
        const QueryReach reach = sequences.reach_of(0, query);
        const i64 level = query + (band.from_end ? keys - queries : band.shift);
        EXPECT_EQ(reach.level_key, level);
        for (int key = 0; key < keys; ++key) {
          EXPECT_EQ(key >= reach.key_begin && key < reach.key_end,
                    key >= level - band.left && key <= level + band.right);
        }
      }
    }
  }
}

TEST(Sequences, GarbageOffsetsStayInsideTheTensors) {
  constexpr i64 kHuge = std::numeric_limits<i64>::max();
  std::array<i64, 7> garbage{5, -kHuge, 1LL << 32, 3, kHuge, 9, -1};
  const ElementView view{reinterpret_cast<u8*>(garbage.data()), {0, 0, 0, 8}, DType::int64, true};
  for (const Band& band : small_bands()) {
    const Sequences sequences{6, 10, 7, band, view, view, view};
    for (int query = 0; query < 10; ++query) {
      const QueryReach reach = sequences.reach_of(0, query);
      EXPECT_LT(reach.sequence, 6);
      EXPECT_TRUE(0 <= reach.key_begin && reach.key_begin <= reach.key_end && reach.key_end <= 7);
    }
  }
}

TEST(Elements, EveryFloat16SurvivesARoundTripAndTiesGoToEven) {
  for (u32 code = 0; code < 0x7C00; ++code) {
    ASSERT_EQ(encode_float16(decode_float16(code)), code);
    ASSERT_EQ(encode_float16(-decode_float16(code)), code | 0x8000);
    const float next = code == 0x7BFF ? 65536 : decode_float16(code + 1);
    ASSERT_EQ(encode_float16((decode_float16(code) + next) / 2), code + code % 2);
  }
  EXPECT_EQ(decode_float16(0x3C00), 1);
  EXPECT_EQ(decode_float16(1), 0x1p-24F);
  EXPECT_EQ(decode_e4m3(0x7E), 448);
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

TEST(TileSchedule, DealsEveryUnitOnce) {
  for (const int heads : {1, 5, 44, 45, 66, 67, 132, 180}) {
    for (const int queries : {1, 192, 193, 1000, 5000}) {
      for (const int tail_heads : {TileSchedule::kAlike, 1, 3, 64}) {
        std::multiset<std::pair<int, int>> dealt;
        std::multiset<std::pair<int, int>> expected;
        for_each_block(TileSchedule(heads, queries, 3, 64, tail_heads, 132),
                       [&](int, QueryBlock block) {
                         for (int first = 0; first < block.queries; first += 64)
                           dealt.emplace(block.head, block.first_query + first);
                       });
        for (int head = 0; head < heads; ++head) {
          for (int first = 0; first < round_up(queries, 192); first += 64)
            expected.emplace(head, first);
        }
        EXPECT_EQ(dealt, expected);
      }
    }
  }
}

TEST(TileSchedule, SpreadsAThinLastRound) {
  std::vector<int> queries(132);
  for_each_block(TileSchedule(20, 4096, 3, 64, TileSchedule::kAlike, 132),
                 [&](int worker, QueryBlock block) { queries[worker] += block.queries; });
  EXPECT_EQ(std::ranges::max(queries), 3 * 192 + 64);
}

TEST(TileSchedule, SharesOutTheShortLastBlocksOfHeads) {
  for (const int length : {256, 512, 640, 1024, 1280}) {
    const int workers = workers_for_alike_blocks(512, length, 3, 64, 132);
    std::vector<int> queries(132);
    for_each_block(TileSchedule(512, length, 3, 64, TileSchedule::kAlike, workers),
                   [&](int worker, QueryBlock block) {
                     queries[worker] += std::clamp(length - block.first_query, 0, block.queries);
                   });
    EXPECT_LE(std::ranges::max(queries), 512 * length / 132 + 3 * 192 / 2) << length;
  }
}

// At some lengths a head has about as many blocks as there are workers, or half or twice as many.
TEST(TileSchedule, EvensOutCausalWorkAtEveryLength) {
  for (const int heads : {16, 31, 32, 40, 128}) {
    for (const int units : {2, 3}) {
      for (int length = 8000; length < 70000; length += 700) {
        const Mask mask{length, length, 0};
        std::vector<double> tiles(132);
        for_each_block(TileSchedule(heads, length, units, 64, 1, 132),
                       [&](int worker, QueryBlock block) {
                         tiles[worker] += mask.key_tiles(block.first_query, block.queries, 128).end;
                       });
        EXPECT_LT(std::ranges::max(tiles), 1.05 * std::reduce(tiles.begin(), tiles.end()) / 132)
            << heads << " heads of " << length << " in blocks of " << units;
      }
    }
  }
}

TEST(Operands, SwizzlePermutesChunksWithinARow) {
  EXPECT_EQ(cuda::swizzled<128>(0, 37), 37);
  EXPECT_EQ(cuda::swizzled<128>(11, 37), 11 * 128 + (2 ^ 3) * 16 + 5);
  EXPECT_EQ(cuda::swizzled<64>(7, 37), 7 * 64 + (2 ^ 3) * 16 + 5);
}

TEST(Operands, KeysAreInTheOrderOfAnAccumulator) {
  const std::array expected{0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  for (int position = 0; position < 16; ++position) {
    EXPECT_EQ(operand_key(position), expected.at(position));
  }
}

}  // namespace
}  // namespace foveal
