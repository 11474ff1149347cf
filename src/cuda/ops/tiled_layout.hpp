// Operands that are quantised beforehand for the tiled kernels. A head holds the arrays of
// QuantizedKeys or QuantizedValues one after the other, as if it were the only head.
#pragma once

#include "core/staged_layout.hpp"
#include "cuda/device/operands.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

class TiledLayout final : public StagedLayout {
 public:
  static constexpr const char* kName = "cuda";

  TiledLayout() : StagedLayout(kName, DeviceKind::cuda) {}

  [[nodiscard]] Refusal why_not(const StagingProblem& problem,
                                const DeviceInfo& device) const override;
  [[nodiscard]] int64_t head_words(Operand operand, int64_t tokens, int64_t dim) const override;
  [[nodiscard]] std::unique_ptr<Stager> prepare(const StagingProblem& problem,
                                                const DeviceInfo& device) const override;
  void dequantize(Operand operand, int64_t tokens, int64_t dim, const void* words,
                  float* numbers) const override;

  /// Of the common variants.
  [[nodiscard]] static std::vector<Program> programs(int sm);
};

// The words of a tensor, as the kernels see them. The first has no address.
[[nodiscard]] TensorView staged_query(const TensorDesc& query, const TensorDesc& words);
[[nodiscard]] QuantizedKeys staged_keys(const TensorDesc& key, const TensorDesc& words,
                                        const void* address);
[[nodiscard]] QuantizedValues staged_values(const TensorDesc& value, const TensorDesc& words,
                                            const void* address);

}  // namespace foveal::cuda
