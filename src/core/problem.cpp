#include "core/problem.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/text.hpp"

namespace foveal {

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 9> kNames{"float16",       "bfloat16",    "float32",
                                                   "float8_e4m3fn", "float8_e5m2", "bool",
                                                   "int32",         "int64",       "int8"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view name_of(Precision precision) {
  constexpr std::array<std::string_view, 3> kNames{"exact", "balanced", "fast"};
  return kNames.at(static_cast<size_t>(precision));
}

std::string name_of(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : concat("cuda:", device.index);
}

int alignment_of(const void* address) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | kMaxAlignmentBytes;
  return static_cast<int>(bits & (~bits + 1));
}

TensorDesc output_like(const TensorDesc& query, const TensorDesc& value) {
  TensorDesc output{.dtype = is_float8(query.dtype) ? DType::bfloat16 : query.dtype,
                    .device = query.device,
                    .shape = {query.batch(), query.heads(), query.tokens(), channels_of(value)}};
  const bool heads_inside_tokens = query.strides[1] != 0 && query.strides[1] < query.strides[2];
  uint64_t stride = 1;  // Unsigned: the shape is not validated yet.
  for (const int axis : heads_inside_tokens ? std::array{3, 1, 2, 0} : std::array{3, 2, 1, 0}) {
    output.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(output.shape[axis], 1);
  }
  return output;
}

Sequence whole_sequence(const AttentionProblem& problem) {
  const Sequences sequences = sequences_of(problem);
  return sequences.of_lengths(sequences.queries, sequences.keys);
}

Mask typical_mask(const AttentionProblem& problem) {
  const Sequences sequences = sequences_of(problem);
  const i64 parts = sequences.packed() ? larger<i64>(1, sequences.count) : 1;
  const auto share = [&](int tokens) { return static_cast<int>(ceil_div<i64>(tokens, parts)); };
  const int keys = sequences.key_offsets.present ? share(sequences.keys) : sequences.keys;
  return sequences.of_lengths(share(sequences.queries), keys).mask;
}

int64_t stride_bytes(const TensorDesc& tensor, size_t axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
}

int64_t element_count(const TensorDesc& tensor) {
  return tensor.batch() * tensor.heads() * tensor.tokens() * tensor.dim();
}

TensorDesc dense_floats(Device device, const std::array<int64_t, 4>& shape) {
  TensorDesc tensor{.dtype = DType::float32, .device = device, .shape = shape};
  uint64_t stride = 1;  // Unsigned: the shape may not be validated yet.
  for (const int axis : {3, 2, 1, 0}) {
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return tensor;
}

TensorDesc lse_like(const TensorDesc& query) {
  return dense_floats(query.device, {1, query.batch(), query.heads(), query.tokens()});
}

bool has_added_term(const AttentionProblem& problem) {
  const auto& mask = problem.extras.mask;
  return problem.extras.bias || (mask && mask->dtype != DType::boolean);
}

double scale_of(const AttentionProblem& problem) {
  return problem.scale.value_or(1 / std::sqrt(static_cast<double>(problem.query.dim())));
}

double visible_pairs(const Mask& mask) {
  // The pairs with first <= key <= query + diagonal.
  const auto triangle = [&](double diagonal, double first) {
    const auto up_to = [&](double rows) {
      const double side = std::max(0.0, rows + diagonal - first);
      return side * (side + 1) / 2;
    };
    return up_to(mask.queries) - up_to(0);
  };
  const auto up_to_diagonal = [&](double diagonal) {
    return triangle(diagonal, 0) - triangle(diagonal, mask.keys);
  };
  return up_to_diagonal(mask.diagonal) - up_to_diagonal(mask.floor - 1.0);
}

std::string short_shape(const std::array<int64_t, 4>& shape) {
  size_t first = 0;
  while (first < 3 && shape[first] == 1) ++first;
  return concat("[", join(std::span(shape).subspan(first)), "]");
}

std::string describe(const TensorDesc& tensor) {
  return concat(bracketed(tensor.shape), " ", name_of(tensor.dtype));
}

size_t ProblemHash::operator()(const AttentionProblem& problem) const {
  // Equality tells apart the rare problems that differ only in what is not mixed in here.
  uint64_t hash = std::hash<std::optional<double>>{}(problem.scale);
  const auto mix = [&](auto value) {
    hash = (hash ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ULL;
    hash ^= hash >> 32;
  };
  for (const TensorDesc* tensor : {&problem.query, &problem.key}) {
    std::ranges::for_each(tensor->shape, mix);
    std::ranges::for_each(tensor->strides, mix);
  }
  mix(problem.precision);
  mix(problem.causal);
  mix(problem.diagonal.offset);
  return hash;
}

}  // namespace foveal
