// The shared C library does what the C++ calls do, refuses what it cannot translate, and can grow.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>

#include "common/elements.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "foveal/foveal.h"
#include "foveal/gemm.hpp"
#include "foveal/mask.hpp"
#include "foveal/merge.hpp"
#include "foveal/quantize.hpp"
#include "problems.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, FOVEAL_OK) << foveal_last_error()
#define EXPECT_REFUSAL(call, status, words) \
  EXPECT_EQ(call, status);                  \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, foveal_last_error())

namespace foveal {
namespace {

using enum DType;
using Bytes = std::vector<u8>;

/// One tensor twice over: for a C call, and for the C++ call that it should equal.
struct Twin {
  TensorDesc desc;
  foveal_tensor tensor;
  Bytes in_c, in_cpp;
  bool is_result;

  operator foveal_tensor*() { return &tensor; }
  [[nodiscard]] Input in() const { return {desc, in_cpp.data()}; }
  Output out() { return {desc, in_cpp.data()}; }
  float* c_floats() { return reinterpret_cast<float*>(in_c.data()); }
  float* cpp_floats() { return reinterpret_cast<float*>(in_cpp.data()); }
};

class CInterface : public testing::Test {
 protected:
  static constexpr u8 kUnwritten = 0x7B;
  static constexpr size_t kWorkspaceBytes = 4 << 20;

  Twin& result(const std::vector<int64_t>& shape, DType dtype = float32) {
    constexpr std::array kConstants{FOVEAL_FLOAT16,       FOVEAL_BFLOAT16,    FOVEAL_FLOAT32,
                                    FOVEAL_FLOAT8_E4M3FN, FOVEAL_FLOAT8_E5M2, FOVEAL_BOOL,
                                    FOVEAL_INT32,         FOVEAL_INT64,       FOVEAL_INT8};
    std::array<int64_t, 4> padded{1, 1, 1, 1};
    std::ranges::copy_backward(shape, padded.end());
    const TensorDesc desc = contiguous(padded, dtype);
    const Bytes bytes(element_count(desc) * size_of(dtype), kUnwritten);
    Twin& twin = twins_.emplace_back(Twin{desc, {}, bytes, bytes, true});
    twin.tensor = {.size = sizeof(foveal_tensor),
                   .data = twin.in_c.data(),
                   .dtype = kConstants.at(static_cast<size_t>(dtype)),
                   .rank = std::ssize(shape)};
    std::ranges::copy(shape, twin.tensor.shape);
    return twin;
  }

  /// Floating numbers from 0.25 to 2, or integers from 0 to 1, unless `integers` gives them.
  Twin& input(const std::vector<int64_t>& shape, DType dtype = float32,
              const std::vector<int64_t>& integers = {}) {
    Twin& twin = result(shape, dtype);
    twin.is_result = false;
    for (int64_t i = 0; i < element_count(twin.desc); ++i) {
      u8* element = twin.in_c.data() + i * size_of(dtype);
      state_ = state_ * 1664525 + 1013904223;
      const uint32_t bits = state_ >> 16;
      const int64_t integer = !integers.empty()  ? integers.at(i)
                              : is_float8(dtype) ? 0x30 + bits % 16
                                                 : bits % 2;
      if (dtype == float16 || dtype == bfloat16 || dtype == float32) {
        encode(dtype, element, 0.25F + static_cast<float>(bits % 1792) / 1024);
      } else {
        std::memcpy(element, &integer, size_of(dtype));
      }
    }
    twin.in_cpp = twin.in_c;
    return twin;
  }

  void TearDown() override {
    for (size_t i = 0; i < twins_.size(); ++i) {
      const Twin& twin = twins_[i];
      EXPECT_TRUE(twin.in_c == twin.in_cpp) << "tensor " << i << " differs";
      EXPECT_FALSE(twin.is_result && twin.in_c == Bytes(twin.in_c.size(), kUnwritten))
          << "tensor " << i << " was not written";
    }
  }

