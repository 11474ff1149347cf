// The last GPU row of the backward table: slow, but it runs what the tuned kernel refuses.
#pragma once

#include "core/workspace.hpp"
#include "cuda/device/general/params.hpp"
#include "cuda/ops/gpu_kernel.hpp"
#include "cuda/ops/sink_gradient.hpp"

namespace foveal::cuda {

class GeneralBackwardLauncher final : public BackwardLauncher {
 public:
  /// The workspace. It grows with the rows.
  struct Room {
    explicit Room(const BackwardProblem& problem);

    i64 rows;
    WorkspaceLayout layout;
    WorkspaceLayout::Part<float> row_terms;
    WorkspaceLayout::Part<RowMass> masses;
  };

  GeneralBackwardLauncher(const BackwardProblem& problem, const DeviceInfo& device);

  [[nodiscard]] static Program program(const BackwardProblem& problem, int sm);

  [[nodiscard]] size_t workspace_bytes() const override { return room_.layout.bytes(); }
  void run(const BackwardBuffers& buffers, void* stream) const override;

  /// With `only_if`, it replaces another kernel's gradients if that word on the device is not 0.
  /// The device's context must be current.
  void launch(const BackwardBuffers& buffers, const u32* only_if, LaunchQueue& queue) const;

 private:
  BackwardProblem problem_;
  Function find_row_terms_, sum_;
  SinkGradient sinks_;
  Room room_;
};

class GeneralBackwardKernel final : public GpuBackwardKernel {
 public:
  GeneralBackwardKernel() : GpuBackwardKernel("general_backward") {}

  [[nodiscard]] Refusal why_not(const BackwardProblem& problem,
                                const DeviceInfo& device) const override;
  [[nodiscard]] std::unique_ptr<BackwardLauncher> prepare(const BackwardProblem& problem,
                                                          const DeviceInfo& device) const override;
  [[nodiscard]] size_t workspace_bound(const BackwardProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::vector<Program> programs(const BackwardProblem&,
                                              const DeviceInfo&) const override;

  /// A narrow, a common and the widest one, for this compute capability.
  [[nodiscard]] static std::vector<Program> sample_programs(int sm);
};

}  // namespace foveal::cuda
