#include "core/overlap.hpp"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

namespace foveal {
namespace {

/// Contributes step * i for any i in [0, last].
struct Term {
  int64_t step = 0;
  int64_t last = 0;
};

/// The four axes and the bytes of an element.
constexpr size_t kTermsPerTensor = 5;

/// Fills `terms` and returns the offset of the tensor's last byte.
int64_t byte_terms(const TensorDesc& tensor, std::span<Term, kTermsPerTensor> terms) {
  const int element_bytes = size_of(tensor.dtype);
  terms[4] = {1, element_bytes - 1};
  int64_t last_byte = element_bytes - 1;
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] == 1) continue;  // Its stride may be anything.
    terms[axis] = {tensor.strides[axis] * element_bytes, tensor.shape[axis] - 1};
    last_byte += terms[axis].step * terms[axis].last;
  }
  return last_byte;
}

/// Whether the terms, largest step first, can add up to `target`. True once `budget` runs out.
// NOLINTNEXTLINE(misc-no-recursion): one level per term.
bool can_sum_to(std::span<const Term> terms, int64_t target, int& budget) {
  if (terms.empty() || terms.front().step == 0) return target == 0;
  const auto [step, last] = terms.front();
  int64_t reach_of_rest = 0;
  for (const Term& term : terms.subspan(1)) reach_of_rest += term.step * term.last;
  const int64_t first = std::max<int64_t>(0, (target - reach_of_rest + step - 1) / step);
  for (int64_t i = first; i <= std::min(last, target / step); ++i) {
    --budget;
    if (budget < 0 || can_sum_to(terms.subspan(1), target - i * step, budget)) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const TensorDesc& a, const void* a_address, const TensorDesc& b,
                 const void* b_address) {
  if (a.empty() || b.empty()) return false;
  std::array<Term, 2 * kTermsPerTensor> terms{};
  const int64_t a_last = byte_terms(a, std::span(terms).first<kTermsPerTensor>());
  const int64_t b_last = byte_terms(b, std::span(terms).last<kTermsPerTensor>());

  // Counting a's bytes up from its first and b's down from its last, they meet where the two
  // offsets add up to the distance between those ends.
  const auto distance = static_cast<int64_t>(reinterpret_cast<uintptr_t>(b_address) + b_last -
                                             reinterpret_cast<uintptr_t>(a_address));
  if (distance < 0 || distance > a_last + b_last) return false;

  std::ranges::sort(terms, std::greater{}, &Term::step);
  for (size_t i = 1; i < terms.size(); ++i) {
    if (terms[i].step == terms[i - 1].step) terms[i].last += std::exchange(terms[i - 1].last, 0);
  }
  int budget = 1 << 16;
  return can_sum_to(terms, distance, budget);
}

bool may_overlap_itself(const TensorDesc& tensor) {
  if (tensor.empty()) return false;
  std::array<Term, kTermsPerTensor> terms{};
  byte_terms(tensor, terms);
  std::ranges::sort(terms, std::less{}, &Term::step);
  int64_t reach = 0;
  for (const Term& term : terms) {
    if (term.last > 0 && term.step <= reach) return true;
    reach += term.step * term.last;
  }
  return false;
}

}  // namespace foveal
