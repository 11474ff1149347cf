// Joins attention results over disjoint sets of keys.
#pragma once

#include "common/elements.hpp"

namespace foveal {

struct MergeParams {
  static constexpr int kMaxParts = 32;  // Keeps this within the 4 KiB that a launch can pass.

  ElementView outputs[kMaxParts];  ///< [batch, head, query, dim]
  ElementView lses[kMaxParts];     ///< [1, batch, head, query]
  ElementView output;
  float* lse;  ///< Contiguous.
  int parts;
  i64 rows, heads, queries, dim;
};

/// Merges the channels first, first + step, ... of one row. `Math` has exp and log for floats.
template <class Math>
FOVEAL_INLINE void merge_row(const MergeParams& params, i64 row, int first, int step) {
  const i64 query = row % params.queries;
  const i64 head = row / params.queries % params.heads;
  const i64 batch = row / params.queries / params.heads;
  const auto lse_of = [&](int part) { return params.lses[part].number(0, batch, head, query); };

  float top = -0x1.FFFFFEp127F;  // Finite, so that an empty part weighs 0, not NaN.
  for (int part = 0; part < params.parts; ++part) top = larger(top, lse_of(part));
  const auto weight_of = [&](int part) { return Math::exp(lse_of(part) - top); };
  float sum = 0;
  for (int part = 0; part < params.parts; ++part) sum += weight_of(part);
  if (first == 0) params.lse[row] = top + Math::log(sum);

  constexpr int kRun = 8;
  for (i64 start = first; start < params.dim; start += kRun * step) {
    float merged[kRun] = {};
    for (int part = 0; part < params.parts; ++part) {
      if (lse_of(part) == -infinity()) continue;  // It saw no key, so its output means nothing.
      const float share = weight_of(part) / sum;
      for (int i = 0; i < kRun; ++i) {
        const i64 channel = start + i * step;
        if (channel >= params.dim) continue;
        merged[i] += share * params.outputs[part].number(batch, head, query, channel);
      }
    }
    for (int i = 0; i < kRun; ++i) {
      const i64 channel = start + i * step;
      if (channel >= params.dim) continue;
      encode(params.output.dtype, params.output.at(batch, head, query, channel), merged[i]);
    }
  }
}

}  // namespace foveal
