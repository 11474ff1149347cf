// What follows from a valid problem.
#pragma once

#include <cstdint>
#include <string>

#include "common/mask.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// Kernels count tokens in 32 bits, and add a query index to a key offset.
inline constexpr int64_t kMaxTokens = (int64_t{1} << 30) - 1024;

[[nodiscard]] Mask mask_of(const AttentionProblem& problem);

/// The factor on Q·K, in natural-log units.
[[nodiscard]] double scale_of(const AttentionProblem& problem);

/// The query-key pairs of one head that the mask keeps.
[[nodiscard]] double visible_pairs(const Mask& mask);

/// "[2, 32, 4096, 128] bfloat16"
[[nodiscard]] std::string describe(const TensorDesc& tensor);

struct ProblemHash {
  size_t operator()(const AttentionProblem& problem) const;
};

}  // namespace foveal
