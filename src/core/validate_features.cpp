// The checks on masks, score terms and sequences.
#include <cmath>
#include <limits>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/mask_checks.hpp"
#include "core/problem.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

using Shape = std::array<int64_t, 4>;

constexpr const TensorChecks& kCheck = kAttentionChecks;

void check_broadcast(const char* name, const TensorDesc& tensor, const Shape& full,
                     const char* axes) {
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] == 1 || tensor.shape[axis] == full[axis]) continue;
    kCheck.reject(name, " is ", short_shape(tensor.shape), ", which does not broadcast to ", axes,
                  " = ", short_shape(full), ". Give each axis that size, or 1.");
  }
}

void check_vector(const char* name, const std::optional<TensorDesc>& tensor, int64_t size) {
  if (!tensor) return;
  kCheck.dtype(name, *tensor, {DType::int32, DType::int64});
  if (tensor->shape != Shape{1, 1, 1, size}) {
    kCheck.reject(name, " is ", short_shape(tensor->shape), ", but the call's sequences need [",
                  size, "]. Pass one length per sequence, and one offset more.");
  }
}

void check_sequences(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  if (extras.key_offsets && !extras.query_offsets) {
    kCheck.reject("cu_seqlens_k was given without cu_seqlens_q. Pass both.");
  }
  if (extras.query_offsets && problem.query.batch() != 1) {
    kCheck.reject("packed sequences need a batch of 1, but q is ", bracketed(problem.query.shape),
                  ". View the tokens as [1, heads, total, dim].");
  }
  if (keys_share_offsets(problem) && problem.query.tokens() != problem.key.tokens()) {
    kCheck.reject("one cu_seqlens cannot describe both ", problem.query.tokens(), " queries and ",
                  problem.key.tokens(), " keys. Pass cu_seqlens=(cu_seqlens_q, cu_seqlens_k).");
  }
  const int64_t count = larger<int64_t>(0, sequence_count(problem));
  check_vector("cu_seqlens_q", extras.query_offsets, count + 1);
  check_vector("cu_seqlens_k", extras.key_offsets, count + 1);
  check_vector("key_lengths", extras.key_lengths, count);
  check_vector("key_starts", extras.key_starts, count);
  check_vector("cache_index", extras.cache_index, count);
}

void check_diagonal(const AttentionProblem& problem) {
  for (const auto reach : {problem.window_left, problem.window_right}) {
    if (reach && *reach < 0) {
      kCheck.reject("window has a side of ", *reach, ". Pass 0 or more, or None for no limit.");
    }
  }
  const Diagonal& diagonal = problem.diagonal;
  if (diagonal.offset != 0 && diagonal.anchor != Anchor::top_left)
    kCheck.reject("the diagonal has an offset. Set its anchor to the top left corner.");
  if (diagonal.offset < -kMaxTokens || diagonal.offset > kMaxTokens) {
    kCheck.reject("the diagonal's offset is ", diagonal.offset, ". Keep it within ", kMaxTokens,
                  " of the top left corner.");
  }
  const auto& extras = problem.extras;
  const bool used = problem.causal || problem.window_left || problem.window_right ||
                    extras.alibi_slopes.has_value();
  if (diagonal.anchor != Anchor::either) {
    if (used) return;
    kCheck.reject("diagonal has no effect without causal, window or alibi_slopes. Leave it unset.");
  }
  const bool lengths_may_differ = extras.key_lengths || extras.key_starts ||
                                  (extras.query_offsets && !keys_share_offsets(problem));
  if (!used || (!lengths_may_differ && problem.query.tokens() == row_keys(problem))) return;
  const char* option = problem.causal ? "causal" : "diagonal";
  kCheck.reject(problem.causal ? "causal=True" : "the diagonal of a window or of ALiBi",
                " is ambiguous for ",
                lengths_may_differ
                    ? "sequences whose keys have lengths of their own"
                    : concat(problem.query.tokens(), " queries and ", row_keys(problem), " keys"),
                ". Pass ", option,
                "=\"top_left\" (the first query is level with the first key, as in PyTorch) or ",
                option, "=\"bottom_right\" (the last is level with the last, as with a cache).");
}

void check_mask_and_bias(const AttentionProblem& problem) {
  const auto [block_queries, block_keys] = problem.mask_block;
  check_mask_block(kCheck, problem.mask_block);
  Shape scores = problem.query.shape;
  scores[3] = row_keys(problem);
  if (const auto& bias = problem.extras.bias) {
    kCheck.floating("bias", *bias);
    check_broadcast("bias", *bias, scores, "[batch, heads, queries, keys]");
  } else if (problem.bias_before_scale) {
    kCheck.reject("bias_before_scale is set, but there is no bias. Pass bias=, or unset it.");
  }
  if (const auto& mask = problem.extras.mask) {
    check_mask_type(kCheck, *mask);
    const bool dense = block_queries == 1 && block_keys == 1;
    check_broadcast(
        "mask", *mask,
        {scores[0], scores[1], ceil_div(scores[2], block_queries), ceil_div(scores[3], block_keys)},
        dense ? "[batch, heads, queries, keys]" : "[batch, heads, query blocks, key blocks]");
  }
  if (const auto& summary = problem.extras.mask_summary) {
    if (!problem.extras.mask) kCheck.reject("mask_summary was given without its mask. Pass both.");
    check_mask_summary(kCheck, *problem.extras.mask, problem.mask_block, *summary);
  }
}

