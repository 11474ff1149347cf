// The two launches that turn K, and optionally V, into 8-bit operands in the workspace.
#pragma once

#include "core/kernel.hpp"
#include "core/workspace.hpp"
#include "cuda/device/prepare/params.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

[[nodiscard]] Program program_of(const PrepareConfig& config, const std::string& target);

struct QuantizedOperands {
  QuantizedKeys keys;
  QuantizedValues values;
};

class Preparation {
 public:
  /// The problem must have at least one visible key.
  Preparation(const AttentionProblem& problem, const PrepareConfig& config,
              const std::string& target);

  /// The blocks of each launch.
  [[nodiscard]] static int64_t blocks(const AttentionProblem& problem, bool with_values);

  [[nodiscard]] size_t workspace_bytes() const { return layout_.bytes(); }

  /// The device's context must be current.
  [[nodiscard]] QuantizedOperands launch(const AttentionBuffers& buffers, void* stream) const;

 private:
  struct Offsets {
    size_t summaries, counts;
    size_t key_codes, key_scales, key_means;
    size_t value_codes, value_channels;
  };

  Function summarize_;
  Function encode_;
  unsigned blocks_;
  PrepareParams params_;  ///< Without addresses.
  WorkspaceLayout layout_;
  Offsets offsets_{};
};

}  // namespace foveal::cuda
