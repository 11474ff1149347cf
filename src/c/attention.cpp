// The C functions for both passes of attention.
#include <mutex>
#include <set>

#include "c/arguments.hpp"
#include "foveal/backward.hpp"

namespace foveal::c {
namespace {

/// Deals tensors into a problem's descriptions and its buffers' addresses.
struct Splitter {
  bool with_alignments;

  template <class Address>
  void operator()(Named<const foveal_tensor*> field, TensorDesc& description,
                  Address*& address) const {
    const Tensor given = tensor_of(field);
    description = given.tensor;
    if (!with_alignments) description.alignment_bytes = kMaxAlignmentBytes;
    address = static_cast<Address*>(given.data);
  }

  template <class Address>
  void operator()(Named<const foveal_tensor*> field, std::optional<TensorDesc>& description,
                  Address*& address) const {
    if (field.value != nullptr) (*this)(field, description.emplace(), address);
  }
};

struct Forward {
  using Plan = AttentionPlan;

  AttentionProblem problem;
  AttentionBuffers buffers;
};

struct Backward {
  using Plan = BackwardPlan;

  BackwardProblem problem;
  BackwardBuffers buffers;
};

Forward call_of(const foveal_attention_args* given, Splitter split = {true},
                const char* name = "args") {
  const foveal_attention_args args = read(name, given);
  AttentionProblem problem{
      .precision =
          one_of(FIELD(precision), {Precision::exact, Precision::balanced, Precision::fast}),
      .diagonal = {one_of(FIELD(anchor), {Anchor::either, Anchor::top_left, Anchor::bottom_right}),
                   args.diagonal_offset},
      .causal = flag(FIELD(causal)),
      .window_left = if_given(args.window_left),
      .window_right = if_given(args.window_right),
      .mask_block = mask_block_of(args),
      .scale = if_given(args.scale),
      .bias_before_scale = flag(FIELD(bias_before_scale)),
      .softcap = unless_zero(args.softcap),
      .dropout = args.dropout,
      .with_lse = flag(FIELD(with_lse)) || args.lse != nullptr,
      .lse_only_merged = flag(FIELD(lse_only_merged)),
      .with_peaks = flag(FIELD(with_peaks)) || args.peaks != nullptr,
      .with_backward = flag(FIELD(with_backward)),
      .kernel = args.kernel != nullptr ? args.kernel : "",
      .whole_heads = flag(FIELD(whole_heads)),
      .unsplit_keys = flag(FIELD(unsplit_keys)),
      .cpu_threads = integer(FIELD(cpu_threads)),
      .workspace_limit = if_given(args.workspace_limit)};
  AttentionBuffers buffers{.lse = args.lse, .peaks = args.peaks};
  split(FIELD(query), problem.query, buffers.query);
  split(FIELD(key), problem.key, buffers.key);
  split(FIELD(value), problem.value, buffers.value);
  split(FIELD(output), problem.output, buffers.output);
#define SPLIT_EXTRA(name) split(FIELD(name), problem.extras.name, buffers.extras.name)
  SPLIT_EXTRA(mask);
  SPLIT_EXTRA(bias);
  SPLIT_EXTRA(mask_summary);
  SPLIT_EXTRA(key_lengths);
  SPLIT_EXTRA(query_offsets);
  SPLIT_EXTRA(key_offsets);
  SPLIT_EXTRA(alibi_slopes);
  SPLIT_EXTRA(sinks);
  SPLIT_EXTRA(query_scale);
  SPLIT_EXTRA(key_scale);
  SPLIT_EXTRA(value_scale);
  SPLIT_EXTRA(dropout_state);
  SPLIT_EXTRA(key_starts);
  SPLIT_EXTRA(cache_index);
  SPLIT_EXTRA(page_table);
  SPLIT_EXTRA(key_coefficients);
  SPLIT_EXTRA(value_coefficients);
#undef SPLIT_EXTRA
  return {problem, buffers};
}

Backward call_of(const foveal_backward_args* given, Splitter split = {true}) {
  const foveal_backward_args args = read("args", given);
  const Forward forward = call_of(args.forward, split, "forward");
  BackwardProblem problem{.forward = forward.problem,
                          .deterministic = flag(FIELD(deterministic)),
                          .merged = flag(FIELD(merged)),
                          .kernel = args.kernel != nullptr ? args.kernel : ""};
  BackwardBuffers buffers{.forward = forward.buffers};
  split(FIELD(output_gradient), problem.output_gradient, buffers.output_gradient);
  split(FIELD(query_gradient), problem.query_gradient, buffers.query_gradient);
  split(FIELD(key_gradient), problem.key_gradient, buffers.key_gradient);
  split(FIELD(value_gradient), problem.value_gradient, buffers.value_gradient);
  split(FIELD(lse_gradient), problem.optional.lse, buffers.optional.lse);
  split(FIELD(bias_gradient), problem.optional.bias, buffers.optional.bias);
  split(FIELD(mask_gradient), problem.optional.mask, buffers.optional.mask);
  split(FIELD(sinks_gradient), problem.optional.sinks, buffers.optional.sinks);
  split(FIELD(score_amax), problem.optional.score_amax, buffers.optional.score_amax);
  split(FIELD(weight_scale), problem.optional.weight_scale, buffers.optional.weight_scale);
  split(FIELD(score_scale), problem.optional.score_scale, buffers.optional.score_scale);
  return {problem, buffers};
}

template <class Call>
typename Call::Plan plan_of(const Call& call) {
  return typename Call::Plan(call.problem);
}

template <class Plan, class Buffers>
void run(const Plan& plan, Buffers buffers, const foveal_resources* given) {
  const Resources resources = resources_of(given, plan.workspace_bytes());
  buffers.workspace = resources.workspace;
  plan.run(buffers, resources.stream);
}

template <class Call>
void plan_and_run(const Call& call, const foveal_resources* resources) {
  run(plan_of(call), call.buffers, resources);
}

/// A copy that is never freed, since a caller may keep a kernel's name in order to force it.
const char* lasting(const std::string& name) {
  static std::mutex mutex;
  static auto* const names = new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return names->insert(name).first->c_str();
}

void tell(const Explanation& explanation, const char** kernel, const char** others) {
  std::string reasons;
  for (const KernelVerdict& verdict : explanation.others)
    reasons += concat(verdict.kernel, ": ", verdict.reason, "\n");
  if (!explanation.chosen) fail(ErrorCode::unsupported, "no kernel can run the call.\n", reasons);
  thread_local std::string kept_reasons;
  kept_reasons = reasons;
  if (kernel != nullptr) *kernel = lasting(explanation.chosen->kernel);
  if (others != nullptr) *others = kept_reasons.c_str();
}

/// A plan, and what the arguments of its runs must be. It checks their alignments itself.
template <class Args, class Call>
class Handle {
 public:
  explicit Handle(const Args* args)
      : plan_(plan_of(call_of(args))), expected_(call_of(args, {false}).problem) {}

  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes(); }