void check_head_tables(const AttentionProblem& problem) {
  const auto check = [&](const char* name, const std::optional<TensorDesc>& table,
                         const TensorDesc& of) {
    if (!table) return;
    kCheck.floating(name, *table);
    check_broadcast(name, *table, {1, 1, sequence_count(problem), of.heads()},
                    "[sequences, heads]");
  };
  const auto& extras = problem.extras;
  check("alibi_slopes", extras.alibi_slopes, problem.query);
  check("sinks", extras.sinks, problem.query);
  check("q_scale", extras.query_scale, problem.query);
  check("k_scale", extras.key_scale, problem.key);
  check("v_scale", extras.value_scale, problem.value);
  if (extras.query_scale && !is_float8(problem.query.dtype)) {
    kCheck.reject("q_scale is for FP8 inputs, but q is ", name_of(problem.query.dtype),
                  ". For the softmax's factor, pass scale=.");
  }
}

void check_dropout(const AttentionProblem& problem) {
  if (std::isnan(problem.dropout) || problem.dropout < 0 || problem.dropout > 1) {
    kCheck.reject("dropout is ", problem.dropout, ". Pass a probability, from 0 to 1.");
  }
  if (const auto& state = problem.extras.dropout_state) {
    kCheck.dtype("dropout_state", *state, {DType::int64});
    if (state->shape != Shape{1, 1, 1, 2}) {
      kCheck.reject("dropout_state is ", short_shape(state->shape),
                    ", but must be [2]. Pass a seed and an offset.");
    }
  } else if (problem.dropout > 0) {
    kCheck.reject("dropout is ", problem.dropout, ", but there is no dropout_state. ",
                  "Pass a seed and an offset, the same in both passes.");
  }
}

void check_workspace_limit(const AttentionProblem& problem) {
  if (!problem.workspace_limit) return;
  if (problem.dropout > 0) {
    fail(ErrorCode::unsupported, "attention: workspace_limit splits a call, which would change ",
         "what dropout drops. Leave one of them unset.");
  }
  if (problem.with_backward) {
    fail(ErrorCode::unsupported, "attention: an input needs a gradient, but the backward pass ",
         "cannot keep to workspace_limit. Leave it unset, or call under torch.no_grad().");
  }
}

}  // namespace

void validate_features(const AttentionProblem& problem) {
  check_sequences(problem);
  check_diagonal(problem);
  check_mask_and_bias(problem);
  check_head_tables(problem);
  check_dropout(problem);
  check_workspace_limit(problem);
  using Limits = std::numeric_limits<float>;
  if (const auto cap = problem.softcap;
      cap && (std::isnan(*cap) || *cap < Limits::min() || *cap > Limits::max())) {
    kCheck.reject("softcap is ", *cap, ". Pass a positive number that fits float32, or None.");
  }
}

void validate_lengths(const Sequences& sequences) {
  const auto check_offsets = [&](const char* name, const ElementView& offsets, int tokens) {
    i64 previous = 0;
    for (i64 i = 0; offsets.present && i <= sequences.count; ++i) {
      const i64 offset = offsets.integer(i);
      if (offset < previous || offset > tokens) {
        kCheck.reject(name, "[", i, "] is ", offset, ", outside [", previous, ", ", tokens,
                      "]. Pass running totals of the lengths.");
      }
      previous = offset;
    }
  };
  check_offsets("cu_seqlens_q", sequences.query_offsets, sequences.queries);
  check_offsets("cu_seqlens_k", sequences.key_offsets, sequences.keys);
  const ElementView& offsets = sequences.key_offsets;
  for (i64 i = 0; i < sequences.count; ++i) {
    i64 room = offsets.present ? offsets.integer(i + 1) - offsets.integer(i) : sequences.keys;
    const auto take = [&](const char* name, const ElementView& counts, const char* what) {
      const i64 keys = counts.present ? counts.integer(i) : 0;
      if (keys < 0 || keys > room) {
        kCheck.reject(name, "[", i, "] is ", keys, ", outside [0, ", room,
                      "]. Pass the number of keys ", what, ".");
      }
      room -= keys;
    };
    take("key_starts", sequences.key_starts, "before the first");
    take("key_lengths", sequences.key_lengths, "in use");
  }
}

}  // namespace foveal