  /// The call must be refused with one byte less than the query gives, and succeed with as much.
  template <class Args, class Queried>
  void run_in_least_workspace(foveal_status (*call)(const Args*, const foveal_resources*),
                              foveal_status (*query)(const Queried*, uint64_t*), const Args& args,
                              const Queried* queried) {
    foveal_resources least = resources_;
    EXPECT_OK(query(queried, &least.workspace_bytes));
    ASSERT_GT(least.workspace_bytes, 0U);
    const std::string need = concat("needs ", least.workspace_bytes--);
    EXPECT_REFUSAL(call(&args, &least), FOVEAL_WORKSPACE_TOO_SMALL, need);
    ++least.workspace_bytes;
    EXPECT_OK(call(&args, &least));
  }

  template <class Args>
  void run_in_least_workspace(foveal_status (*call)(const Args*, const foveal_resources*),
                              foveal_status (*query)(const Args*, uint64_t*), const Args& args) {
    run_in_least_workspace(call, query, args, &args);
  }

  Bytes workspace_ = Bytes(kWorkspaceBytes);
  const foveal_resources resources_{sizeof(foveal_resources), nullptr, workspace_.data(),
                                    kWorkspaceBytes};
  const Resources cpp_{.workspace = workspace_.data()};

 private:
  std::deque<Twin> twins_;
  uint32_t state_ = 1;
};

/// The same attention call in both languages.
class CAttention : public CInterface {
 protected:
  static constexpr int64_t kHeads = 4, kKeyHeads = 2, kQueries = 40, kKeys = 70, kDim = 32;

  void start(int64_t batch = 2, DType dtype = bfloat16) {
    Twin &q = input({batch, kHeads, kQueries, kDim}, dtype),
         &k = input({batch, kKeyHeads, kKeys, kDim}, dtype);
    Twin& v = input({batch, kKeyHeads, kKeys, kDim}, dtype);
    start(q, k, v);
  }

  void start(Twin& q, Twin& k, Twin& v) {
    Twin& out = result({q.desc.batch(), kHeads, kQueries, kDim}, bfloat16);
    out.is_result = false;
    output_ = &out;
    args_ = {.size = sizeof(args_), .query = q, .key = k, .value = v, .output = out};
    problem_ = {.query = q.desc, .key = k.desc, .value = v.desc, .output = out.desc};
    buffers_ = {q.in().data, k.in().data, v.in().data, out.out().data, nullptr, workspace_.data()};
  }

  void ask_for_lse() {
    Twin& lse = result({problem_.query.batch(), kHeads, kQueries});
    args_.lse = lse.c_floats();
    buffers_.lse = lse.cpp_floats();
    problem_.with_lse = true;
  }

  void attend_in_cpp() {
    AttentionPlan(problem_).run(buffers_);
    output_->is_result = true;
  }

  void attend() {
    run_in_least_workspace(foveal_attention, foveal_attention_workspace, args_);
    attend_in_cpp();
  }

