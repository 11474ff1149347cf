#pragma once

#include "common/mask_summary.hpp"

namespace foveal::cpu {

/// `summary` is one without bits.
void summarize_mask(const MaskSummary& summary, const ElementView& mask, int threads);

}  // namespace foveal::cpu
