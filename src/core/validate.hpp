// Checks that hold on every device. Each throws ErrorCode::invalid_argument.
#pragma once

#include "common/sequences.hpp"
#include "core/tensor_checks.hpp"
#include "foveal/backward.hpp"

namespace foveal {

inline constexpr TensorChecks kAttentionChecks("attention");
inline constexpr TensorChecks kBackwardChecks("attention_backward");

void validate(const AttentionProblem& problem);

/// The part of validate() that concerns masks, score terms and sequences.
void validate_features(const AttentionProblem& problem);

/// What the lengths and offsets hold. The host must be able to read them.
void validate_lengths(const Sequences& sequences);

/// For a valid problem: the buffers are there, aligned as promised, and the output harms no input.
void validate(const AttentionProblem& problem, const AttentionBuffers& buffers,
              size_t workspace_bytes);

void validate(const BackwardProblem& problem);

/// The tensor is laid out as the log-sum-exp of these queries is.
void validate_row_statistic(const char* name, const TensorDesc& tensor, const TensorDesc& query);

/// For a valid problem: the buffers are there, aligned as promised, and each gradient lies apart.
void validate(const BackwardProblem& problem, const BackwardBuffers& buffers,
              size_t workspace_bytes);

}  // namespace foveal
