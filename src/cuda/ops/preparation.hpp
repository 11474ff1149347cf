// The launches that turn K and V into operands for the tensor cores, in the workspace.
#pragma once

#include "cuda/device/prepare/params.hpp"
#include "cuda/ops/survey.hpp"

namespace foveal::cuda {

[[nodiscard]] Program program_of(const PrepareConfig& config, int sm);
[[nodiscard]] Program widening_program(DType input, int sm);

struct QuantizedOperands {
  QuantizedKeys keys;
  QuantizedValues values;
  HeadReach* reaches;
};

/// K, V or both to 8 bits.
class Preparation {
 public:
  /// The bounds must allow for at least one tile.
  Preparation(const AttentionProblem& problem, const PrepareConfig& config,
              const SequenceBounds& bounds, WorkspaceLayout& layout);

  /// The device's context must be current.
  [[nodiscard]] QuantizedOperands launch(const AttentionBuffers& buffers, const Findings& findings,
                                         LaunchQueue& queue, const StoredCache& cache = {}) const;
  /// The same for a staged result, which lies in the caller's memory.
  void launch_into(const QuantizedOperands& results, const AttentionBuffers& buffers,
                   const Findings& findings, LaunchQueue& queue,
                   const StoredCache& cache = {}) const;

 private:
  Function summarize_;
  Function encode_;
  PrepareParams params_;  ///< Without addresses.
  unsigned blocks_;
  WorkspaceLayout::Part<ChannelSummary> summaries_;
  WorkspaceLayout::Part<HeadCounts> counts_;
  WorkspaceLayout::Part<HeadReach> reaches_;
  WorkspaceLayout::Part<u8> key_codes_, value_codes_;
  WorkspaceLayout::Part<float> key_scales_, key_means_, code_sums_;
  WorkspaceLayout::Part<ChannelMap> value_channels_;
};

/// The first tokens of an FP8 tensor to float16.
class Widening {
 public:
  Widening(const TensorDesc& tensor, int tokens, WorkspaceLayout& layout);

  [[nodiscard]] const TensorDesc& result() const { return result_; }

  /// Returns the result's address. The device's context must be current.
  [[nodiscard]] const void* launch(const void* tensor, void* workspace, LaunchQueue& queue) const;

 private:
  Function widen_;
  TensorDesc result_;
  WidenParams params_;  ///< Without addresses.
  WorkspaceLayout::Part<u8> copy_;
};

}  // namespace foveal::cuda
