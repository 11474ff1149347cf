// The sinks' gradient, for every GPU backward kernel. It is deterministic.
#pragma once

#include <optional>

#include "cuda/runtime/program.hpp"
#include "foveal/backward.hpp"

namespace foveal::cuda {

/// Compiles and launches nothing unless the problem wants that gradient.
class SinkGradient {
 public:
  explicit SinkGradient(const BackwardProblem& problem);

  /// `row_terms` is dO · O - d lse, contiguous [batch, heads, queries]. Earlier launches of the
  /// queue may write it. The device's context must be current.
  void launch(const BackwardProblem& problem, const BackwardBuffers& buffers,
              const float* row_terms, LaunchQueue& queue) const;

  [[nodiscard]] static Program program(int sm);

 private:
  std::optional<Function> function_;
};

}  // namespace foveal::cuda
