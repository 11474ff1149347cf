// The launches of a tiled backward kernel for one problem.
#pragma once

#include <optional>

#include "core/backward_kernel.hpp"
#include "cuda/device/tiled/backward/params.hpp"
#include "cuda/ops/general_backward.hpp"
#include "cuda/ops/preparation.hpp"

namespace foveal::cuda {

class TiledBackwardLauncher final : public BackwardLauncher {
 public:
  TiledBackwardLauncher(const BackwardProblem& problem, const BackwardConfig& config,
                        const DeviceInfo& device);

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }
  void run(const BackwardBuffers& buffers, void* stream) const override;

 private:
  void clear(const TensorDesc& tensor, void* address, LaunchQueue& queue) const;
  void sum_over_keys(const BackwardBuffers& buffers, const Findings& findings,
                     const QuantizedKeys& keys, const SlotArrays& slots, LaunchQueue& queue) const;

  BackwardProblem problem_;
  BackwardConfig config_;
  SequenceBounds bounds_;
  int cached_heads_;
  i64 slots_;
  WorkspaceLayout layout_;
  Survey survey_;
  Function clear_, start_;
  std::vector<Function> loops_;
  Function finish_;
  std::optional<Preparation> preparation_;
  std::optional<SinkGradient> sink_gradient_;
  WorkspaceLayout::Part<float> row_terms_, plain_row_terms_, sum_factors_;
  WorkspaceLayout::Part<u8> query_sums_, query_codes_, copied_gradients_, copied_queries_;
  WorkspaceLayout::Part<u32> turns_, coarse_;
  /// For calls with a row whose log-sum-exp is too coarse to give its weights.
  std::optional<GeneralBackwardLauncher> fallback_;
  WorkspaceLayout::Part<u8> fallback_workspace_;
};

}  // namespace foveal::cuda
