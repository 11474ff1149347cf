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

  /// As BackwardKernel::workspace_bound(), given the largest problem's configuration.
  [[nodiscard]] static size_t workspace_bound(const BackwardProblem& largest,
                                              const BackwardConfig& config);

  [[nodiscard]] size_t workspace_bytes() const override { return room_.layout.bytes(); }
  void run(const BackwardBuffers& buffers, void* stream) const override;

 private:
  /// The workspace. No part shrinks as the bounds grow.
  struct Room {
    Room(const BackwardProblem& problem, const BackwardConfig& config,
         const SequenceBounds& bounds);

    i64 slots;
    WorkspaceLayout layout;
    Survey::Room survey;
    std::optional<Preparation::Room> preparation;
    WorkspaceLayout::Part<float> row_terms, plain_row_terms, sum_factors;
    WorkspaceLayout::Part<u8> query_sums, query_codes, copied_gradients, copied_queries, fallback;
    WorkspaceLayout::Part<u32> turns, coarse;
  };

  void clear(const TensorDesc& tensor, void* address, LaunchQueue& queue) const;
  void sum_over_keys(const BackwardBuffers& buffers, const Findings& findings,
                     const QuantizedKeys& keys, const SlotArrays& slots, LaunchQueue& queue) const;

  BackwardProblem problem_;
  BackwardConfig config_;
  SequenceBounds bounds_;
  int cached_heads_;
  Room room_;
  Survey survey_;
  Function clear_, start_;
  std::vector<Function> loops_;
  Function finish_;
  std::optional<Preparation> preparation_;
  std::optional<SinkGradient> sink_gradient_;
  /// For calls with a row whose log-sum-exp is too coarse to give its weights.
  std::optional<GeneralBackwardLauncher> fallback_;
};

}  // namespace foveal::cuda
