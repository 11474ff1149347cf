// The sinks' gradient, for every GPU backward kernel. It is deterministic.
#pragma once

#include <optional>

#include "cuda/device/general/sink_params.hpp"
#include "cuda/runtime/program.hpp"
#include "foveal/backward.hpp"

namespace foveal::cuda {

/// Compiles and launches nothing unless the problem wants that gradient.
class SinkGradient {
 public:
  explicit SinkGradient(const BackwardProblem& problem);

  /// Earlier launches of the queue may write `rows`. The device's context must be current.
  void launch(const BackwardProblem& problem, const BackwardBuffers& buffers, const SinkRows& rows,
              LaunchQueue& queue) const;

  [[nodiscard]] static Program program(int sm);

 private:
  std::optional<Function> function_;
};

}  // namespace foveal::cuda
