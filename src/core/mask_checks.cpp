#include "core/mask_checks.hpp"

#include "core/features.hpp"
#include "core/problem.hpp"

namespace foveal {
namespace {

/// Of a mask that is not empty. python/foveal/_operators.py has the same sum, on symbolic sizes.
int64_t summary_bytes(const TensorChecks& check, const TensorDesc& mask,
                      std::array<int64_t, 2> block) {
  const auto check_limit = [&](double count, double limit) {
    if (count <= limit) return;
    check.reject("mask is ", describe(mask), " in blocks of ", block[0], " by ", block[1],
                 ", which is too large to summarise. Split the call, or pass the mask alone.");
  };
  const auto extent = [&](size_t axis) {
    return stride_bytes(mask, axis) == 0 ? 1 : static_cast<double>(mask.shape.at(axis));
  };
  // A summary counts matrices and columns in 32 bits.
  const double matrices = extent(0) * extent(1);
  check_limit(larger(matrices, extent(3)), kMaxTokens);
  const MaskSummary summary = summary_of(mask, block);
  check_limit(matrices * summary.key_tiles * larger(summary.query_tiles, summary.rows), 0x1p43);
  return round_up<int64_t>(summary.bytes(), kMaxAlignmentBytes);
}

}  // namespace

void check_mask_block(const TensorChecks& check, std::array<int64_t, 2> block) {
  const auto [queries, keys] = block;
  if (smaller(queries, keys) < 1 || larger(queries, keys) > kMaxTokens) {
    check.reject("the mask's blocks are ", queries, " by ", keys, ". Pass sizes from 1 to ",
                 kMaxTokens, ".");
  }
}

void check_mask_type(const TensorChecks& check, const TensorDesc& mask) {
  check.dtype("mask", mask, {DType::boolean, DType::bfloat16, DType::float16, DType::float32});
}

TensorDesc checked_summary_for(const TensorChecks& check, const TensorDesc& mask,
                               std::array<int64_t, 2> block) {
  check.extent("mask", mask);
  check_mask_type(check, mask);
  check_mask_block(check, block);
  const int64_t bytes = mask.empty() ? 0 : summary_bytes(check, mask, block);
  return {.dtype = DType::int32,
          .device = mask.device,
          .shape = {1, 1, 1, bytes / size_of(DType::int32)},
          .strides = {0, 0, 0, 1}};
}

void check_mask_summary(const TensorChecks& check, const TensorDesc& mask,
                        std::array<int64_t, 2> block, const TensorDesc& summary) {
  const TensorDesc needed = checked_summary_for(check, mask, block);
  check.device("mask_summary", summary, "mask", mask.device);
  if (summary.dtype != needed.dtype || summary.shape != needed.shape) {
    check.reject("mask_summary is ", describe(summary), ", but a mask of ", describe(mask),
                 " in blocks of ", block[0], " by ", block[1], " on ", name_of(mask.device),
                 " needs ", describe(needed), ". Make it from this mask, on this device.");
  }
  if (summary.empty()) return;
  if (summary.strides[3] != 1 || summary.alignment_bytes < needed.alignment_bytes) {
    check.reject("mask_summary has a stride of ", summary.strides[3], " and is aligned to ",
                 summary.alignment_bytes, " bytes. Pass a contiguous one, aligned to ",
                 needed.alignment_bytes, ".");
  }
}

}  // namespace foveal
