// What the host tells the kernel for the sinks' gradient.
#pragma once

#include "common/sequences.hpp"

namespace foveal::cuda {

inline constexpr int kSinkThreads = 512;

struct SinkParams {
  Sequences sequences;
  ElementView sinks;
  const float *lse, *row_terms;  ///< Contiguous [batch, heads, queries].
  float* gradient;               ///< Contiguous [rows, columns].
  i64 heads;
  i64 rows, columns;  ///< The sequences and the heads, or 1 for an axis that is summed.
};

}  // namespace foveal::cuda
