// Lists of programs, to be compiled with no GPU.
#pragma once

#include <vector>

#include "core/device_info.hpp"
#include "cuda/runtime/program.hpp"
#include "foveal/backward.hpp"

namespace foveal::cuda {

/// What the planner may run for a valid problem at other lengths too: the first able kernel of
/// each precision that the problem allows. Throws if there is none.
[[nodiscard]] std::vector<Program> programs_for(const AttentionProblem& problem,
                                                const DeviceInfo& device);
/// The same, after each of those forward kernels that can train.
[[nodiscard]] std::vector<Program> programs_for(const BackwardProblem& problem,
                                                const DeviceInfo& device);

/// The common variants and a sample of the others, each once.
[[nodiscard]] std::vector<Program> sample_programs(const DeviceInfo& device);

}  // namespace foveal::cuda
