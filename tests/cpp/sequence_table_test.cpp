// How the tiled GPU kernels number their work, and the room that the host leaves for it.
#include "common/sequence_table.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "core/features.hpp"
#include "cuda/ops/survey.hpp"
#include "problems.hpp"

namespace foveal {
namespace {

TEST(TiledSequence, ShowsEachQueryTheSameKeysOnAnyGrid) {
  const Sequences sequences{.queries = 900, .keys = 900, .band = {true, 0, 150, 20}};
  for (const bool on_grid : {false, true}) {
    const Sequence packed = sequences.between(0, 70, 300, 333, 890);
    const TiledSequence tiled = TiledSequence::of(packed, 0, {192, on_grid});
    EXPECT_EQ(tiled.first_key % 128 == 0, on_grid);
    for (int query = 70; query < 300; ++query) {
      const int level = query - 300 + 890;
      EXPECT_EQ(tiled.first_key + tiled.level_key + query, level);
      EXPECT_EQ(tiled.first_key + tiled.band.key_begin(query), level - 150);
      EXPECT_EQ(tiled.first_key + tiled.band.key_end(query), std::min(level + 21, 890));
    }
  }
}

TEST(SequenceBounds, HoldForAnyOffsets) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int tokens = 1 + below(trial % 2 == 0 ? 300 : 40000);
    const int count = below(trial % 3 == 0 ? 400 : 6);
    AttentionProblem problem =
        problem_of(contiguous({1, 1, tokens, 64}, DType::bfloat16), tokens, Precision::fast);
    problem.extras.query_offsets = contiguous({1, 1, 1, count + 1}, DType::int32);
    if (below(2) == 0) problem.extras.mask = contiguous({1, 1, 1, tokens}, DType::boolean);
    const auto bounds = cuda::SequenceBounds::of(problem, 192);

    std::vector<int> offsets(count + 1);
    std::ranges::generate(offsets, [&] { return below(tokens + 1); });
    std::ranges::sort(offsets);
    std::array<int64_t, kUnits> used{ceil_div(offsets[0], 192) +
                                     ceil_div(tokens - offsets[count], 192)};
    for (int i = 0; i < count; ++i) {
      const Sequence sequence =
          sequences_of(problem).between(i, offsets[i], offsets[i + 1], offsets[i], offsets[i + 1]);
      const TiledSequence tiled = TiledSequence::of(sequence, i, {192, bounds.with_seen});
      for (int unit = 0; unit < kUnits; ++unit) used.at(unit) += tiled.sizes[unit];
    }
    for (int unit = 0; unit < kUnits; ++unit)
      ASSERT_LE(used.at(unit), bounds.most.at(unit)) << trial;
  }
}

TEST(LongestFirst, TakesEveryBlockOnceAndEndsOnAFirstBlock) {
  for (const int group_heads : {1, 3, 7, 8}) {
    std::set<std::pair<int, int>> taken;
    for (int place = 0; place < 7 * 5; ++place) {
      const auto [head, block] = longest_first(place, 7, 5, group_heads);
      EXPECT_TRUE(head >= 0 && head < 7 && block >= 0 && block < 5);
      taken.emplace(head, block);
    }
    EXPECT_EQ(taken.size(), 7 * 5);
    EXPECT_EQ(longest_first(0, 7, 5, group_heads).block, 4);
    EXPECT_EQ(longest_first(7 * 5 - 1, 7, 5, group_heads).block, 0);
  }
}

}  // namespace
}  // namespace foveal
