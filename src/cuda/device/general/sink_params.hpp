// What the host tells the kernel for the sinks' gradient.
#pragma once

#include "common/sequences.hpp"

namespace foveal::cuda {

inline constexpr int kSinkThreads = 512;

/// A row's largest score, and the sum of exp(score - top).
struct RowMass {
  float top, sum;
};

struct SinkRows {
  const float* terms;     ///< dO · O - d lse, contiguous [batch, heads, queries].
  const RowMass* masses;  ///< These two are as in GeneralBackwardParams.
  const u32* only_if;
};

struct SinkParams {
  Sequences sequences;
  ElementView sinks;
  const float* lse;
  SinkRows of_rows;
  float* gradient;  ///< Contiguous [rows, columns].
  i64 heads;
  i64 rows, columns;  ///< The sequences and the heads, or 1 for an axis that is summed.
};

}  // namespace foveal::cuda
