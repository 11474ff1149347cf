// The last GPU row of the backward table: slow, but it runs what the tuned kernel refuses.
#pragma once

#include "core/backward_kernel.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

class GeneralBackwardKernel final : public BackwardKernel {
 public:
  GeneralBackwardKernel() : BackwardKernel("general_backward", DeviceKind::cuda) {}

  [[nodiscard]] Refusal why_not(const BackwardProblem& problem,
                                const DeviceInfo& device) const override;
  [[nodiscard]] std::unique_ptr<BackwardLauncher> prepare(const BackwardProblem& problem,
                                                          const DeviceInfo& device) const override;

  /// A narrow, a common and the widest one, for this compute capability.
  [[nodiscard]] static std::vector<Program> sample_programs(int sm);
};

}  // namespace foveal::cuda
