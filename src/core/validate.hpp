// Checks that hold on every device. Each throws ErrorCode::invalid_argument.
#pragma once

#include "common/sequences.hpp"
#include "core/tensor_checks.hpp"
#include "foveal/attention.hpp"

namespace foveal {

inline constexpr TensorChecks kAttentionChecks("attention");

void validate(const AttentionProblem& problem);

/// The part of validate() that concerns masks, score terms and sequences.
void validate_features(const AttentionProblem& problem);

/// What the lengths and offsets hold. The host must be able to read them.
void validate_lengths(const Sequences& sequences);

/// For a valid problem: the buffers are there, aligned as promised, and the output harms no input.
void validate(const AttentionProblem& problem, const AttentionBuffers& buffers,
              size_t workspace_bytes);

}  // namespace foveal
