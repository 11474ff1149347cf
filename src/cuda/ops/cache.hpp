#pragma once

#include "common/cache_tokens.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

void append(const cache::TokenPass& pass, int device_index, void* stream);
void truncate(const cache::TruncationPass& pass, int device_index, void* stream);

[[nodiscard]] std::vector<Program> cache_programs(int sm);

}  // namespace foveal::cuda
