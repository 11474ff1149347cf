#pragma once

#include "core/kernel.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

/// Splits the keys of a few queries over the whole device.
class DecodeKernel final : public Kernel {
 public:
  DecodeKernel() : Kernel("mma_decode", DeviceKind::cuda, Precision::exact) {}

  [[nodiscard]] Refusal why_not(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] Refusal why_slower(const AttentionProblem&, const DeviceInfo&) const override;
  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem&,
                                                  const DeviceInfo&) const override;

  [[nodiscard]] static std::vector<Program> sample_programs();
};

}  // namespace foveal::cuda
