// What follows from a valid problem.
#pragma once

#include <cstdint>
#include <string>

#include "common/sequences.hpp"
#include "foveal/backward.hpp"
#include "foveal/staging.hpp"

namespace foveal {

/// Kernels count tokens in 32 bits, and add a query index to a key offset.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 30) - 1024;

/// The sequence that has all of the tensors' tokens.
[[nodiscard]] Sequence whole_sequence(const AttentionProblem& problem);

[[nodiscard]] inline Mask mask_of(const AttentionProblem& problem) {
  return whole_sequence(problem).mask;
}

/// Lengths are not known to a plan, so packed sequences are taken to be equally long.
[[nodiscard]] Mask typical_mask(const AttentionProblem& problem);

/// Zero for an axis of one element, whose stride may be anything.
[[nodiscard]] int64_t stride_bytes(const TensorDesc& tensor, size_t axis);

[[nodiscard]] int64_t element_count(const TensorDesc& tensor);

/// Contiguous float32.
[[nodiscard]] TensorDesc dense_floats(Device device, const std::array<int64_t, 4>& shape);

/// Contiguous float32 [1, batch, heads, queries].
[[nodiscard]] TensorDesc lse_like(const TensorDesc& query);

/// Whether there is a bias or an additive mask.
[[nodiscard]] bool has_added_term(const AttentionProblem& problem);

/// The factor on Q·K, in natural-log units.
[[nodiscard]] double scale_of(const AttentionProblem& problem);

/// The query-key pairs of one head that the mask keeps.
[[nodiscard]] double visible_pairs(const Mask& mask);

/// Without its leading axes of one element, as the caller would have written it.
[[nodiscard]] std::string short_shape(const std::array<int64_t, 4>& shape);

/// "[2, 32, 4096, 128] bfloat16"
[[nodiscard]] std::string describe(const TensorDesc& tensor);

struct ProblemHash {
  size_t operator()(const AttentionProblem& problem) const;
  size_t operator()(const BackwardProblem& problem) const { return (*this)(problem.forward); }
  size_t operator()(const StagingProblem& problem) const {
    return (*this)(AttentionProblem{.key = problem.tensor});
  }
};

}  // namespace foveal
