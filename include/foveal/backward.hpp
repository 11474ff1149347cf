#pragma once

#include "foveal/attention.hpp"

namespace foveal {

/// The gradients that only some calls have: descriptions in a problem, addresses in its buffers.
template <class T>
struct OptionalGradients {
  T lse{};  ///< Given: contiguous float32 [batch, heads, queries].
  /// Wanted: contiguous float32 in their tensor's shape, summed over its axes of one element. The
  /// mask must be additive, and not a block mask.
  T bias{}, mask{}, sinks{};
  /// Raised: one float32, to the largest magnitude of a scaled score's gradient that is not NaN.
  T score_amax{};
  /// Given, both or neither, with FP8 inputs and an FP8 output gradient: one float32 each. They let
  /// a kernel round the weights times the first to the inputs' format, and the scaled scores'
  /// gradients times the second to the output gradient's, and so take every product in FP8.
  T weight_scale{}, score_scale{};

  bool operator==(const OptionalGradients&) const = default;
};

/// All that decides how the backward pass of one attention call runs.
struct BackwardProblem {
  AttentionProblem forward;    ///< As it was planned. It must have returned its log-sum-exp.
  TensorDesc output_gradient;  ///< Of the output's shape, and its type or FP8. Any strides.
  /// Written in full, and of one type: float16, bfloat16 or float32. They may be slices of one
  /// tensor. For FP8 inputs they are with respect to the stored numbers.
  TensorDesc query_gradient, key_gradient, value_gradient;
  OptionalGradients<std::optional<TensorDesc>> optional;

  bool deterministic = false;  ///< Whether every run must give the same bits.
  /// Whether the output and the log-sum-exp may be merged ones, over more keys than k has. The
  /// query's gradient is then these keys' share. The forward precision must be exact.
  bool merged = false;
  /// Forces a kernel by name. If empty, a forced forward kernel's own family is preferred.
  std::string kernel;

  bool operator==(const BackwardProblem&) const = default;
};

struct BackwardBuffers {
  AttentionBuffers forward;  ///< As that call left them, and only read. Its workspace is not used.
  const void* output_gradient = nullptr;
  void* query_gradient = nullptr;
  void* key_gradient = nullptr;
  void* value_gradient = nullptr;
  OptionalGradients<float*> optional;
  void* workspace = nullptr;
};

/// As AttentionPlan, for the backward pass.
class BackwardPlan {
 public:
  explicit BackwardPlan(const BackwardProblem& problem);

  [[nodiscard]] const BackwardProblem& problem() const;
  [[nodiscard]] std::string_view kernel() const;
  [[nodiscard]] size_t workspace_bytes() const;
  void run(const BackwardBuffers& buffers, void* stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// As for the forward pass.
[[nodiscard]] size_t workspace_bound(const BackwardProblem& largest);

[[nodiscard]] Explanation explain(const BackwardProblem& problem);

}  // namespace foveal
