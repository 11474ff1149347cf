// A mask's summary: its bits and covers, as a GPU makes them, and the public interface on a CPU.
#include "common/mask_summary.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/features.hpp"
#include "foveal/mask.hpp"
#include "problems.hpp"

namespace foveal {
namespace {

using testing::IsSubstring;
using Block = std::array<int64_t, 2>;

constexpr Device kGpu{DeviceKind::cuda, 0};
constexpr int kTileQueries = MaskSummary::kTileQueries;
constexpr int kTileKeys = MaskSummary::kTileKeys;

bool has(const KeyBits& bits, int key) {
  return (bits.words[KeyBits::word_of(key)] >> KeyBits::bit_of(key) & 1) != 0;
}

TEST(KeyBits, GivesEveryKeyItsOwnBitInRisingOrder) {
  for (int key = 0; key < KeyBits::kKeys; ++key) {
    const int word = KeyBits::word_of(key);
    const int bit = KeyBits::bit_of(key);
    ASSERT_TRUE(word >= 0 && word < KeyBits::kWords && bit >= 0 && bit < 32) << key;
    EXPECT_EQ(KeyBits::key_at(word, bit), key);
    EXPECT_TRUE(bit == 0 || KeyBits::key_at(word, bit - 1) < key) << key;
  }
}

TEST(KeyBits, HoldsAnyRangeEvenOneThatLeavesTheTile) {
  for (int begin = -10; begin < 140; ++begin) {
    for (int end = -10; end < 140; ++end) {
      KeyBits bits{};
      for (int word = 0; word < KeyBits::kWords; ++word) {
        bits.words[word] = KeyBits::word_between(word, begin, end);
      }
      int count = 0;
      for (int key = 0; key < KeyBits::kKeys; ++key) {
        ASSERT_EQ(has(bits, key), begin <= key && key < end) << begin << " " << end << " " << key;
        count += static_cast<int>(has(bits, key));
      }
      ASSERT_EQ(bits.any(), count > 0);
      ASSERT_EQ(bits.all(), count == KeyBits::kKeys);
    }
  }
}

/// A boolean mask and its summary with bits. Its matrices are random, nearly all true, nearly all
/// false and all false.
class Summarized {
 public:
  Summarized(const TensorDesc& mask, Block block) : mask_(mask), block_(block) {
    const int64_t matrix = mask.tokens() * mask.dim();
    std::mt19937 random(static_cast<unsigned>(matrix));
    for (int64_t i = 0; i < mask.batch() * mask.heads() * matrix; ++i) {
      const int64_t kind = i / matrix % 4;
      const bool rare = random() % 5000 == 0;
      const bool shows = kind == 0 ? random() % 2 == 0 : kind == 1 ? !rare : kind == 2 && rare;
      elements_.push_back(shows ? static_cast<u8>(1 + random() % 255) : 0);
    }
    summary_ = summary_of(mask, block);
    memory_.resize(ceil_div<size_t>(summary_.bytes(), sizeof(KeyBits)) + 1);
    summary_.data = reinterpret_cast<u8*>(memory_.data());
    std::fill_n(summary_.data, memory_.size() * sizeof(KeyBits), kUnwritten);
    for (i64 tile = 0; tile < summary_.tiles(); ++tile) {
      summarize_tile(summary_, element_view(mask, elements_.data()), tile);
    }
  }

  void check(int queries, int keys) const {
    ASSERT_TRUE(summary_.with_bits);
    EXPECT_EQ(summary_.data[summary_.bytes()], kUnwritten);
    for (int slice = 0; slice < mask_.batch() * mask_.heads(); ++slice) {
      for (int query_tile = 0; query_tile * kTileQueries < queries; ++query_tile) {
        for (int key_tile = 0; key_tile * kTileKeys < keys; ++key_tile) {
          ASSERT_NO_FATAL_FAILURE(check_tile(slice, query_tile, key_tile));
        }
      }
    }
  }

 private:
  static constexpr u8 kUnwritten = 0xA5;

