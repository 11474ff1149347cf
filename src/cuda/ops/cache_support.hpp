// What the tuned GPU kernels need of a cache, and how it is described to them.
#pragma once

#include <string>

#include "core/kernel.hpp"
#include "cuda/device/cache/config.hpp"

namespace foveal::cuda {

/// For a problem that why_unreadable() does not object to.
[[nodiscard]] CacheConfig cache_config_of(const AttentionProblem& problem);

[[nodiscard]] std::string spelling_of(const CacheConfig& config);

/// Why k or v, or their coefficients, cannot be moved by whole words and runs of eight channels.
[[nodiscard]] Refusal why_unreadable(const AttentionProblem& problem);

/// For CI's sample of programs: lengths, and k and v as pages of such codes.
void put_in_pages(AttentionProblem& problem, DType codes, int64_t groups);

}  // namespace foveal::cuda
