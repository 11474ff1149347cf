// What host and device must agree on for the kernels that change a cache.
#pragma once

#include "common/cache_tokens.hpp"

namespace foveal::cuda {

inline constexpr int kCacheThreads = 256;

struct AppendConfig {
  DType source, tables, keys, values;
};

struct AppendParams {
  cache::TokenPass pass;
  /// By role, in whose order the blocks follow each other.
  int lanes_log2[3];  ///< Of an item.
  int first_block[3];
};

}  // namespace foveal::cuda
