#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "core/text.hpp"
#include "foveal/attention.hpp"
#include "tensor_facts.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

Device parse_device(const char* operation, const char* name, std::string_view kind, int index) {
  if (kind == "cpu") return {};
  if (kind == "cuda") return {DeviceKind::cuda, index};
  fail(ErrorCode::unsupported, operation, ": ", name, " is on a ", kind,
       " device. Move it to the CPU or a CUDA GPU.");
}

using Figures = std::array<int64_t, 5>;

/// A shape or strides of up to five axes.
Figures figures_of(const nb::tuple& tuple) {
  Figures figures{};
  size_t axis = 0;
  for (const nb::handle figure : tuple) figures.at(axis++) = nb::cast<int64_t>(figure);
  return figures;
}

/// Of three to five axes.
nb::tuple tuple_of(const Figures& figures, size_t rank) {
  const auto [a, b, c, d, e] = figures;
  if (rank == 4) return nb::make_tuple(a, b, c, d);
  return rank == 3 ? nb::make_tuple(a, b, c) : nb::make_tuple(a, b, c, d, e);
}

/// Its shape is left at ones.
Tensor parse_elements(const char* operation, const char* name, const TensorFacts& facts,
                      bool codes) {
  Tensor tensor{{.shape = {1, 1, 1, 1}}, pointer(facts.address)};
  TensorDesc& description = tensor.description;
  description.alignment_bytes = alignment_of(tensor.data);
  description.device = parse_device(operation, name, facts.device_kind, facts.device_index);
  const std::string_view dtype = facts.dtype;
  description.dtype =
      codes && dtype == name_of(DType::int8) ? DType::int8 : parse_dtype(operation, name, dtype);
  return tensor;
}

Tensor parse_in_order(const char* operation, const char* name, nb::handle given, const char* axes,
                      bool codes) {
  const TensorFacts facts = facts_of(given);
  const nb::tuple& sizes = facts.shape;
  const size_t rank = sizes.size();
  if (axes != nullptr ? rank != 4 : rank > 4) {
    fail(ErrorCode::invalid_argument, operation, ": ", name, " has shape ", shown(nb::list(sizes)),
         axes != nullptr ? concat(", but needs four axes. View it as ", axes, ".")
                         : ", but may have four axes at most. Flatten its leading ones.");
  }
  Tensor tensor = parse_elements(operation, name, facts, codes);
  std::copy_n(figures_of(sizes).begin(), rank, tensor.description.shape.end() - rank);
  std::copy_n(figures_of(facts.strides).begin(), rank, tensor.description.strides.end() - rank);
  return tensor;
}

}  // namespace

std::string shown(nb::handle object) { return nb::repr(object).c_str(); }

std::string_view text_of(nb::handle object) {
  std::string_view text;
  nb::try_cast(object, text);
  return text;
}

DType parse_dtype(const char* operation, const char* name, std::string_view text) {
  for (int i = 0; i <= static_cast<int>(DType::int64); ++i) {
    if (text == name_of(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  fail(ErrorCode::unsupported, operation, ": ", name, " is ", text,
       ". Convert it to bfloat16, float16 or float32, a mask to bool, or lengths to int32.");
}

Tensor parse_tensor(const char* operation, const char* name, nb::handle given, const char* axes) {
  return parse_in_order(operation, name, given, axes, /*codes=*/false);
}

Tensor parse_codes(const char* operation, const char* name, nb::handle given, const char* axes) {
  return parse_in_order(operation, name, given, axes, /*codes=*/true);
}

Axes::Axes(std::string_view letters) : letters_(letters) {
  if (letters != kOwn && letters != "bthd" && letters != "thd" && letters != "btd" &&
      letters != "btghd")
    fail(ErrorCode::invalid_argument, "attention: axes is ", letters, ". Leave it unset.");
}

Tensor Axes::parse(const char* operation, const char* name, nb::handle given, bool codes) const {
  if (letters_ == kOwn)
    return parse_in_order(operation, name, given, "[batch, heads, tokens, dim]", codes);
  const TensorFacts facts = facts_of(given);
  const nb::tuple& sizes = facts.shape;
  const auto refuse = [&] {
    fail(ErrorCode::invalid_argument, operation, ": ", name, " has shape ", shown(nb::list(sizes)),
         ". View it as [", has('b') ? "batch, " : "", "tokens, ", has('h') ? "heads, " : "",
         "dim].");
  };
  if (sizes.size() != letters_.size()) refuse();
  Figures shape = figures_of(sizes), strides = figures_of(facts.strides);
  if (has('g')) {
    const bool joins = std::string_view(name) == "q" && shape[3] != 1;
    if (joins && strides[2] != shape[3] * strides[3]) refuse();
    shape[3] = joins ? shape[2] * shape[3] : shape[2];
    strides[3] = strides[joins ? 3 : 2];
  }
  Tensor tensor = parse_elements(operation, name, facts, codes);
  for (size_t axis = 0; axis < 4; ++axis) {
    if (!has(kOwn[axis])) continue;
    tensor.description.shape[axis] = shape.at(letters_.find(kOwn[axis]));
    tensor.description.strides[axis] = strides.at(letters_.find(kOwn[axis]));
  }
  return tensor;
}

TensorDesc Axes::output_like(const TensorDesc& query, const TensorDesc& value) const {
  TensorDesc output = foveal::output_like(query, value);
  int64_t stride = 1;
  for (size_t i = letters_.size(); letters_ != kOwn && i-- > 0;) {
    if (letters_[i] == 'g') continue;
    const size_t axis = kOwn.find(letters_[i]);
    output.strides[axis] = stride;
    stride *= std::max<int64_t>(1, output.shape[axis]);
  }
  return output;
}

nb::tuple Axes::shape_of(const TensorDesc& output, int64_t groups) const {
  Figures shape{};
  std::ranges::transform(letters_, shape.begin(), [&](char letter) {
    const int64_t size = letter == 'g' ? groups : output.shape[kOwn.find(letter)];
    return letter == 'h' && has('g') ? size / std::max<int64_t>(1, groups) : size;
  });
  return tuple_of(shape, letters_.size());
}

nb::tuple Axes::strides_of(const TensorDesc& output, int64_t groups) const {
  const int64_t group_stride = output.heads() / std::max<int64_t>(1, groups) * output.strides[1];
  Figures strides{};
  std::ranges::transform(letters_, strides.begin(), [&](char letter) {
    return letter == 'g' ? group_stride : output.strides[kOwn.find(letter)];
  });
  return tuple_of(strides, letters_.size());
}

}  // namespace foveal::python
