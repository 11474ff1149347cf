// The launches that quantise one tensor into the tiled kernels' layout.
#pragma once

#include "core/staged_layout.hpp"
#include "cuda/device/prepare/params.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

/// The call that would prepare the tensor, as K or as V, in the same way.
[[nodiscard]] AttentionProblem self_attention_of(const StagingProblem& problem);

[[nodiscard]] std::vector<Program> programs_of(const StagingProblem& problem, int sm);

[[nodiscard]] std::unique_ptr<Stager> make_tiled_stager(const StagingProblem& problem,
                                                        const TensorDesc& words);

}  // namespace foveal::cuda
