// The last GPU row of the kernel table: slow, but it runs what the tuned kernels refuse.
#pragma once

#include "cuda/ops/gpu_kernel.hpp"

namespace foveal::cuda {

class GeneralForwardKernel final : public GpuKernel {
 public:
  GeneralForwardKernel() : GpuKernel("general_exact", Precision::exact) {}

  [[nodiscard]] Refusal why_not(const AttentionProblem& problem,
                                const DeviceInfo& device) const override;
  [[nodiscard]] Refusal why_slower(const AttentionProblem& problem,
                                   const DeviceInfo& device) const override;
  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem& problem,
                                                  const DeviceInfo& device) const override;
  [[nodiscard]] size_t workspace_bound(const AttentionProblem&, const DeviceInfo&) const override {
    return 0;
  }
  [[nodiscard]] std::vector<Program> programs(const AttentionProblem&,
                                              const DeviceInfo&) const override;

  /// Each input type and each width once, for this compute capability.
  [[nodiscard]] static std::vector<Program> sample_programs(int sm);
};

}  // namespace foveal::cuda