  foveal_attention_args args_{};
  AttentionProblem problem_;
  AttentionBuffers buffers_;
  Twin* output_ = nullptr;
};

#define GIVE_EXTRA(name, ...)         \
  Twin& name = input(__VA_ARGS__);    \
  args_.name = name;                  \
  problem_.extras.name = (name).desc; \
  buffers_.extras.name = (name).in().data

TEST_F(CAttention, TakesScoreTermsAndOptions) {
  start();
  GIVE_EXTRA(mask, {kQueries / 4, kKeys / 2}, boolean);
  GIVE_EXTRA(bias, {kHeads, 1, kKeys}, float16);
  GIVE_EXTRA(alibi_slopes, {kHeads});
  GIVE_EXTRA(sinks, {2, kHeads});
  GIVE_EXTRA(key_lengths, {2}, int64, {70, 33});
  GIVE_EXTRA(dropout_state, {2}, int64, {5, 8});
  const double scale = 0.3;
  const int64_t left = 20, right = 0;
  args_.scale = &scale, problem_.scale = scale;
  args_.window_left = &left, problem_.window_left = left;
  args_.window_right = &right, problem_.window_right = right;
  args_.anchor = FOVEAL_ANCHOR_TOP_LEFT, args_.diagonal_offset = 3,
  problem_.diagonal = {Anchor::top_left, 3};
  args_.mask_block_queries = 4, args_.mask_block_keys = 2, problem_.mask_block = {4, 2};
  args_.softcap = 9, problem_.softcap = 9;
  args_.dropout = problem_.dropout = 0.25;
  args_.bias_before_scale = problem_.bias_before_scale = true;
  ask_for_lse();

  foveal_summarize_mask_args summarizing{sizeof(summarizing), mask, 4, 2};
  int64_t words = 0;
  EXPECT_OK(foveal_mask_summary_words(&summarizing, &words));
  GIVE_EXTRA(mask_summary, {words}, int32);
  summarizing.summary = mask_summary;
  EXPECT_OK(foveal_summarize_mask(&summarizing, nullptr));
  summarize_mask(mask.desc, mask.in().data, {4, 2}, mask_summary.desc, mask_summary.out().data);
  attend();
}

TEST_F(CAttention, TakesPackedFp8SequencesAndFindsPeaks) {
  start(1, float8_e4m3fn);
  GIVE_EXTRA(query_offsets, {3}, int32, {0, 15, 40});
  GIVE_EXTRA(key_offsets, {3}, int32, {0, 50, 70});
  GIVE_EXTRA(query_scale, {kHeads});
  GIVE_EXTRA(key_scale, {2, kKeyHeads});
  GIVE_EXTRA(value_scale, {});
  args_.causal = problem_.causal = true;
  args_.anchor = FOVEAL_ANCHOR_BOTTOM_RIGHT, problem_.diagonal.anchor = Anchor::bottom_right;
  Twin& peaks = result({1, kHeads, kQueries});
  args_.peaks = peaks.c_floats(), buffers_.peaks = peaks.cpp_floats(), problem_.with_peaks = true;
  attend();
}

TEST_F(CAttention, ReadsAPagedCacheOfCodes) {
  Twin &q = input({2, kHeads, kQueries, kDim}, bfloat16),
       &k = input({6, kKeyHeads, 16, kDim}, int8);
  start(q, k, input({6, kKeyHeads, 16, kDim}, int8));
  GIVE_EXTRA(key_coefficients, {6, kKeyHeads, 16, 2}, float16);
  GIVE_EXTRA(value_coefficients, {6, kKeyHeads, 16, 2}, float16);
  GIVE_EXTRA(page_table, {3, 2}, int32, {5, 0, 3, 1, 2, 4});
  GIVE_EXTRA(cache_index, {2}, int32, {2, 0});
  GIVE_EXTRA(key_starts, {2}, int32, {3, 9});
  attend();
}

TEST_F(CAttention, TakesStridesAndAForcedKernel) {
  Twin &q = input({1, kHeads, kQueries, kDim}, bfloat16),
       &k = input({1, kKeyHeads, kKeys, kDim}, bfloat16);
  q.desc.strides = {0, kDim, kHeads * kDim, 1};
  q.tensor.strides = q.desc.strides.data();
  start(q, k, k);
  args_.precision = FOVEAL_FAST, problem_.precision = Precision::fast;
  problem_.kernel = args_.kernel = "cpu_portable_fast";
  attend();
}

TEST_F(CAttention, ExplainsAsCppDoes) {
  start();
  args_.precision = FOVEAL_BALANCED, problem_.precision = Precision::balanced;
  args_.unsplit_keys = problem_.unsplit_keys = true;
  const char *kernel = nullptr, *others = nullptr;
  EXPECT_OK(foveal_attention_explain(&args_, &kernel, &others));
  EXPECT_EQ(kernel, AttentionPlan(problem_).kernel());
  for (const KernelVerdict& other : explain(problem_).others)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, concat(other.kernel, ": ", other.reason, "\n"),
                        others);

