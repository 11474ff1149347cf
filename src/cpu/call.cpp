#include "cpu/call.hpp"

#include "core/features.hpp"
#include "core/problem.hpp"

namespace foveal::cpu {
namespace {

MaskSummary given_summary(const AttentionProblem& problem, const void* address) {
  const auto& mask = problem.extras.mask;
  if (!mask || mask->empty() || !problem.extras.mask_summary) return {};
  MaskSummary summary = summary_of(*mask, problem.mask_block);
  summary.data = static_cast<u8*>(const_cast<void*>(address));
  return summary;
}

}  // namespace

ByteStrides byte_strides(const TensorDesc& tensor) {
  // The stride of an axis of one element is arbitrary, and may not survive being multiplied.
  const auto along = [&](size_t axis) -> i64 {
    return (tensor.shape[axis] > 1 ? tensor.strides[axis] : 1) * size_of(tensor.dtype);
  };
  return {along(0), along(1), along(2), along(3)};
}

Call call_of(const AttentionProblem& problem, const AttentionBuffers& buffers) {
  return {.dtype = problem.query.dtype,
          .output_dtype = problem.output.dtype,
          .dim = static_cast<int>(problem.query.dim()),
          .value_dim = static_cast<int>(problem.value.dim()),
          .kv_heads = problem.key.heads(),
          .group = problem.query.heads() / problem.key.heads(),
          .queries = static_cast<int>(problem.query.tokens()),
          .scale = scale_of(problem),
          .terms = score_terms_of(problem, buffers.extras),
          .dropout = dropout_of(problem, buffers.extras),
          .mask_summary = given_summary(problem, buffers.extras.mask_summary),
          .query_strides = byte_strides(problem.query),
          .key_strides = byte_strides(problem.key),
          .value_strides = byte_strides(problem.value),
          .output_strides = byte_strides(problem.output),
          .query = static_cast<const std::byte*>(buffers.query),
          .key = static_cast<const std::byte*>(buffers.key),
          .value = static_cast<const std::byte*>(buffers.value),
          .output = static_cast<std::byte*>(buffers.output),
          .lse = buffers.lse};
}

}  // namespace foveal::cpu
