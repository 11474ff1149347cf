#pragma once

#include "cpu/tiled/rows.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// The gradient of a bias or an additive mask. A block's part waits in scratch for its turn.
class TermSums {
 public:
  TermSums(const ElementView& sums, float factor, const Head& head, int strips, Arena& scratch)
      : sums_(sums),
        sequence_(head.sequence),
        factor_(factor),
        strips_(scratch.take(wanted() ? strips * kStripFloats : 0)),
        dense_(scratch.take(wanted() ? kStripFloats : 0)) {}

  [[nodiscard]] bool wanted() const { return sums_.present; }
  [[nodiscard]] bool shared_by_keys() const { return wanted() && sums_.stride_bytes[3] == 0; }

  /// Where a strip's gradients of a tile's scores go. Null if they are not wanted.
  [[nodiscard]] float* strip(int index) const {
    return wanted() ? strips_ + index * kStripFloats : nullptr;
  }

  FOVEAL_NOINLINE void add(int index, const QueryRows& rows, KeyRange keys) const {
    const int width = padded(keys.count);
    const float factor = factor_;
    strip_to_rows(strip(index), width, dense_);
    for (int row = 0; row < rows.count(); ++row) {
      const float* terms = dense_ + row * width;
      auto* sums = reinterpret_cast<float*>(sums_.at(sequence_.batch, rows.head(row),
                                                     rows.query_in_tensor(row),
                                                     sequence_.first_key + keys.first));
      if (shared_by_keys()) {
        double sum = 0;
        for (int key = 0; key < keys.count; ++key) sum += terms[key];
        *sums += static_cast<float>(sum * factor);
      } else {
        for (int key = 0; key < keys.count; ++key) sums[key] += terms[key] * factor;
      }
    }
  }

 private:
  static constexpr int kStripFloats = kTileKeys * kLanes;

  const ElementView& sums_;
  const Sequence& sequence_;
  float factor_;
  float* strips_;
  float* dense_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
