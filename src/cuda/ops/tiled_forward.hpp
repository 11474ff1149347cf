// The tiled rows of the kernel table: what they accept, and when they pay.
#pragma once

#include "cuda/device/tiled/config.hpp"
#include "cuda/ops/gpu_kernel.hpp"

namespace foveal::cuda {

class TiledForwardKernel final : public GpuKernel {
 public:
  TiledForwardKernel(Family family, Precision precision);

  [[nodiscard]] Refusal why_not(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] Refusal why_slower(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] bool multiplies_fp8() const override { return family_ == Family::hopper; }
  [[nodiscard]] std::string staged_layout() const override;
  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem&,
                                                  const DeviceInfo&) const override;
  [[nodiscard]] size_t workspace_bound(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::vector<Program> programs(const AttentionProblem&,
                                              const DeviceInfo&) const override;

 private:
  Family family_;
};

}  // namespace foveal::cuda
