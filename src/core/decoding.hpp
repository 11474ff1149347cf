// What the decode kernels of all devices have in common when the planner asks them.
#pragma once

#include "core/kernel.hpp"
#include "core/problem.hpp"

namespace foveal {

/// The query rows that read one K/V head of a typical sequence.
[[nodiscard]] inline int64_t rows_per_key_head(const AttentionProblem& problem) {
  return typical_mask(problem).queries * problem.query.heads() /
         larger<int64_t>(1, problem.key.heads());
}

[[nodiscard]] inline Refusal why_not_decoding(const AttentionProblem& problem) {
  if (problem.dropout > 0) return refuse("has no dropout");
  if (problem.with_peaks) return refuse("finds no peak weights");
  if (problem.whole_heads) return refuse("splits heads, but whole_heads is set");
  if (problem.unsplit_keys) return refuse("splits the keys, which the call forbids");
  return std::nullopt;
}

[[nodiscard]] inline Refusal why_too_many_rows(const AttentionProblem& problem, int64_t most) {
  if (problem.with_backward) return refuse("is for inference, but an input needs a gradient");
  if (const int64_t rows = rows_per_key_head(problem); rows > most)
    return refuse("is for up to ", most, " query rows to a K/V head, but there are ", rows);
  return std::nullopt;
}

}  // namespace foveal
