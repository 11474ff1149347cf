// What the host tells the two decode kernels at each launch.
#pragma once

#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "cuda/device/decode/config.hpp"

namespace foveal::cuda {

struct DecodeParams {
  Sequences sequences;
  Sequence alike;  ///< Unless they are ragged.
  StoredCache cache;
  TensorView query, output;
  float* lse;  ///< May be null.
  ScoreTerms terms;
  Divisor key_heads;
  Divisor group_size;  ///< Query heads to a key head.

  int stretches;        ///< The grid has a block for each K/V head of each.
  int short_stretches;  ///< Those of them that a short line uses.
  int part_rows;        ///< The most that a block of rows has.
  /// [stretch][continued rows, then rows left unfinished][head][part_rows][value_dim + 4]
  float* parts;
};

}  // namespace foveal::cuda
