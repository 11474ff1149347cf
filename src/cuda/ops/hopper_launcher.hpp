// The launches of the Hopper forward kernel for one problem.
#pragma once

#include <optional>

#include "core/kernel.hpp"
#include "cuda/device/hopper/params.hpp"
#include "cuda/ops/preparation.hpp"

namespace foveal::cuda {

/// The programs that a configuration runs.
[[nodiscard]] std::vector<Program> programs_of(const ForwardConfig& config);

class HopperLauncher final : public Launcher {
 public:
  HopperLauncher(const AttentionProblem& problem, const ForwardConfig& config,
                 const TileSchedule& schedule);

  [[nodiscard]] size_t workspace_bytes() const override;
  void run(const AttentionBuffers& given, void* stream) const override;

 private:
  ForwardParams params_;  ///< Without addresses.
  ForwardConfig config_;
  TensorDesc key_, value_;
  int first_key_;  ///< The first that some query sees. The kernels count keys from it.
  Function forward_;
  std::optional<Preparation> preparation_;
};

}  // namespace foveal::cuda
