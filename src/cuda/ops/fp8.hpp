// The FP8 operations on a GPU. No pass is empty.
#pragma once

#include <vector>

#include "common/fp8_passes.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

void run_fp8(const fp8::ConversionPass& pass, int device_index, void* stream);
void run_fp8(const fp8::SumPass& pass, int device_index, void* stream);
void run_fp8(const fp8::NormPass& pass, int device_index, void* stream);
void run_fp8(const fp8::NormBackwardPass& pass, int device_index, void* stream);
void run_fp8(const fp8::ScalePass& pass, int device_index, void* stream);

/// Of its partial sums.
[[nodiscard]] i64 parts_of(const fp8::NormBackwardPass& pass, int device_index);

/// A sample of the variants.
[[nodiscard]] std::vector<Program> fp8_programs(int sm);

}  // namespace foveal::cuda
