// The checks on the backward pass.
#include <span>

#include "core/cache_layout.hpp"
#include "core/extras.hpp"
#include "core/overlap.hpp"
#include "core/problem.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

constexpr const TensorChecks& kCheck = kBackwardChecks;

void check_like(const char* name, const TensorDesc& tensor, const char* model_name,
                const TensorDesc& model) {
  kCheck.extent(name, tensor);
  kCheck.device(name, tensor, "q", model.device);
  if (tensor.shape == model.shape) return;
  kCheck.reject(name, " is ", bracketed(tensor.shape), " but ", model_name, " is ",
                bracketed(model.shape), ". Give them one shape.");
}

void check_same_type(const char* name, const TensorDesc& tensor, const char* model_name,
                     const TensorDesc& model) {
  if (tensor.dtype == model.dtype) return;
  kCheck.reject(model_name, " is ", name_of(model.dtype), " but ", name, " is ",
                name_of(tensor.dtype), ". Convert them to one type.");
}

void check_dense_floats(const char* name, const TensorDesc& tensor) {
  kCheck.dtype(name, tensor, {DType::float32});
  const TensorDesc dense = dense_floats(tensor.device, tensor.shape);
  for (size_t axis = 0; axis < 4 && !tensor.empty(); ++axis) {
    if (stride_bytes(tensor, axis) == stride_bytes(dense, axis)) continue;
    kCheck.reject(name, " has strides ", bracketed(tensor.strides), ". Pass a contiguous tensor.");
  }
}

void check_term_gradient(const char* name, const std::optional<TensorDesc>& gradient,
                         const char* term_name, const std::optional<TensorDesc>& term) {
  if (!gradient) return;
  if (!term) {
    kCheck.reject("the gradient of ", term_name, " is wanted, but the call has no ", term_name,
                  ". Pass the forward call's options.");
  }
  check_like(name, *gradient, term_name, *term);
  check_dense_floats(name, *gradient);
}

struct NamedBuffer {
  const char* name;
  const TensorDesc* tensor;  ///< Null if the problem has none.
  const void* address;
};

NamedBuffer operand_if_any(const char* name, const std::optional<TensorDesc>& tensor,
                           const void* address) {
  return {name, tensor ? &*tensor : nullptr, address};
}

void check_address(const NamedBuffer& operand) {
  if (operand.tensor == nullptr) {
    if (operand.address == nullptr) return;
    kCheck.reject(operand.name,
                  " was given to a plan made without it. Describe it in the problem.");
  }
  if (operand.tensor->empty()) return;
  kCheck.address(operand.name, operand.address, operand.tensor->alignment_bytes);
}

void check_apart(const NamedBuffer& operand, std::span<const NamedBuffer> written) {
  check_address(operand);
  for (const NamedBuffer& other : written) {
    if (operand.tensor == nullptr || other.tensor == nullptr) continue;
    if (may_overlap(*operand.tensor, operand.address, *other.tensor, other.address)) {
      kCheck.reject(other.name, " shares memory with ", operand.name,
                    ". Give each gradient memory of its own.");
    }
  }
}

}  // namespace

void validate_row_statistic(const char* name, const TensorDesc& tensor, const TensorDesc& query) {
  kCheck.extent(name, tensor);
  kCheck.device(name, tensor, "q", query.device);
  if (const auto needed = lse_like(query).shape; tensor.shape != needed) {
    kCheck.reject(name, " is [", join(std::span(tensor.shape).subspan(1)),
                  "], but [batch, heads, queries] is [", join(std::span(needed).subspan(1)),
                  "]. Pass a tensor of that shape.");
  }
  check_dense_floats(name, tensor);
}

