// Checks that hold on every device. Each throws ErrorCode::invalid_argument.
#pragma once

#include "foveal/attention.hpp"

namespace foveal {

void validate(const AttentionProblem& problem);

/// For a valid problem: the buffers are there, aligned as promised, and the output harms no input.
void validate(const AttentionProblem& problem, const AttentionBuffers& buffers,
              size_t workspace_bytes);

}  // namespace foveal
