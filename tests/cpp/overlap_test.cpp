#include "core/overlap.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace foveal {
namespace {

std::multiset<int64_t> offsets_of(const TensorDesc& tensor, int64_t start) {
  std::multiset<int64_t> offsets{start};
  for (size_t axis = 0; axis < 4; ++axis) {
    std::multiset<int64_t> wider;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < tensor.shape[axis]; ++i)
        wider.insert(offset + i * tensor.strides[axis]);
    }
    offsets = wider;
  }
  return offsets;
}

TEST(Overlap, AgreesWithListingEveryElement) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a test should repeat.
  const auto up_to = [&](int most) { return static_cast<int64_t>(random() % (most + 1)); };
  const auto draw = [&] {
    return TensorDesc{.shape = {1 + up_to(1), 1 + up_to(2), 1 + up_to(2), up_to(3)},
                      .strides = {up_to(90), up_to(40), up_to(15), up_to(3)}};
  };
  const std::array<uint16_t, 64> memory{};
  int overlapping = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorDesc a = draw();
    const TensorDesc b = draw();
    const int64_t a_start = up_to(63);
    const int64_t b_start = up_to(63);
    const auto in_a = offsets_of(a, a_start);
    const bool shared = std::ranges::any_of(offsets_of(b, b_start),
                                            [&](int64_t offset) { return in_a.contains(offset); });
    ASSERT_EQ(may_overlap(a, memory.data() + a_start, b, memory.data() + b_start), shared);
    if (std::ranges::adjacent_find(in_a) != in_a.end()) {
      ASSERT_TRUE(may_overlap_itself(a));
    }
    overlapping += shared ? 1 : 0;
  }
  EXPECT_GT(overlapping, 500);
}

TEST(Overlap, SlicesOfALongFusedProjectionAreApart) {
  constexpr int64_t kWidth = int64_t{56} * 128;
  const TensorDesc slice{.shape = {2, 56, 200064, 128},
                         .strides = {3 * kWidth * 200064, 128, 3 * kWidth, 1}};
  const std::array<uint16_t, kWidth + 1> memory{};
  EXPECT_FALSE(may_overlap(slice, memory.data(), slice, memory.data() + kWidth));
  EXPECT_TRUE(may_overlap(slice, memory.data(), slice, memory.data() + kWidth - 1));
  EXPECT_FALSE(may_overlap_itself(slice));
}

}  // namespace
}  // namespace foveal
