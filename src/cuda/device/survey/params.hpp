// What the host tells the kernels that look at masks and lengths before attention starts.
#pragma once

#include "common/mask_summary.hpp"
#include "common/score_terms.hpp"
#include "common/sequence_table.hpp"
#include "common/tile_schedule.hpp"

namespace foveal::cuda {

inline constexpr int kSurveyThreads = 256;

struct SummaryParams {
  MaskSummary summary;
  ElementView mask;
};

/// How the workers of the attention kernel share its blocks, when they take them one by one.
struct Tickets {
  u32 taken;       ///< Reset before each attention launch.
  BlockLine line;  ///< Of ragged sequences.
};

struct ListParams {
  Sequences sequences;
  SequenceTable table;
  Tiling tiling;
  Tickets* tickets;
  int heads, block_units, workers;  ///< For the BlockLine.
};

/// How a tensor that may hide keys is read.
enum class Reading { never, one_row, every_row, summary_bits };

struct SeenConfig {
  bool ragged;
  Reading mask_reading, bias_reading;
  DType mask, bias;
};

struct SeenParams {
  SequenceTable table;
  SeenKeys seen;
  Tickets* tickets;
  MaskSummary summary;  ///< May have no data.
  ScoreTerms terms;
  int group_size;  ///< Query heads to one of SeenKeys::heads.
  /// Where elements must be read row by row, each head of a group has this many blocks to a tile.
  /// They write `parts`, which a second launch joins.
  int splits;
  KeyBits* parts;
  int tiles;  ///< Of SeenKeys::bits.
};

}  // namespace foveal::cuda
