#include "cpu/mask_summary.hpp"

#include "cpu/threads.hpp"
#include "foveal/tensor.hpp"

namespace foveal::cpu {
namespace {

/// Tells the compiler what is constant, so that it reads a contiguous row in vectors.
template <DType kType>
void summarize_tiles(MaskSummary summary, ElementView mask, i64 begin, i64 end) {
  summary.with_bits = false;
  mask.dtype = kType;
  if (mask.stride_bytes[3] == size_of(kType)) {
    ElementView contiguous = mask;
    contiguous.stride_bytes[3] = size_of(kType);
    for (i64 tile = begin; tile < end; ++tile) summarize_tile(summary, contiguous, tile);
  } else {
    for (i64 tile = begin; tile < end; ++tile) summarize_tile(summary, mask, tile);
  }
}

auto routine_for(DType dtype) {
  if (dtype == DType::boolean) return summarize_tiles<DType::boolean>;
  if (dtype == DType::float32) return summarize_tiles<DType::float32>;
  if (dtype == DType::float16) return summarize_tiles<DType::float16>;
  return summarize_tiles<DType::bfloat16>;
}

}  // namespace

void summarize_mask(const MaskSummary& summary, const ElementView& mask, int threads) {
  constexpr i64 kItemTiles = 64;
  const auto routine = routine_for(mask.dtype);
  parallel_for(usable_threads(threads), ceil_div(summary.tiles(), kItemTiles), [&](i64 item, int) {
    routine(summary, mask, item * kItemTiles, smaller(summary.tiles(), (item + 1) * kItemTiles));
  });
}

}  // namespace foveal::cpu
