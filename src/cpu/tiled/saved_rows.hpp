#pragma once

#include "cpu/tiled/rows.hpp"
#include "cpu/tiled/softmax.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// What the backward pass keeps of each row of a strip: its softmax, and its row term.
class SavedRows {
 public:
  void read_lse(const Call& call, const QueryRows& rows) {
    coarse_lse_ = call.gradients.merged ? kUnusableLse : kCoarseLse;
    for (int row = 0; row < kLanes; ++row) {
      lse_[row] = row < rows.count() ? call.lse[rows.index(row)] : -kInfinity;
    }
  }

  /// From each row's dO · O.
  void set_row_terms(const Gradients& gradients, const QueryRows& rows, Floats products) {
    store(row_term_, products);
    store(lse_gradient_, zeros());
    for (int row = 0; row < rows.count(); ++row) {
      if (gradients.lse != nullptr) lse_gradient_[row] = gradients.lse[rows.index(row)];
      row_term_[row] -= lse_gradient_[row];
      if (is_blind(row)) row_term_[row] = 0;
    }
  }

  /// The dS of a sink with this weight. Its value is 0.
  [[nodiscard]] float sink_term(int row, double weight) const {
    return static_cast<float>(-weight * row_term_[row]);
  }
  [[nodiscard]] double weight_of(int row, double score) const {
    return std::isinf(score) && score < 0 ? 0 : std::exp(score - lse_[row]);
  }

  /// Rows with no key and no sink, and spare lanes, may hold anything and have no gradient.
  void clear_blind(float* dense, int width) const {
    for (int row = 0; row < kLanes; ++row) {
      if (is_blind(row)) clear(dense + row * width, width);
    }
  }

  /// Comes after the softmax has been given its units.
  void start(const Softmax& softmax) {
    store(unit_log2_, softmax.unit_log2());
    for (int row = 0; row < kLanes; ++row) {
      set_level(row, is_blind(row) || is_coarse(row) ? Level{0, -kInfinity}
                                                     : softmax.level_at(row, lse_[row]));
    }
  }

  /// Whether the log-sum-exp is too large to hold the row's sum, which must then be found again.
  [[nodiscard]] bool is_coarse(int row) const {
    return !is_blind(row) && (lse_[row] > coarse_lse_ || lse_[row] < -coarse_lse_);
  }

  void set_level(int row, Level level) {
    top_[row] = level.top;
    offset_log2_[row] = level.offset_log2;
  }

  /// The function from scores to weights.
  [[nodiscard]] FOVEAL_INLINE auto weigher() const {
    return [top = load(top_), unit = load(unit_log2_), offset = load(offset_log2_)](Floats score)
               FOVEAL_INLINE_LAMBDA {
                 return exp2<FineExp2>(multiply_add(score - top, unit, offset));
               };
  }

  [[nodiscard]] FOVEAL_INLINE Floats row_terms() const { return load(row_term_); }
  [[nodiscard]] FOVEAL_INLINE Floats lse_gradients() const { return load(lse_gradient_); }

 private:
  static constexpr float kCoarseLse = 256;  ///< Its rounding changes the weights by 2^-17.

  [[nodiscard]] bool is_blind(int row) const { return lse_[row] == -kInfinity; }

  float lse_[kLanes], row_term_[kLanes], lse_gradient_[kLanes];
  float top_[kLanes], unit_log2_[kLanes], offset_log2_[kLanes];
  float coarse_lse_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