void validate(const BackwardProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  validate(forward);
  if (forward.staged != StagedOperands{})
    kCheck.reject("an operand was quantised beforehand, and has no gradient. Pass its tensor.");
  if (const char* feature = cache_feature_of(forward)) {
    fail(ErrorCode::unsupported, "attention_backward: there is no backward pass with ", feature,
         ". Pass plain k and v.");
  }
  if (problem.merged && forward.precision != Precision::exact) {
    fail(ErrorCode::unsupported, "attention_backward: merged results cannot be computed again, ",
         "as those of an 8-bit kernel may have to be. Pass precision=\"exact\".");
  }
  if (forward.lse_only_merged) kCheck.reject("it needs a true log-sum-exp. Unset lse_only_merged.");
  if (!forward.with_lse) {
    kCheck.reject("the forward problem returns no log-sum-exp. Set with_lse in both passes.");
  }
  if (forward.with_peaks) {
    kCheck.reject("it takes no peak weights. Unset with_peaks, and pass the precision exact.");
  }
  if (forward.workspace_limit) {
    fail(ErrorCode::unsupported, "attention_backward: it cannot keep to workspace_limit. ",
         "Leave that unset in the forward problem.");
  }
  check_like("grad_out", problem.output_gradient, "out", forward.output);
  if (!is_float8(problem.output_gradient.dtype))
    check_same_type("grad_out", problem.output_gradient, "out", forward.output);

  const auto check_gradient = [&](const char* name, const TensorDesc& gradient,
                                  const char* input_name, const TensorDesc& input) {
    check_like(name, gradient, input_name, input);
    kCheck.floating(name, gradient);
    check_same_type(name, gradient, "grad_q", problem.query_gradient);
    kCheck.writable(name, gradient);
  };
  check_gradient("grad_q", problem.query_gradient, "q", forward.query);
  check_gradient("grad_k", problem.key_gradient, "k", forward.key);
  check_gradient("grad_v", problem.value_gradient, "v", forward.value);

  const auto& optional = problem.optional;
  const auto& extras = forward.extras;
  if (optional.lse) validate_row_statistic("grad_lse", *optional.lse, forward.query);
  check_term_gradient("grad_bias", optional.bias, "bias", extras.bias);
  check_term_gradient("grad_mask", optional.mask, "mask", extras.mask);
  check_term_gradient("grad_sinks", optional.sinks, "sinks", extras.sinks);
  for (const auto& [name, scalar] : {std::pair{"score_amax", &optional.score_amax},
                                     std::pair{"weight_scale", &optional.weight_scale},
                                     std::pair{"score_scale", &optional.score_scale}}) {
    if (!*scalar) continue;
    check_like(name, **scalar, "a scalar", dense_floats(forward.query.device, {1, 1, 1, 1}));
    check_dense_floats(name, **scalar);
  }
  if (optional.weight_scale.has_value() != optional.score_scale.has_value())
    kCheck.reject("only one of weight_scale and score_scale is given. Pass both, or neither.");
  if (optional.weight_scale &&
      !(is_float8(forward.query.dtype) && is_float8(problem.output_gradient.dtype))) {
    kCheck.reject("weight_scale is for FP8 inputs with an FP8 grad_out. Leave it out.");
  }
  if (optional.mask && extras.mask &&
      (extras.mask->dtype == DType::boolean ||
       forward.mask_block != std::array<int64_t, 2>{1, 1})) {
    kCheck.reject("a boolean or block mask has no gradient. Pass a dense additive mask.");
  }
}

void validate(const BackwardProblem& problem, const BackwardBuffers& buffers,
              size_t workspace_bytes) {
  if (workspace_bytes > 0) kCheck.address("the workspace", buffers.workspace, kMaxAlignmentBytes);
  const auto& optional = problem.optional;
  const std::array written{
      NamedBuffer{"grad_q", &problem.query_gradient, buffers.query_gradient},
      NamedBuffer{"grad_k", &problem.key_gradient, buffers.key_gradient},
      NamedBuffer{"grad_v", &problem.value_gradient, buffers.value_gradient},
      operand_if_any("grad_bias", optional.bias, buffers.optional.bias),
      operand_if_any("grad_mask", optional.mask, buffers.optional.mask),
      operand_if_any("grad_sinks", optional.sinks, buffers.optional.sinks),
      operand_if_any("score_amax", optional.score_amax, buffers.optional.score_amax),
  };
  for (size_t i = 0; i < written.size(); ++i) check_apart(written[i], std::span(written).first(i));

  const AttentionProblem& forward = problem.forward;
  TensorDesc lse = lse_like(forward.query);
  lse.alignment_bytes = sizeof(float);
  for (const NamedBuffer& read :
       {NamedBuffer{"q", &forward.query, buffers.forward.query},
        NamedBuffer{"k", &forward.key, buffers.forward.key},
        NamedBuffer{"v", &forward.value, buffers.forward.value},
        NamedBuffer{"out", &forward.output, buffers.forward.output},
        NamedBuffer{"lse", &lse, buffers.forward.lse},
        NamedBuffer{"grad_out", &problem.output_gradient, buffers.output_gradient},
        operand_if_any("grad_lse", optional.lse, buffers.optional.lse),
        operand_if_any("weight_scale", optional.weight_scale, buffers.optional.weight_scale),
        operand_if_any("score_scale", optional.score_scale, buffers.optional.score_scale)}) {
    check_apart(read, written);
  }
  for (const Extra& extra : kExtras) {
    check_apart(operand_if_any(extra.name, forward.extras.*extra.tensor,
                               buffers.forward.extras.*extra.address),
                written);
  }
  if (may_overlap(forward.query, buffers.forward.query, forward.output, buffers.forward.output)) {
    kCheck.reject("out shares memory with q, whose values are needed. Give out its own memory.");
  }
}

}  // namespace foveal
