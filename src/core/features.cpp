#include "core/features.hpp"

#include <cmath>

#include "core/cache_layout.hpp"
#include "core/problem.hpp"

namespace foveal {
namespace {

Band band_of(const AttentionProblem& problem) {
  const auto bounded = [](std::optional<int64_t> reach) {
    return smaller<i64>(reach.value_or(Band::kUnbounded), Band::kUnbounded);
  };
  return {.from_end = problem.diagonal.anchor == Anchor::bottom_right,
          .shift = problem.diagonal.offset,
          .left = bounded(problem.window_left),
          .right = problem.causal ? 0 : bounded(problem.window_right)};
}

}  // namespace

ElementView element_view(const TensorDesc& tensor, const void* address) {
  ElementView view{
      .data = static_cast<u8*>(const_cast<void*>(address)), .dtype = tensor.dtype, .present = true};
  for (size_t axis = 0; axis < 4; ++axis) view.stride_bytes[axis] = stride_bytes(tensor, axis);
  return view;
}

ElementView view_if_any(const std::optional<TensorDesc>& tensor, const void* address) {
  return tensor ? element_view(*tensor, address) : ElementView{};
}

int64_t sequence_count(const AttentionProblem& problem) {
  const auto& offsets = problem.extras.query_offsets;
  return offsets ? offsets->dim() - 1 : problem.query.batch();
}

bool keys_share_offsets(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  return extras.query_offsets && !extras.key_offsets && !extras.key_starts && !is_indirect(problem);
}

Sequences sequences_of(const AttentionProblem& problem,
                       const AttentionExtras<const void*>& addresses) {
  const auto& extras = problem.extras;
  const ElementView query_offsets = view_if_any(extras.query_offsets, addresses.query_offsets);
  return {.count = sequence_count(problem),
          .queries = static_cast<int>(problem.query.tokens()),
          .keys = static_cast<int>(row_keys(problem)),
          .band = band_of(problem),
          .query_offsets = query_offsets,
          .key_offsets = keys_share_offsets(problem)
                             ? query_offsets
                             : view_if_any(extras.key_offsets, addresses.key_offsets),
          .key_lengths = view_if_any(extras.key_lengths, addresses.key_lengths),
          .key_starts = view_if_any(extras.key_starts, addresses.key_starts)};
}

ScoreTerms score_terms_of(const AttentionProblem& problem,
                          const AttentionExtras<const void*>& addresses) {
  const auto& extras = problem.extras;
  return {.scale = static_cast<float>(scale_of(problem)),
          .softcap = static_cast<float>(problem.softcap.value_or(0)),
          .bias_before_scale = problem.bias_before_scale,
          .mask_block_queries = Divisor(static_cast<int>(problem.mask_block[0])),
          .mask_block_keys = Divisor(static_cast<int>(problem.mask_block[1])),
          .mask = view_if_any(extras.mask, addresses.mask),
          .bias = view_if_any(extras.bias, addresses.bias),
          .alibi_slopes = view_if_any(extras.alibi_slopes, addresses.alibi_slopes),
          .sinks = view_if_any(extras.sinks, addresses.sinks),
          .query_scale = view_if_any(extras.query_scale, addresses.query_scale),
          .key_scale = view_if_any(extras.key_scale, addresses.key_scale),
          .value_scale = view_if_any(extras.value_scale, addresses.value_scale)};
}

Dropout dropout_of(const AttentionProblem& problem, const AttentionExtras<const void*>& addresses) {
  const double chance = problem.dropout;
  if (chance == 0) return {};
  return {.state = view_if_any(problem.extras.dropout_state, addresses.dropout_state),
          .threshold = static_cast<u32>(std::lround(chance * 0x1p16)),
          .gain = chance == 1 ? 0 : static_cast<float>(1 / (1 - chance))};
}

MaskSummary summary_of(const TensorDesc& mask, std::array<int64_t, 2> block) {
  const auto extent = [&](size_t axis) {
    return stride_bytes(mask, axis) == 0 ? 1 : static_cast<int>(mask.shape.at(axis));
  };
  const auto tiles = [&](int64_t elements, int64_t block_size, int64_t tile_size) {
    const int64_t tokens = smaller(elements * block_size, int64_t{1} << 30);
    return elements == 1 ? 1 : static_cast<int>(ceil_div(tokens, tile_size));
  };
  return {.batches = extent(0),
          .heads = extent(1),
          .rows = extent(2),
          .columns = extent(3),
          .block_queries = Divisor(static_cast<int>(block[0])),
          .block_keys = Divisor(static_cast<int>(block[1])),
          .query_tiles = tiles(extent(2), block[0], MaskSummary::kTileQueries),
          .key_tiles = tiles(extent(3), block[1], MaskSummary::kTileKeys),
          .with_bits = mask.dtype == DType::boolean && mask.device.kind == DeviceKind::cuda};
}

}  // namespace foveal
