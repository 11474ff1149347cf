// The launches of a tiled forward kernel for one problem.
#pragma once

#include <optional>

#include "core/kernel.hpp"
#include "cuda/device/tiled/params.hpp"
#include "cuda/ops/preparation.hpp"

namespace foveal::cuda {

class TiledLauncher final : public Launcher {
 public:
  TiledLauncher(const AttentionProblem& problem, const ForwardConfig& config,
                const DeviceInfo& device);

  /// As Kernel::workspace_bound(), given the largest problem's configuration.
  [[nodiscard]] static size_t workspace_bound(const AttentionProblem& largest, ForwardConfig config,
                                              const DeviceInfo& device);

  [[nodiscard]] size_t workspace_bytes() const override { return room_.layout.bytes(); }
  void run(const AttentionBuffers& buffers, void* stream) const override;

 private:
  /// The workspace. No part shrinks as the bounds or the workers grow.
  struct Room {
    Room(const AttentionProblem& problem, const ForwardConfig& config, const SequenceBounds& bounds,
         int workers);

    WorkspaceLayout layout;
    Survey::Room survey;
    std::optional<Preparation::Room> preparation;
    std::optional<Widening::Room> wide_keys, wide_values;
    std::optional<WorkspaceLayout::Part<u8>> shelves;
  };

  /// K or V for one of Hopper's 16-bit products.
  [[nodiscard]] TensorMap map_of(const TensorDesc& tensor, const std::optional<Widening>& widening,
                                 const void* address, void* workspace, LaunchQueue& queue) const;

  AttentionProblem problem_;
  ForwardConfig config_;
  SequenceBounds bounds_;
  ForwardParams params_;  ///< Without addresses.
  int workers_;
  Room room_;
  Survey survey_;
  std::optional<Preparation> preparation_;
  std::optional<Widening> wide_keys_, wide_values_;
  Function forward_;
};

}  // namespace foveal::cuda
