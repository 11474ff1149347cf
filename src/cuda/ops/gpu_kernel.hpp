// The rows of the kernel tables that compile their code on first use.
#pragma once

#include "core/backward_kernel.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

class GpuKernel : public Kernel {
 public:
  GpuKernel(std::string name, Precision precision)
      : Kernel(std::move(name), DeviceKind::cuda, precision) {}

  /// All that prepare() compiles. Pure.
  [[nodiscard]] virtual std::vector<Program> programs(const AttentionProblem&,
                                                      const DeviceInfo&) const = 0;
};

class GpuBackwardKernel : public BackwardKernel {
 public:
  explicit GpuBackwardKernel(std::string name)
      : BackwardKernel(std::move(name), DeviceKind::cuda) {}

  [[nodiscard]] virtual std::vector<Program> programs(const BackwardProblem&,
                                                      const DeviceInfo&) const = 0;
};

}  // namespace foveal::cuda