  void check_tile(int matrix, int query_tile, int key_tile) const {
    const auto batch = static_cast<int>(matrix / mask_.heads());
    const auto head = static_cast<int>(matrix % mask_.heads());
    const int slice = summary_.slice(batch, head);
    u8 cover = 0;
    for (int query = query_tile * kTileQueries; query < (query_tile + 1) * kTileQueries; ++query) {
      const KeyBits& bits = summary_.bits(slice, summary_.row_of(query), key_tile);
      for (int key = 0; key < kTileKeys; ++key) {
        const bool expected = shows(batch, head, query, key_tile * kTileKeys + key);
        ASSERT_EQ(has(bits, key), expected) << "query " << query << ", key " << key;
        cover |= expected ? TileCover::kShows : TileCover::kAlters;
      }
    }
    ASSERT_EQ(summary_.cover(slice, query_tile, key_tile), cover) << query_tile << " " << key_tile;
  }

  [[nodiscard]] bool shows(int batch, int head, int query, int key) const {
    const int64_t row = std::min(query / block_[0], mask_.tokens() - 1);
    const int64_t column = std::min(key / block_[1], mask_.dim() - 1);
    const auto& strides = mask_.strides;
    return elements_.at(batch * strides[0] + head * strides[1] + row * strides[2] +
                        column * strides[3]) != 0;
  }

  TensorDesc mask_;
  Block block_;
  std::vector<u8> elements_;
  std::vector<KeyBits> memory_;
  MaskSummary summary_;
};

constexpr int kQueries = 203;
constexpr int kKeys = 397;

TensorDesc mask_in(Block block) {
  return contiguous(
      {2, 2, ceil_div<int64_t>(kQueries, block[0]), ceil_div<int64_t>(kKeys, block[1])},
      DType::boolean, kGpu);
}

TEST(SummarizeTile, AgreesWithEveryScoreForAnyBlock) {
  for (const int64_t queries : {1, 3, 63, 64, 65, 150, 1000}) {
    for (const int64_t keys : {1, 5, 17, 127, 128, 129, 300, 1000}) {
      SCOPED_TRACE(testing::Message() << queries << " by " << keys);
      Summarized(mask_in({queries, keys}), {queries, keys}).check(kQueries, kKeys);
    }
  }
}

TEST(SummarizeTile, ServesEveryIndexOfABroadcastAxis) {
  for (unsigned axes = 1; axes < 16; ++axes) {
    SCOPED_TRACE(axes);
    TensorDesc mask = mask_in({3, 7});
    for (size_t axis = 0; axis < 4; ++axis) {
      if ((axes >> axis & 1) != 0) mask.strides.at(axis) = 0;
    }
    Summarized(mask, {3, 7}).check(kQueries, kKeys);
  }
}

TEST(MaskSummaryFor, CountsCoversAndOnAGpuBits) {
  const auto elements = [](DType dtype, Device device) {
    return mask_summary_for(contiguous({2, 3, 130, 300}, dtype, device)).dim();
  };
  EXPECT_EQ(elements(DType::boolean, {}), 64 / 4);  // 6 matrices of 3 by 3 tiles, and padding.
  EXPECT_EQ(elements(DType::float16, kGpu), 64 / 4);
  EXPECT_EQ(elements(DType::boolean, kGpu), (6 * 130 * 3 * 16 + 64) / 4);
  EXPECT_TRUE(mask_summary_for(contiguous({2, 3, 130, 0}, DType::boolean)).empty());
}

TEST(MaskSummaryFor, RefusesWhatItCannotIndex) {
  const auto refusal = [](std::array<int64_t, 4> shape, Block block) {
    return message_of(ErrorCode::invalid_argument,
                      [&] { (void)mask_summary_for(contiguous(shape, DType::boolean), block); });
  };
  EXPECT_PRED_FORMAT2(IsSubstring, "too large", refusal({1, 1, 1, int64_t{1} << 32}, {1, 1}));
  EXPECT_PRED_FORMAT2(IsSubstring, "too large", refusal({1 << 16, 1 << 16, 1, 1}, {1, 1}));
  EXPECT_PRED_FORMAT2(IsSubstring, "too large", refusal({1 << 20, 1, 2, 2}, {1 << 29, 1 << 29}));
  EXPECT_PRED_FORMAT2(IsSubstring, "blocks are 0 by 1", refusal({1, 1, 2, 2}, {0, 1}));
}

/// One query, and an additive mask whose three tiles are plain, hidden and changed.
class SummarizeMask : public testing::Test {
 protected:
  static constexpr int kColumns = 3 * kTileKeys;