  void run(const Args* args, const foveal_resources* resources) const {
    const Call call = call_of(args, {false});
    if (call.problem != expected_) {
      reject(
          "args differs from the plan's in more than addresses. Make a plan for each set of "
          "shapes, strides, types and options.");
    }
    c::run(plan_, call.buffers, resources);
  }

 private:
  typename Call::Plan plan_;
  decltype(Call::problem) expected_;
};

}  // namespace
}  // namespace foveal::c

using namespace foveal::c;

/// The functions that foveal.h declares for a pass.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define FOVEAL_DEFINE_PASS(pass, Call)                                                             \
  struct pass##_plan {                                                                             \
    Handle<pass##_args, Call> handle;                                                              \
  };                                                                                               \
  foveal_status pass(const pass##_args* args, const foveal_resources* resources) {                 \
    return guarded(__func__, [&] { plan_and_run(call_of(args), resources); });                     \
  }                                                                                                \
  foveal_status pass##_workspace(const pass##_args* args, uint64_t* bytes) {                       \
    return guarded(__func__,                                                                       \
                   [&] { required("bytes", bytes) = plan_of(call_of(args)).workspace_bytes(); });  \
  }                                                                                                \
  foveal_status pass##_workspace_bound(const pass##_args* largest, uint64_t* bytes) {              \
    return guarded(__func__,                                                                       \
                   [&] { required("bytes", bytes) = workspace_bound(call_of(largest).problem); }); \
  }                                                                                                \
  foveal_status pass##_explain(const pass##_args* args, const char** kernel,                       \
                               const char** others) {                                              \
    return guarded(__func__, [&] { tell(explain(call_of(args).problem), kernel, others); });       \
  }                                                                                                \
  foveal_status pass##_plan_create(const pass##_args* args, pass##_plan** plan) {                  \
    return guarded(__func__, [&] {                                                                 \
      required("plan", plan) = nullptr;                                                            \
      *plan = new pass##_plan{Handle<pass##_args, Call>(args)};                                    \
    });                                                                                            \
  }                                                                                                \
  foveal_status pass##_plan_workspace(const pass##_plan* plan, uint64_t* bytes) {                  \
    return guarded(__func__, [&] {                                                                 \
      required("bytes", bytes) = required("plan", plan).handle.workspace_bytes();                  \
    });                                                                                            \
  }                                                                                                \
  foveal_status pass##_plan_run(const pass##_plan* plan, const pass##_args* args,                  \
                                const foveal_resources* resources) {                               \
    return guarded(__func__, [&] { required("plan", plan).handle.run(args, resources); });         \
  }                                                                                                \
  void pass##_plan_destroy(pass##_plan* plan) { delete plan; }
// NOLINTEND(bugprone-macro-parentheses)

FOVEAL_DEFINE_PASS(foveal_attention, Forward)
FOVEAL_DEFINE_PASS(foveal_backward, Backward)
