#pragma once

#include "common/cache_tokens.hpp"

namespace foveal::cpu {

void keep_books(const cache::ClaimPass& pass);
void keep_books(const cache::TruncationPass& pass);
void move_tokens(const cache::TokenPass& pass, int threads);

}  // namespace foveal::cpu
