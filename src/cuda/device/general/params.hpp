// What the host tells the general forward kernel.
#pragma once

#include "common/score_terms.hpp"
#include "common/sequences.hpp"

namespace foveal::cuda {

/// A block of the grid takes this many queries, and keys and channels this many at a time.
inline constexpr int kGeneralTile = 64;
inline constexpr int kGeneralThreads = 256;

struct GeneralConfig {
  DType input;
  int value_tiles;  ///< V's head dim over kGeneralTile, rounded up.
};

struct GeneralParams {
  ElementView query, key, value, output;
  float* lse;  ///< May be null.
  Sequences sequences;
  ScoreTerms terms;
  int dim, value_dim;
  i64 heads;         ///< Of one batch item.
  i64 group_size;    ///< Query heads to a key head.
  i64 query_blocks;  ///< Of one head.
  i64 blocks;
};

}  // namespace foveal::cuda
