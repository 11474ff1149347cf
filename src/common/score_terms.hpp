// All that turns a product of Q and K into a score, beyond the position mask:
//
//   score = softcap(scale * q_scale * k_scale * q·k + scale * early bias)
//           + late bias + additive mask - slope * |distance|
//
// A key is hidden where a boolean mask is false, or where an added term is -inf.
#pragma once

#include "common/divisor.hpp"
#include "common/elements.hpp"

namespace foveal {

/// A backward pass must trust a log-sum-exp that may be a merged one. From here on, just past rows
/// under float16's lowest number, its rounding would move weights by 1%, so the row may have no
/// gradient.
inline constexpr float kUnusableLse = 0x1p17F;

FOVEAL_INLINE bool is_unusable_lse(float lse) {
  return larger(lse, -lse) >= kUnusableLse && larger(lse, -lse) != infinity();
}

/// Indices into the caller's tensors.
struct ScorePlace {
  i64 batch, head;
  int query, key;
};

struct ScoreTerms {
  float scale = 1;
  float softcap = 0;  ///< 0 for none.
  bool bias_before_scale = false;
  Divisor mask_block_queries, mask_block_keys;  ///< The scores that one mask element covers.
  ElementView mask, bias;                       ///< [batch, head, query, key]
  /// [sequence, head]; the last two by K/V head.
  ElementView alibi_slopes, sinks, query_scale, key_scale, value_scale;

  /// What the mask adds: 0 or -inf for a boolean one.
  [[nodiscard]] FOVEAL_INLINE float mask_term(const ScorePlace& at) const {
    if (!mask.present) return 0;
    const u8* element =
        mask.at(at.batch, at.head, at.query / mask_block_queries, at.key / mask_block_keys);
    if (mask.dtype == DType::boolean) return *element != 0 ? 0 : -infinity();
    return decode(mask.dtype, element);
  }

  [[nodiscard]] FOVEAL_INLINE float bias_term(const ScorePlace& at) const {
    return bias.present ? bias.number(at.batch, at.head, at.query, at.key) : 0;
  }
};

/// Two terms near the most negative float add up to that float, not to -inf: only -inf hides a key.
FOVEAL_INLINE float add_term(float score, float term) {
  constexpr float kLowest = -0x1.FFFFFEp127F;
  const float sum = score + term;
  return sum < kLowest && is_finite(score) ? kLowest : sum;
}

}  // namespace foveal
