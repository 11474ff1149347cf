#include "core/pieces.hpp"

#include <algorithm>
#include <numeric>

#include "core/cache_layout.hpp"
#include "core/extras.hpp"
#include "core/problem.hpp"
#include "core/staged_layout.hpp"

namespace foveal {
namespace {

/// Batch items and K/V heads: the size of a piece, or where it starts.
struct Extent {
  int64_t items, heads;

  bool operator==(const Extent&) const = default;
};

Extent extent_of(const AttentionProblem& problem) {
  return {problem.query.batch(), problem.key.heads()};
}

/// Calls visit(description, address, axes) for every tensor of a call but the log-sum-exp.
template <class Problem, class Visit>
void visit_tensors(Problem& problem, AttentionBuffers& buffers, const Visit& visit) {
  const auto& extras = problem.extras;
  const HeadAxes key_axes{.item = is_indirect(problem) ? kNoAxis : 0};
  for (const OperandField& field : kOperandFields) {
    auto& staged = problem.staged.*field.staged;
    const void* unused = buffers.*field.address;
    visit(problem.*field.tensor, staged ? unused : buffers.*field.address,
          field.operand == Operand::query ? HeadAxes{} : key_axes);
    if (staged) visit(staged->words, buffers.*field.address, HeadAxes{});
  }
  visit(problem.output, buffers.output, HeadAxes{});
  for (const Extra& extra : kExtras) {
    auto& tensor = problem.extras.*extra.tensor;
    if (!tensor || (&tensor == &extras.page_table && extras.cache_index)) continue;
    const bool as_keys =
        &tensor == &extras.key_coefficients || &tensor == &extras.value_coefficients;
    visit(*tensor, buffers.extras.*extra.address, as_keys ? key_axes : extra.axes);
  }
}

/// The elements along an axis that belong to `count` of the `total` items or K/V heads. A K/V head
/// has a group of query heads, and the one item of a packed call has all the sequences.
int64_t share_of(int64_t elements, int64_t count, int64_t total) {
  return elements / total * count;
}

/// Describes every piece of this size, wherever it starts.
AttentionProblem piece_of(const AttentionProblem& problem, Extent size) {
  const Extent whole = extent_of(problem);
  AttentionProblem piece = problem;
  AttentionBuffers unused;
  visit_tensors(piece, unused, [&](TensorDesc& tensor, auto* /*address*/, HeadAxes axes) {
    const auto cut = [&](size_t axis, int64_t count, int64_t total) {
      if (axis == kNoAxis || tensor.shape[axis] <= 1 || count == total) return;
      // Even if the axis disappears, its stride still counts, so no other variant is compiled.
      tensor.alignment_bytes =
          static_cast<int>(std::gcd(tensor.alignment_bytes, stride_bytes(tensor, axis)));
      tensor.shape[axis] = share_of(tensor.shape[axis], count, total);
    };
    cut(axes.item, size.items, whole.items);
    cut(axes.head, size.heads, whole.heads);
  });
  if (const auto& mask = problem.extras.mask) {
    // A summary of several matrices has no strides by which to take some of them.
    const bool is_cut = (size.items < whole.items && stride_bytes(*mask, 0) != 0) ||
                        (size.heads < whole.heads && stride_bytes(*mask, 1) != 0);
    if (is_cut) piece.extras.mask_summary.reset();
  }
  return piece;
}

AttentionBuffers buffers_from(const AttentionProblem& problem, AttentionBuffers buffers,
                              Extent start) {
  const Extent whole = extent_of(problem);
  const auto advance = [&]<class T>(const TensorDesc& tensor, T*& address, HeadAxes axes) {
    if (tensor.empty()) return;
    const auto bytes = [&](size_t axis, int64_t count, int64_t total) {
      if (axis == kNoAxis) return int64_t{0};
      return share_of(tensor.shape[axis], count, total) * stride_bytes(tensor, axis);
    };
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    address = static_cast<Byte*>(address) + bytes(axes.item, start.items, whole.items) +
              bytes(axes.head, start.heads, whole.heads);
  };
  visit_tensors(problem, buffers, advance);
  if (problem.with_lse) {
    const int64_t heads = problem.query.heads();
    buffers.lse +=
        (start.items * heads + share_of(heads, start.heads, whole.heads)) * problem.query.tokens();
  }
  return buffers;
}

/// A piece is some whole items or some heads of one item, so its log-sum-exp is contiguous. The
/// pieces take turns in one workspace.
class Pieces final : public Launcher {
 public:
  Pieces(const Kernel& kernel, const AttentionProblem& problem, const DeviceInfo& device,
         Extent size)
      : problem_(problem), size_(size), full_(kernel.prepare(piece_of(problem, size), device)) {
    const Extent whole = extent_of(problem);
    const Extent last{(whole.items - 1) % size.items + 1, (whole.heads - 1) % size.heads + 1};
    if (last != size) short_ = kernel.prepare(piece_of(problem, last), device);
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    return std::max(full_->workspace_bytes(), short_ ? short_->workspace_bytes() : 0);
  }

  void run(const AttentionBuffers& buffers, void* stream) const override {
    const Extent whole = extent_of(problem_);
    for (int64_t item = 0; item < whole.items; item += size_.items) {
      for (int64_t head = 0; head < whole.heads; head += size_.heads) {
        const bool full = item + size_.items <= whole.items && head + size_.heads <= whole.heads;
        (full ? full_ : short_)->run(buffers_from(problem_, buffers, {item, head}), stream);
      }
    }
  }

 private:
  AttentionProblem problem_;
  Extent size_;
  std::unique_ptr<Launcher> full_, short_;
};

}  // namespace

std::unique_ptr<Launcher> prepare_within_limit(const Kernel& kernel,
                                               const AttentionProblem& problem,
                                               const DeviceInfo& device) {
  std::unique_ptr<Launcher> launcher = kernel.prepare(problem, device);
  const size_t whole_bytes = launcher->workspace_bytes();
  const size_t limit = problem.workspace_limit.value_or(whole_bytes);
  if (whole_bytes <= limit) return launcher;

  const Extent whole = extent_of(problem);
  size_t least_bytes = whole_bytes;
  const auto adopt_if_it_fits = [&](Extent size) {
    auto pieces = std::make_unique<Pieces>(kernel, problem, device, size);
    least_bytes = std::min(least_bytes, pieces->workspace_bytes());
    if (pieces->workspace_bytes() > limit) return false;
    launcher = std::move(pieces);
    return true;
  };
  const bool by_items = adopt_if_it_fits({1, whole.heads});
  if (!by_items && !adopt_if_it_fits({1, 1})) {
    fail(ErrorCode::unsupported, "attention: workspace_limit is ", limit, " bytes, but ",
         kernel.name(), " needs ", least_bytes, " for k ", describe(problem.key),
         ", however few heads it takes at a time. Pass at least that.");
  }
  // Bisects the number of pieces, not their size, so that they come out about equal.
  const int64_t total = by_items ? whole.items : whole.heads;
  for (int64_t too_few = 1, enough = total; enough - too_few > 1;) {
    const int64_t count = std::midpoint(too_few, enough);
    const int64_t size = ceil_div(total, count);
    const bool fits = adopt_if_it_fits(by_items ? Extent{size, whole.heads} : Extent{1, size});
    (fits ? enough : too_few) = count;
  }
  return launcher;
}

}  // namespace foveal
