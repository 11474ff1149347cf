#include "cpu/call.hpp"

#include "core/cache_layout.hpp"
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

StoredHead stored_if_any(const std::optional<StagedOperand>& staged, Operand operand,
                         const TensorDesc& tensor) {
  return staged ? stored_head(staged->layout, operand, tensor.tokens(), tensor.dim())
                : StoredHead{};
}

ByteStrides input_strides(const TensorDesc& tensor, const std::optional<StagedOperand>& staged,
                          const StoredHead& stored) {
  if (!staged) return byte_strides(tensor);
  return {stride_bytes(staged->words, 0), stride_bytes(staged->words, 1), stored.record_bytes(), 1};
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
  const StagedOperands& staged = problem.staged;
  const StoredHead query = stored_if_any(staged.query, Operand::query, problem.query);
  const StoredHead key = stored_if_any(staged.key, Operand::key, problem.key);
  const StoredHead value = stored_if_any(staged.value, Operand::value, problem.value);
  return {.dtype = problem.query.dtype,
          .output_dtype = problem.output.dtype,
          .dim = static_cast<int>(problem.query.dim()),
          .value_dim = static_cast<int>(channels_of(problem.value)),
          .kv_heads = problem.key.heads(),
          .group = problem.query.heads() / problem.key.heads(),
          .queries = static_cast<int>(problem.query.tokens()),
          .scale = scale_of(problem),
          .terms = score_terms_of(problem, buffers.extras),
          .dropout = dropout_of(problem, buffers.extras),
          .mask_summary = given_summary(problem, buffers.extras.mask_summary),
          .query_strides = input_strides(problem.query, staged.query, query),
          .key_strides = input_strides(problem.key, staged.key, key),
          .value_strides = input_strides(problem.value, staged.value, value),
          .output_strides = byte_strides(problem.output),
          .query = static_cast<const std::byte*>(buffers.query),
          .key = static_cast<const std::byte*>(buffers.key),
          .value = static_cast<const std::byte*>(buffers.value),
          .output = static_cast<std::byte*>(buffers.output),
          .lse = buffers.lse,
          .peaks = buffers.peaks,
          .stored_query = query,
          .stored_key = key,
          .stored_value = value,
          .cache = cache_of(problem, buffers)};
}

}  // namespace foveal::cpu
