// Attention in C does what the C++ calls do, refuses what it cannot translate, and can grow.
#include "c_fixture.hpp"
#include "foveal/mask.hpp"

namespace foveal::c_test {
namespace {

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

}  // namespace
}  // namespace foveal::c_test