  args_.kernel = "hopper_exact";
  EXPECT_REFUSAL(foveal_attention_explain(&args_, nullptr, nullptr), FOVEAL_UNSUPPORTED,
                 "hopper_exact: runs on a CUDA GPU");
}

TEST_F(CAttention, BoundsTheWorkspaceAsCppDoes) {
  start();
  args_.cpu_threads = problem_.cpu_threads = 3;
  uint64_t bytes = 0;
  EXPECT_OK(foveal_attention_workspace_bound(&args_, &bytes));
  EXPECT_EQ(bytes, workspace_bound(problem_));
  const uint64_t limit = bytes - 1;
  args_.workspace_limit = &limit;
  EXPECT_OK(foveal_attention_workspace_bound(&args_, &bytes));
  EXPECT_EQ(bytes, limit);
}

TEST_F(CAttention, APlanNeedsNoAddressesAndRunsOnlyItsOwnArguments) {
  start();
  ask_for_lse();
  foveal_tensor query = *args_.query;
  query.data = nullptr;
  foveal_attention_args planned = args_;
  planned.query = &query, planned.lse = nullptr, planned.with_lse = 1;
  foveal_attention_plan* plan = nullptr;
  EXPECT_OK(foveal_attention_plan_create(&planned, &plan));
  uint64_t bytes = 0;
  EXPECT_OK(foveal_attention_plan_workspace(plan, &bytes));
  EXPECT_EQ(bytes, AttentionPlan(problem_).workspace_bytes());
  EXPECT_OK(foveal_attention_plan_run(plan, &args_, &resources_));
  attend_in_cpp();

  EXPECT_REFUSAL(foveal_attention_plan_run(plan, &args_, nullptr), FOVEAL_WORKSPACE_TOO_SMALL,
                 "workspace_bytes is 0");
  planned.lse = args_.lse;
  EXPECT_REFUSAL(foveal_attention_plan_run(plan, &planned, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "q has no memory");
  query.data = static_cast<u8*>(args_.query->data) + 2;
  EXPECT_REFUSAL(foveal_attention_plan_run(plan, &planned, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "q is aligned to 2 bytes");
  args_.softcap = 30;
  EXPECT_REFUSAL(foveal_attention_plan_run(plan, &args_, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "differs from the plan's");
  foveal_attention_plan_destroy(plan);

  args_.softcap = -1;
  EXPECT_REFUSAL(foveal_attention_plan_create(&args_, &plan), FOVEAL_INVALID_ARGUMENT,
                 "softcap is -1");
  EXPECT_EQ(plan, nullptr);
  EXPECT_REFUSAL(foveal_attention_plan_run(plan, &args_, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "plan is NULL");
  foveal_attention_plan_destroy(plan);
}

TEST_F(CAttention, DifferentiatesEveryInput) {
  start();
  GIVE_EXTRA(mask, {kQueries, kKeys});
  GIVE_EXTRA(bias, {kHeads, 1, kKeys});
  GIVE_EXTRA(sinks, {kHeads});
  ask_for_lse();
  attend();

  Twin &d_out = input({2, kHeads, kQueries, kDim}, bfloat16), &d_lse = input({2, kHeads, kQueries});
  Twin &d_q = result({2, kHeads, kQueries, kDim}), &d_k = result({2, kKeyHeads, kKeys, kDim});
  Twin &d_v = result({2, kKeyHeads, kKeys, kDim}), &d_mask = result({kQueries, kKeys});
  Twin &d_bias = result({kHeads, 1, kKeys}), &d_sinks = result({kHeads}), &amax = input({});
  amax.c_floats()[0] = amax.cpp_floats()[0] = 0;
  foveal_backward_args args{sizeof(args), &args_, d_out,  d_q,     d_k, d_v,
                            d_lse,        d_bias, d_mask, d_sinks, amax};
  const BackwardProblem problem{
      problem_, d_out.desc, d_q.desc,
      d_k.desc, d_v.desc,   {d_lse.desc, d_bias.desc, d_mask.desc, d_sinks.desc, amax.desc}};
  BackwardPlan(problem).run({buffers_,
                             d_out.in().data,
                             d_q.out().data,
                             d_k.out().data,
                             d_v.out().data,
                             {d_lse.cpp_floats(), d_bias.cpp_floats(), d_mask.cpp_floats(),
                              d_sinks.cpp_floats(), amax.cpp_floats()},
                             workspace_.data()});
  run_in_least_workspace(foveal_backward, foveal_backward_workspace, args);

  uint64_t bytes = 0;
  EXPECT_OK(foveal_backward_workspace_bound(&args, &bytes));
  EXPECT_EQ(bytes, workspace_bound(problem));
  foveal_backward_plan* plan = nullptr;
  EXPECT_OK(foveal_backward_plan_create(&args, &plan));
  EXPECT_OK(foveal_backward_plan_run(plan, &args, &resources_));
  foveal_backward_plan_destroy(plan);

  const char* kernel = nullptr;
  args.kernel = "cpu_portable_backward";
  EXPECT_OK(foveal_backward_explain(&args, &kernel, nullptr));
  EXPECT_STREQ(kernel, args.kernel);
  args.weight_scale = amax;
  EXPECT_REFUSAL(foveal_backward(&args, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "only one of weight_scale and score_scale");
  args.forward = nullptr;
  EXPECT_REFUSAL(foveal_backward(&args, &resources_), FOVEAL_INVALID_ARGUMENT, "forward is NULL");
}

TEST_F(CAttention, RefusesASizeThatWouldDropFields) {
  start();
  foveal_attention_args args = args_;
  args.size -= 8;
  EXPECT_REFUSAL(foveal_attention(&args, &resources_), FOVEAL_INVALID_ARGUMENT, "the size of args");
  foveal_resources resources = resources_;
  resources.size = sizeof(void*);
  EXPECT_REFUSAL(foveal_attention(&args_, &resources), FOVEAL_INVALID_ARGUMENT,
                 "the size of resources is 8");
  attend();
}

TEST_F(CAttention, RefusesStatisticsThatShareMemory) {
  start();
  ask_for_lse();
  for (const auto& [name, tensor] : {std::pair{"out", args_.output}, std::pair{"v", args_.value}}) {
    foveal_attention_args args = args_;
    args.lse = static_cast<float*>(tensor->data) + 4;
    EXPECT_REFUSAL(foveal_attention(&args, &resources_), FOVEAL_INVALID_ARGUMENT,
                   concat("lse shares memory with ", name));
  }
  foveal_attention_args args = args_;
  args.peaks = args.lse;
  EXPECT_REFUSAL(foveal_attention(&args, &resources_), FOVEAL_INVALID_ARGUMENT,
                 "peaks shares memory with lse");
  attend();
}

TEST_F(CAttention, AKernelsNameOutlastsTheNextExplanation) {
  start();
  const char *first = nullptr, *second = nullptr;
  EXPECT_OK(foveal_attention_explain(&args_, &first, nullptr));
  const std::string name = first;
  foveal_attention_args forced = args_;
  forced.kernel = "cpu_portable_exact";
  EXPECT_OK(foveal_attention_explain(&forced, &second, nullptr));
  EXPECT_EQ(first, name);
  attend();
}

TEST_F(CAttention, TakesANewerStructUnlessItSetsAnUnknownField) {
  start();
  struct {
    foveal_attention_args known;
    int64_t later[2];
  } newer{args_, {0, 256}};
  newer.known.size = sizeof(newer);
  EXPECT_REFUSAL(foveal_attention(&newer.known, &resources_), FOVEAL_UNSUPPORTED,
                 concat("args sets a field at byte ", sizeof(args_) + 8));
  newer.later[1] = 0;
  EXPECT_OK(foveal_attention(&newer.known, &resources_));
  attend_in_cpp();
}

TEST_F(CAttention, NamesTheFieldAtFault) {
  start();
  const auto expect_refusal = [&](const char* words,
                                  void (*spoil)(foveal_attention_args&, foveal_tensor&)) {
    const bool is_later = std::string_view(words).ends_with("which foveal");
    foveal_attention_args args = args_;
    foveal_tensor key = *args.key;
    args.key = &key;
    spoil(args, key);
    EXPECT_REFUSAL(foveal_attention(&args, &resources_),
                   is_later ? FOVEAL_UNSUPPORTED : FOVEAL_INVALID_ARGUMENT, words);
  };
#define EXPECT_SPOILT(change, words)                                     \
  expect_refusal(words, []([[maybe_unused]] foveal_attention_args& args, \
                           [[maybe_unused]] foveal_tensor& key) { (change); })
  EXPECT_SPOILT(args.size = 0, "foveal_attention: the size of args is 0");
  EXPECT_SPOILT(args.size = 44, "the size of args is 44");
  EXPECT_SPOILT(args.size = 1 << 20, "the size of args is 1048576");
  EXPECT_SPOILT(args.value = nullptr, "value is NULL");
  EXPECT_SPOILT(args.precision = 3, "precision is 3, which foveal");
  EXPECT_SPOILT(args.anchor = -1, "anchor is -1");
  EXPECT_SPOILT(args.diagonal_offset = 3, "Set its anchor");
  EXPECT_SPOILT(args.causal = 2, "causal is 2");
  EXPECT_SPOILT(args.cpu_threads = int64_t{1} << 32, "cpu_threads is 4294967296");
  EXPECT_SPOILT(args.whole_heads = 1, "whole_heads is for calls with");
  EXPECT_SPOILT(key.size = 0, "the size of key is 0");
  EXPECT_SPOILT(key.dtype = 0, "key's dtype is 0");
  EXPECT_SPOILT(key.dtype = 10, "key's dtype is 10, which foveal");
  EXPECT_SPOILT(key.rank = 5, "key's rank is 5");
  EXPECT_SPOILT(key.rank = 0, "key's shape has more axes than the rank of 0");
  EXPECT_SPOILT(key.device = 2, "key's device is 2, which foveal");
  EXPECT_SPOILT(key.device_index = 1, "key's device_index is 1");
  EXPECT_SPOILT(key.device = FOVEAL_CUDA, "k is on cuda:0");
  EXPECT_SPOILT(key.shape[2] = -1, "neither may be negative");
  EXPECT_SPOILT(key.data = nullptr, "k has no memory");
  EXPECT_REFUSAL(foveal_attention(nullptr, nullptr), FOVEAL_INVALID_ARGUMENT, "args is NULL");
  EXPECT_REFUSAL(foveal_attention_workspace(&args_, nullptr), FOVEAL_INVALID_ARGUMENT,
                 "bytes is NULL");
  foveal_resources resources = resources_;
  resources.workspace = nullptr;
  EXPECT_REFUSAL(foveal_attention(&args_, &resources), FOVEAL_INVALID_ARGUMENT,
                 "the workspace has no memory");
}

TEST_F(CInterface, EachThreadHasItsOwnMessage) {
  EXPECT_EQ(foveal_merge(nullptr, nullptr), FOVEAL_INVALID_ARGUMENT);
  std::thread([] {
    EXPECT_STREQ(foveal_last_error(), "");
    EXPECT_REFUSAL(foveal_to_int8(nullptr, nullptr), FOVEAL_INVALID_ARGUMENT, "foveal_to_int8");
  }).join();
  EXPECT_STREQ(foveal_last_error(), "foveal_merge: args is NULL, but is required.");
}

TEST_F(CInterface, TheLibraryHasTheHeadersVersion) {
  const int64_t version = foveal_version();
  EXPECT_EQ(join(std::array{version / 1000000, version / 1000 % 1000, version % 1000}, "."),
            FOVEAL_VERSION_STRING);
}

TEST_F(CInterface, MergesInBothPasses) {
  const std::vector<int64_t> shape{2, 3, 5, 8}, rows{2, 3, 5};
  const auto part_of = [](Twin& output, Twin& lse) {
    return PartialResult{output.desc, lse.desc, output.in().data, lse.in().data};
  };
  Twin &a = input(shape), &b = input(shape), &a_lse = input(rows), &b_lse = input(rows);
  Twin &out = result(shape), &lse = result(rows);
  const std::array<const foveal_tensor*, 2> outputs{a, b}, lses{a_lse, b_lse};
  const std::array parts{part_of(a, a_lse), part_of(b, b_lse)};
  foveal_merge_args args{sizeof(args), 2, outputs.data(), lses.data(), out, lse.c_floats()};
  EXPECT_OK(foveal_merge(&args, nullptr));
  merge(parts, out.desc, out.out().data, lse.cpp_floats());

  Twin &d_out = input(shape), &d_lse = input(rows), &d_a = result(shape), &d_b = result(shape);
  Twin &d_a_lse = result(rows), &d_b_lse = result(rows);
  const std::array<void*, 2> d_outputs{d_a.tensor.data, d_b.tensor.data};
  const std::array d_lses{d_a_lse.c_floats(), d_b_lse.c_floats()};
  const foveal_merge_backward_args backward{
      sizeof(backward), 2, outputs.data(), lses.data(), d_out, d_lse, d_outputs.data(),
      d_lses.data()};
  EXPECT_OK(foveal_merge_backward(&backward, nullptr));
  merge_backward(parts, part_of(d_out, d_lse),
                 std::array{PartialGradients{d_a.out().data, d_a_lse.out().data},
                            PartialGradients{d_b.out().data, d_b_lse.out().data}});

  args.part_lses = nullptr;
  EXPECT_REFUSAL(foveal_merge(&args, nullptr), FOVEAL_INVALID_ARGUMENT, "part_lses is NULL");
  args.parts = -1;
  EXPECT_REFUSAL(foveal_merge(&args, nullptr), FOVEAL_INVALID_ARGUMENT, "parts is -1");
}

TEST_F(CInterface, QuantisesToInt8AndBack) {
  const std::vector<int64_t> shape{2, 3, 100, 16};
  const foveal_groups groups{sizeof(groups), 128, 32, FOVEAL_PER_THREAD_KEY};
  const quantize::Groups cpp_groups{128, 32, quantize::PerThread::key};
  int64_t count = 0;
  EXPECT_OK(foveal_scale_count(nullptr, 100, &count));
  EXPECT_EQ(count, quantize::scale_count({}, 100));
  EXPECT_OK(foveal_scale_count(&groups, 100, &count));
  Twin &x = input(shape, float16), &mean = input({2, 3, 16}, float16), &codes = result(shape, int8);
  Twin &scales = result({2, 3, count}), &back = result(shape);
  const double multiplier = 0.7;
  const foveal_to_int8_args to{sizeof(to), x,    codes,       scales,
                               &groups,    mean, &multiplier, FOVEAL_INT8_TRITON};
  EXPECT_OK(foveal_to_int8(&to, nullptr));
  quantize::to_int8(x.in(), {cpp_groups, mean.in(), multiplier, quantize::Int8Rule::triton},
                    codes.out(), scales.out());
  const foveal_from_int8_args from{sizeof(from), codes, scales, back, &groups};
  EXPECT_OK(foveal_from_int8(&from, nullptr));
  quantize::from_int8(codes.in(), scales.in(), cpp_groups, back.out());
}

TEST_F(CInterface, QuantisesByChannel) {
  const std::vector<int64_t> shape{2, 3, 100, 16}, channels{2, 3, 16};
  Twin &x = input(shape), &codes = result({2, 3, 16, 128}, float8_e4m3fn),
       &scales = result(channels);
  Twin &subtracted = result(channels), &mean = result(channels), &powers = result(channels),
       &normal = result(shape);
  run_in_least_workspace(foveal_to_fp8, foveal_quantize_workspace,
                         {sizeof(foveal_to_fp8_args), x, codes, scales, 224, subtracted},
                         &x.tensor);
  quantize::to_fp8(x.in(), 224, codes.out(), scales.out(), subtracted.out(), cpp_);
  constexpr uint64_t kSize = sizeof(foveal_per_channel_args);
  run_in_least_workspace(foveal_token_mean, foveal_quantize_workspace, {kSize, x, mean}, &x.tensor);
  quantize::token_mean(x.in(), mean.out(), cpp_);
  run_in_least_workspace(foveal_power_of_two_scales, foveal_quantize_workspace, {kSize, x, powers},
                         &x.tensor);
  quantize::power_of_two_scales(x.in(), powers.out(), cpp_);
  const foveal_normalize_args args{sizeof(args), x, normal, mean, scales};
  EXPECT_OK(foveal_normalize(&args, nullptr));
  quantize::normalize(x.in(), mean.in(), scales.in(), normal.out());
}

TEST_F(CInterface, ConvertsAndTransposes) {
  Twin &x = input({70, 24}, float8_e5m2), &descale = input({}), &bias = input({24}),
       &addend = input({70, 24});
  Twin &before = input({70, 24}), &scale = input({}), &amax = input({}),
       &y = result({70, 24}, float8_e4m3fn);
  Twin &turned = result({24, 70}, float8_e4m3fn), &sums = result({24}), &z = result({70, 24});
  addend.c_floats()[5] = addend.cpp_floats()[5] = std::numeric_limits<float>::infinity();
  run_in_least_workspace(
      foveal_fp8_convert, foveal_fp8_convert_workspace,
      {sizeof(foveal_fp8_convert_args), x, descale, bias, addend, FOVEAL_ACTIVATION_GELU_GRADIENT,
       before, 1, scale, amax, y, turned, sums, z});
  fp8::convert({x.in(),
                descale.in(),
                bias.in(),
                addend.in(),
                fp8::Activation::gelu_gradient,
                before.in(),
                true,
                {scale.in(), amax.out()},
                y.out(),
                turned.out(),
                sums.out(),
                z.out()},
               cpp_);

  Twin &moved = result({24, 70}, float8_e5m2), &x_sums = result({24});
  run_in_least_workspace(foveal_fp8_transpose, foveal_fp8_transpose_workspace,
                         {sizeof(foveal_fp8_transpose_args), x, moved, descale, x_sums});
  fp8::transpose({x.in(), descale.in(), moved.out(), x_sums.out()}, cpp_);
}

TEST_F(CInterface, NormalisesLayersInBothPasses) {
  Twin &x = input({9, 24}), &weight = input({24}), &bias = input({24}), &scale = input({}),
       &amax = input({});
  Twin &y = result({9, 24}, float8_e4m3fn), &mean = result({9}), &rstd = result({9});
  const double eps = 0;
  const fp8::Normalization norm{x.in(), weight.in(), true};
  const foveal_fp8_layer_norm_args args{sizeof(args), x,     weight, y,    mean, rstd,
                                        bias,         scale, amax,   &eps, 1};
  EXPECT_OK(foveal_fp8_layer_norm(&args, nullptr));
  fp8::layer_norm(
      {norm, bias.in(), eps, false, {scale.in(), amax.out()}, y.out(), mean.out(), rstd.out()});

  Twin &d_y = input({9, 24}), &d_x = result({9, 24}), &d_weight = result({24}),
       &d_bias = result({24});
  run_in_least_workspace(foveal_fp8_layer_norm_backward, foveal_fp8_layer_norm_backward_workspace,
                         {sizeof(foveal_fp8_layer_norm_backward_args), x, weight, d_y, mean, rstd,
                          d_x, d_weight, d_bias, 1});
  fp8::layer_norm_backward(
      {norm, d_y.in(), mean.in(), rstd.in(), d_x.out(), d_weight.out(), d_bias.out()}, cpp_);
}

TEST_F(CInterface, UpdatesScales) {
  Twin &history = input({4, 6}), &scale = result({6}), &descale = result({6});
  const foveal_fp8_update_scales_args plain{sizeof(plain), history, scale, descale};
  EXPECT_OK(foveal_fp8_update_scales(&plain, nullptr));
  fp8::update_scales({history.out(), scale.out(), descale.out()});

  Twin &other = input({4, 6}), &scale2 = result({6}), &descale2 = result({6}),
       &keep = input({6}, boolean, {0, 1, 0, 0, 1, 0});
  const foveal_fp8_update_scales_args full{
      sizeof(full), other, scale2, descale2, FOVEAL_FLOAT8_E5M2, 2, FOVEAL_AMAX_MOST_RECENT, 1,
      nullptr,      keep};
  EXPECT_OK(foveal_fp8_update_scales(&full, nullptr));
  fp8::update_scales({other.out(), scale2.out(), descale2.out(), float8_e5m2, 2,
                      fp8::AmaxRule::most_recent, false, std::nullopt, keep.in()});
}

TEST_F(CInterface, MultipliesMatrices) {
  Twin &a = input({10, 32}, float8_e4m3fn), &b = input({32, 24}, float8_e5m2),
       &a_descale = input({}), &b_descale = input({});
  Twin &bias = input({24}), &scale = input({}), &amax = input({}), &y = input({10, 24});
  Twin &z = result({10, 24}), &sums = result({24}), &a_sums = result({10});
  run_in_least_workspace(foveal_fp8_gemm, foveal_fp8_gemm_workspace,
                         {sizeof(foveal_fp8_gemm_args), a, b, y, a_descale, b_descale, bias,
                          FOVEAL_ACTIVATION_GELU, nullptr, 1, 0, 0, scale, amax, z, sums, a_sums});
  fp8::gemm({a.in(),
             b.in(),
             a_descale.in(),
             b_descale.in(),
             bias.in(),
             true,
             fp8::Activation::gelu,
             std::nullopt,
             false,
             false,
             {scale.in(), amax.out()},
             y.out(),
             z.out(),
             sums.out(),
             a_sums.out()},
            cpp_);
}

}  // namespace
}  // namespace foveal
