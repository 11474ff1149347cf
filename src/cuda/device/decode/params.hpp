// What the host tells the two decode kernels at each launch.
#pragma once

#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "cuda/device/decode/config.hpp"

namespace foveal::cuda {

/// A block of the rows that read one K/V head of one sequence. Rows are numbered by query and then
/// by head within the group.
struct RowBlock {
  int sequence;  ///< -1 for packed queries that belong to none.
  int batch, first_query;
  int first_row, rows;
};

/// Rows whose keys lie in several stretches of the line, of which each leaves a part.
struct alignas(16) Seam {
  RowBlock block;
  int first_stretch;
  int parts;  ///< 0 for a stretch that continues nothing.
};

struct DecodeParams {
  Sequences sequences;
  Sequence alike;  ///< Unless they are ragged.
  StoredCache cache;
  TensorView query, output;
  float* lse;  ///< May be null.
  ScoreTerms terms;
  Divisor key_heads;
  Divisor group_size;  ///< Query heads to a key head.

  int stretches;  ///< The grid has a block for each K/V head of each.
  int part_rows;  ///< The most that a RowBlock has.
  Seam* seams;    ///< For each stretch, the rows that it starts in the middle of.
  /// [stretch][continued rows, then rows left unfinished][head][part_rows][value_dim + 4]
  float* parts;
};

}  // namespace foveal::cuda