  SummarizeMask() {
    std::fill_n(terms_.begin() + kTileKeys, kTileKeys, -infinity());
    terms_.back() = 1;
    problem_.extras.mask = mask_;
    problem_.extras.mask_summary = summary_;
  }

  std::string summarize(void* address) {
    return message_of(ErrorCode::invalid_argument,
                      [&] { summarize_mask(mask_, terms_.data(), {1, 1}, summary_, address); });
  }

  [[nodiscard]] std::string plan() const {
    return message_of(ErrorCode::invalid_argument, [&] { (void)AttentionPlan(problem_); });
  }

  std::vector<float> terms_ = std::vector<float>(kColumns);
  TensorDesc mask_ = contiguous({1, 1, 1, kColumns}, DType::float32);
  TensorDesc summary_ = mask_summary_for(mask_);
  alignas(16) std::array<u8, 32> covers_{};
  AttentionProblem problem_ = problem_of(contiguous({1, 1, 1, 4}, DType::float32), kColumns);
};

TEST_F(SummarizeMask, WritesTheCovers) {
  ASSERT_EQ(summarize(covers_.data()), "no error");
  EXPECT_EQ(covers_,
            (std::array<u8, 32>{TileCover::kShows, TileCover::kAlters, TileCover::kMixed}));
}

TEST_F(SummarizeMask, RefusesBadMemory) {
  EXPECT_PRED_FORMAT2(IsSubstring, "mask_summary has no memory", summarize(nullptr));
  EXPECT_PRED_FORMAT2(IsSubstring, "aligned to 4 bytes", summarize(&covers_[4]));
  EXPECT_PRED_FORMAT2(IsSubstring, "shares memory with mask", summarize(terms_.data()));
  summary_.shape[3] += 4;
  EXPECT_PRED_FORMAT2(IsSubstring, "needs [1, 1, 1, 4] int32", summarize(covers_.data()));
}

TEST_F(SummarizeMask, AttentionChecksItsDescription) {
  const auto plan_with = [&](auto change) {
    change(problem_.extras.mask_summary.emplace(summary_));
    return plan();
  };
  EXPECT_EQ(plan(), "no error");
  EXPECT_PRED_FORMAT2(IsSubstring, "needs [1, 1, 1, 4] int32",
                      plan_with([](TensorDesc& x) { x.shape[3] = 8; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "mask_summary is [1, 1, 1, 4] float32",
                      plan_with([](TensorDesc& x) { x.dtype = DType::float32; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "mask_summary is on cuda:0",
                      plan_with([](TensorDesc& x) { x.device = kGpu; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "a stride of 2",
                      plan_with([](TensorDesc& x) { x.strides[3] = 2; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "aligned to 8 bytes",
                      plan_with([](TensorDesc& x) { x.alignment_bytes = 8; }));
  problem_.extras = {.mask_summary = summary_};
  EXPECT_PRED_FORMAT2(IsSubstring, "without its mask", plan());
}

TEST_F(SummarizeMask, AttentionDoesNotWriteOverIt) {
  const AttentionPlan plan(problem_);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  const std::vector<float> zeros(size_t{4} * kColumns);
  const auto run = [&] {
    plan.run({zeros.data(),
              zeros.data(),
              zeros.data(),
              covers_.data(),
              nullptr,
              workspace.data(),
              {.mask = terms_.data(), .mask_summary = covers_.data()}});
  };
  EXPECT_PRED_FORMAT2(IsSubstring, "out shares memory with mask_summary",
                      message_of(ErrorCode::invalid_argument, run));
}

}  // namespace
}  // namespace foveal
