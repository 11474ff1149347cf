// The launch that writes a mask's summary.
#pragma once

#include "common/mask_summary.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

[[nodiscard]] Program mask_summary_program(DType mask, int sm);

class MaskSummarizer {
 public:
  /// Compiles, unless this process has done so before.
  MaskSummarizer(DType mask, int device_index);

  /// Both have their addresses. The device's context must be current.
  void launch(const MaskSummary& summary, const ElementView& mask, LaunchQueue& queue) const;

 private:
  Function by_thread_, by_warp_;
};

/// A launch outside any plan.
void summarize_mask(const MaskSummary& summary, const ElementView& mask, int device_index,
                    void* stream);

}  // namespace foveal::cuda
