#pragma once

#include "common/quantizer_passes.hpp"

namespace foveal::cpu {

void run_quantizer(const Int8Pass& pass, int threads);
void run_quantizer(const ConversionPass& pass, int threads);
void run_quantizer(const ParcelPass& pass, int threads);
void run_quantizer(const StatisticsPasses& passes, int threads);

}  // namespace foveal::cpu
