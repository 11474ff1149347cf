// What the host tells the general kernels.
#pragma once

#include "common/dropout.hpp"
#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "common/stored_tokens.hpp"
#include "cuda/device/general/sink_params.hpp"

namespace foveal::cuda {

/// A block of the grid takes this many queries, and keys and channels this many at a time.
inline constexpr int kGeneralTile = 64;
inline constexpr int kGeneralThreads = 256;
inline constexpr int kGeneralWarps = kGeneralThreads / 32;

struct GeneralConfig {
  DType input;
  int value_tiles;  ///< V's head dim over kGeneralTile, rounded up.
  bool cached = false;
};

struct GeneralParams {
  ElementView query, key, value, output;
  float* lse;  ///< May be null.
  Sequences sequences;
  ScoreTerms terms;
  Dropout dropout;
  int dim, value_dim;
  i64 heads;         ///< Of one batch item.
  i64 group_size;    ///< Query heads to a key head.
  i64 query_blocks;  ///< Of one head.
  i64 blocks;
  float* peaks;  ///< May be null.
  StoredCache cache;
};

struct GeneralBackwardConfig {
  DType input, output, output_gradient;
  int tiles;  ///< The larger head dim over kGeneralTile, rounded up.
};

/// A row's weights, or a gradient. An early term is added before the scale and the softcap.
enum class SumOf { weights, query, key, value, early_term, late_term };

/// What one launch of the backward kernel sums.
struct GeneralSum {
  /// Of an axis of the scores, into boxes.
  struct Cut {
    i64 count, size;
  };

  SumOf target;
  ElementView result;
  int rows, columns;  ///< The result's last two axes.
  Cut cuts[4];
  i64 boxes;
};

struct GeneralBackwardParams {
  GeneralParams forward;
  i64 batches;
  ElementView output_gradient;
  ElementView lse_gradient;  ///< [1, batch, heads, queries], or absent.
  float* row_terms;          ///< Contiguous [batch, heads, queries].
  /// Likewise, or null. Where a huge term is added to a whole row, its log-sum-exp is too coarse
  /// to give the weights. Any other row has a sum of 0.
  RowMass* masses;
  const u32* only_if;  ///< If given, the launches do nothing while it holds 0.
  GeneralSum sum;
  float* score_amax;  ///< May be null.
  bool merged;
};

}  // namespace foveal::cuda
