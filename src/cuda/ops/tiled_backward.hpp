// The tiled rows of the backward table.
#pragma once

#include "cuda/device/tiled/config.hpp"
#include "cuda/ops/gpu_kernel.hpp"

namespace foveal::cuda {

class TiledBackwardKernel final : public GpuBackwardKernel {
 public:
  explicit TiledBackwardKernel(Family family);

  [[nodiscard]] Refusal why_not(const BackwardProblem&, const DeviceInfo&) const override;
  [[nodiscard]] bool repeats_int8_scores(const BackwardProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::unique_ptr<BackwardLauncher> prepare(const BackwardProblem&,
                                                          const DeviceInfo&) const override;
  [[nodiscard]] size_t workspace_bound(const BackwardProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::vector<Program> programs(const BackwardProblem&,
                                              const DeviceInfo&) const override;

 private:
  /// After a forward kernel of that precision.
  [[nodiscard]] Refusal why_no_room(BackwardProblem problem, Precision forward,
                                    const DeviceInfo& device) const;

  Family family_;
};

}  // namespace foveal::cuda
