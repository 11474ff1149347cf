#include "cuda/ops/cache_support.hpp"

#include <numeric>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"

namespace foveal::cuda {
namespace {

int unit_bytes_of(const TensorDesc& tensor) {
  int64_t unit = std::gcd(std::min(tensor.alignment_bytes, kMaxAlignmentBytes),
                          tensor.dim() * size_of(tensor.dtype));
  for (size_t axis = 0; axis < 3; ++axis) unit = std::gcd(unit, stride_bytes(tensor, axis));
  return static_cast<int>(unit);
}

bool has_rows_of_words(const TensorDesc& tensor) {
  return tensor.empty() ||
         ((tensor.dim() == 1 || tensor.strides[3] == 1) && unit_bytes_of(tensor) >= 4);
}

StoredFormat format_of(const TensorDesc& codes, const OptionalTensor& coefficients) {
  StoredFormat format{.codes = codes.dtype, .unit_bytes = codes.empty() ? 4 : unit_bytes_of(codes)};
  if (coefficients) {
    format.coefficients = coefficients->dtype;
    format.groups = static_cast<int>(coefficients->dim() / 2);
  }
  return format;
}

std::string spelling_of(const StoredFormat& format) {
  return concat("{.codes = ", cuda::spelling_of(format.codes),
                ", .coefficients = ", cuda::spelling_of(format.coefficients),
                ", .groups = ", format.groups, ", .unit_bytes = ", format.unit_bytes, "}");
}

Refusal why_unreadable(const char* name, const TensorDesc& codes,
                       const OptionalTensor& coefficients) {
  if (size_of(codes.dtype) == 2) return why_unaligned(name, codes);
  if (codes.dtype == DType::float32)
    return refuse("needs 16 bits or fewer, but ", name, " is float32");
  if (!has_rows_of_words(codes) || (coefficients && !has_rows_of_words(*coefficients))) {
    return refuse("needs dense rows of ", name,
                  " and of its coefficients that start on a multiple ",
                  "of 4 bytes; pass contiguous copies");
  }
  const int64_t group = coefficients ? 2 * channels_of(codes) / coefficients->dim() : 8;
  if (group % 8 != 0) return refuse("needs groups of a multiple of 8 channels, not ", group);
  return std::nullopt;
}

}  // namespace

CacheConfig cache_config_of(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  return {.present = true,
          .indexed = extras.cache_index.has_value(),
          .paged = extras.page_table.has_value(),
          .table = extras.page_table ? extras.page_table->dtype : DType::int32,
          .keys = format_of(problem.key, extras.key_coefficients),
          .values = format_of(problem.value, extras.value_coefficients)};
}

std::string spelling_of(const CacheConfig& config) {
  return concat(std::boolalpha, "{.present = ", config.present, ", .indexed = ", config.indexed,
                ", .paged = ", config.paged, ", .table = ", spelling_of(config.table),
                ", .keys = ", spelling_of(config.keys), ", .values = ", spelling_of(config.values),
                "}");
}

Refusal why_unreadable(const AttentionProblem& problem) {
  if (auto reason = why_unreadable("k", problem.key, problem.extras.key_coefficients))
    return reason;
  return why_unreadable("v", problem.value, problem.extras.value_coefficients);
}

void put_in_pages(AttentionProblem& problem, DType codes, int64_t groups) {
  const auto dense = [&](DType dtype, const std::array<int64_t, 4>& shape) {
    TensorDesc tensor = dense_floats(problem.query.device, shape);
    tensor.dtype = dtype;
    return tensor;
  };
  const auto pages = [&](DType dtype, int64_t elements) {
    return dense(dtype, {64, problem.key.heads(), KeyPlaces::kLeastPageKeys, elements});
  };
  auto& extras = problem.extras;
  extras.key_lengths = dense(DType::int32, {1, 1, 1, sequence_count(problem)});
  extras.page_table = dense(DType::int32, {1, 1, sequence_count(problem), 64});
  if (groups > 0)
    extras.key_coefficients = extras.value_coefficients = pages(DType::bfloat16, 2 * groups);
  for (TensorDesc* tensor : {&problem.key, &problem.value})
    *tensor = pages(codes, tensor->dim() / channels_per_element(codes));
}

}  // namespace foveal::cuda
