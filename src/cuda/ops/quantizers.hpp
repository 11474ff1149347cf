#pragma once

#include <vector>

#include "common/quantizer_passes.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

/// Each kernel, for both kinds of layout, and for the oldest GPU that takes each.
[[nodiscard]] std::vector<Program> quantizer_programs(int sm);

void run_quantizer(const Int8Pass& pass, int device_index, void* stream);
void run_quantizer(const ConversionPass& pass, int device_index, void* stream);
void run_quantizer(const ParcelPass& pass, int device_index, void* stream);
void run_quantizer(const StatisticsPasses& passes, int device_index, void* stream);

}  // namespace foveal::cuda
