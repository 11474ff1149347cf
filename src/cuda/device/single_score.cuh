// From a product of Q and K to a score, one at a time, in natural units.
#pragma once

#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "cuda/device/base.cuh"

namespace foveal::cuda {

/// Q takes a small scale's power of two first, so that no product overflows before its score does.
FOVEAL_DEVICE float early_scale(const ScoreTerms& terms) {
  const float power = float_from_bits(bits_of(terms.scale) & 0x7F800000);
  return fminf(fmaxf(power, kSmallestNormal), 1);
}

/// What all scores of a query share.
struct ScoreRow {
  QueryReach reach;
  float factor;  ///< Turns the product into a scaled score.
  float slope;

  /// Of a query that belongs to no sequence.
  static FOVEAL_DEVICE ScoreRow outside() { return {.reach = {.sequence = -1}}; }

  static FOVEAL_DEVICE ScoreRow of(const ScoreTerms& terms, const QueryReach& reach, i64 head,
                                   i64 key_head) {
    return {reach,
            terms.scale / early_scale(terms) * terms.query_scale.of_head(reach.sequence, head, 1) *
                terms.key_scale.of_head(reach.sequence, key_head, 1),
            terms.alibi_slopes.of_head(reach.sequence, head, 0)};
  }

  /// Of a [sequences, heads] table.
  FOVEAL_DEVICE float entry(const ElementView& table, i64 head, float if_absent) const {
    return reach.sequence < 0 ? if_absent : table.of_head(reach.sequence, head, if_absent);
  }
};

struct Score {
  bool seen = false;
  float value = 0;
  float cap_slope = 1;  ///< The softcap's derivative.
};

FOVEAL_DEVICE Score score_of(const ScoreTerms& terms, const ScoreRow& row, const ScorePlace& place,
                             float product) {
  if (place.key < row.reach.key_begin || place.key >= row.reach.key_end) return {};
  const float mask = terms.mask_term(place);
  const float bias = terms.bias_term(place);
  if (mask == -infinity() || bias == -infinity()) return {};
  float score = product * row.factor, cap_slope = 1;
  if (terms.bias_before_scale) score = add_term(score, terms.scale * bias);
  if (terms.softcap > 0) {
    const float share = tanhf(score / terms.softcap);
    score = terms.softcap * share;
    cap_slope = fmaf(-share, share, 1);
  }
  if (!terms.bias_before_scale) score = add_term(score, bias);
  const float distance = fabsf(float(place.key - row.reach.level_key));
  return {true, add_term(add_term(score, mask), -row.slope * distance), cap_slope};
}

}  // namespace foveal::cuda
