// What the host tells the kernels that look at masks and lengths before attention starts.
#pragma once

#include "common/mask_summary.hpp"

namespace foveal::cuda {

inline constexpr int kSurveyThreads = 256;

struct SummaryParams {
  MaskSummary summary;
  ElementView mask;
};

}  // namespace foveal::cuda
