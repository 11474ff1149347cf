#pragma once

#include "cuda/ops/gpu_kernel.hpp"

namespace foveal::cuda {

/// Splits the keys of a few queries over the whole device.
class DecodeKernel final : public GpuKernel {
 public:
  DecodeKernel() : GpuKernel("mma_decode", Precision::exact) {}

  [[nodiscard]] Refusal why_not(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] Refusal why_slower(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem&,
                                                  const DeviceInfo&) const override;
  [[nodiscard]] size_t workspace_bound(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::vector<Program> programs(const AttentionProblem&,
                                              const DeviceInfo&) const override;

  [[nodiscard]] static std::vector<Program> sample_programs(const DeviceInfo& device);
};

}  // namespace foveal::cuda
