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
  /// Its parts of the workspace.
  struct Room {
    Room(const AttentionProblem& problem, const PrepareConfig& config, const SequenceBounds& bounds,
         WorkspaceLayout& layout);

    WorkspaceLayout::Part<ChannelSummary> summaries;
    WorkspaceLayout::Part<HeadCounts> counts;
    WorkspaceLayout::Part<HeadReach> reaches;
    WorkspaceLayout::Part<u8> key_codes, value_codes;
    WorkspaceLayout::Part<float> key_scales, key_means, code_sums;
    WorkspaceLayout::Part<ChannelMap> value_channels;
  };

  /// The bounds must allow for at least one tile.
  Preparation(const AttentionProblem& problem, const PrepareConfig& config,
              const SequenceBounds& bounds, const Room& room);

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
  Room room_;
};

/// The first tokens of an FP8 tensor to float16.
class Widening {
 public:
  using Room = WorkspaceLayout::Part<u8>;

  [[nodiscard]] static Room reserve(const TensorDesc& tensor, int tokens, WorkspaceLayout& layout);

  Widening(const TensorDesc& tensor, int tokens, Room room);

  [[nodiscard]] const TensorDesc& result() const { return result_; }

  /// Returns the result's address. The device's context must be current.
  [[nodiscard]] const void* launch(const void* tensor, void* workspace, LaunchQueue& queue) const;

 private:
  Function widen_;
  TensorDesc result_;
  WidenParams params_;  ///< Without addresses.
  Room copy_;
};

}  // namespace foveal::cuda
