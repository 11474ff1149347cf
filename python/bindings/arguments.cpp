#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "core/text.hpp"
#include "foveal/attention.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

Device parse_device(const char* operation, const char* name, std::string_view kind, int index) {
  if (kind == "cpu") return {};
  if (kind == "cuda") return {DeviceKind::cuda, index};
  fail(ErrorCode::unsupported, operation, ": ", name, " is on a ", kind,
       " device. Move it to the CPU or a CUDA GPU.");
}

Tensor parse_all_but_dtype(const char* operation, const char* name, nb::handle fields,
                           const char* axes) {
  const auto items = nb::cast<nb::tuple>(fields);
  const nb::object shape = items[1];
  const nb::object strides = items[2];
  const size_t rank = nb::len(shape);
  if (axes != nullptr ? rank != 4 : rank > 4) {
    fail(ErrorCode::invalid_argument, operation, ": ", name, " has shape ", shown(nb::list(shape)),
         axes != nullptr ? concat(", but needs four axes. View it as ", axes, ".")
                         : ", but may have four axes at most. Flatten its leading ones.");
  }
  Tensor tensor{{.shape = {1, 1, 1, 1}}, pointer(nb::cast<uintptr_t>(items[0]))};
  TensorDesc& description = tensor.description;
  for (size_t axis = 0; axis < rank; ++axis) {
    description.shape[4 - rank + axis] = nb::cast<int64_t>(shape[axis]);
    description.strides[4 - rank + axis] = nb::cast<int64_t>(strides[axis]);
  }
  description.alignment_bytes = alignment_of(tensor.data);
  description.device = parse_device(operation, name, text_of(items[4]), nb::cast<int>(items[5]));
  return tensor;
}

nb::object without_groups(const char* operation, const char* name, nb::handle fields) {
  const nb::object shape = fields[1], strides = fields[2];
  const auto at = [](nb::handle figures, size_t axis) { return nb::cast<int64_t>(figures[axis]); };
  const bool joins = nb::len(shape) == 5 && std::string_view(name) == "q" && at(shape, 3) != 1;
  if (nb::len(shape) != 5 || (joins && at(strides, 2) != at(shape, 3) * at(strides, 3))) {
    fail(ErrorCode::invalid_argument, operation, ": ", name,
         " has no groups that can be read in place. Flatten its groups and heads.");
  }
  return nb::make_tuple(
      fields[0],
      nb::make_tuple(shape[0], shape[1], at(shape, 2) * (joins ? at(shape, 3) : 1), shape[4]),
      nb::make_tuple(strides[0], strides[1], strides[joins ? 3 : 2], strides[4]), fields[3],
      fields[4], fields[5]);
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

Tensor parse_tensor(const char* operation, const char* name, nb::handle fields, const char* axes) {
  Tensor tensor = parse_all_but_dtype(operation, name, fields, axes);
  tensor.description.dtype = parse_dtype(operation, name, text_of(fields[3]));
  return tensor;
}

Tensor parse_codes(const char* operation, const char* name, nb::handle fields, const char* axes) {
  if (text_of(fields[3]) != name_of(DType::int8))
    return parse_tensor(operation, name, fields, axes);
  Tensor tensor = parse_all_but_dtype(operation, name, fields, axes);
  tensor.description.dtype = DType::int8;
  return tensor;
}

Axes::Axes(std::string_view letters)
    : grouped_(letters == "btghd"), letters_(grouped_ ? "bthd" : letters) {
  if (letters_ != kOwn && letters_ != "bthd" && letters_ != "thd" && letters_ != "btd")
    fail(ErrorCode::invalid_argument, "attention: axes is ", letters, ". Leave it unset.");
}

Tensor Axes::parse(const char* operation, const char* name, nb::handle fields,
                   decltype(&parse_codes) read) const {
  if (letters_ == kOwn) return read(operation, name, fields, "[batch, heads, tokens, dim]");
  const nb::object four = grouped_ ? without_groups(operation, name, fields) : nb::borrow(fields);
  const nb::object shape = four[1];
  if (const size_t rank = letters_.size(); nb::len(shape) != rank) {
    fail(ErrorCode::invalid_argument, operation, ": ", name, " has shape ", shown(nb::list(shape)),
         ". View it as [", letters_[0] == 'b' ? "batch, " : "", "tokens, ",
         letters_[rank - 2] == 'h' ? "heads, " : "", "dim].");
  }
  Tensor tensor = read(operation, name, four, nullptr);
  TensorDesc& description = tensor.description;
  const TensorDesc given = description;
  for (size_t axis = 0; axis < 4; ++axis) {
    const size_t place = letters_.find(kOwn[axis]);
    const size_t source = place == std::string::npos ? 0 : 4 - letters_.size() + place;
    description.shape[axis] = given.shape[source];
    description.strides[axis] = given.strides[source];
  }
  return tensor;
}

TensorDesc Axes::output_like(const TensorDesc& query, const TensorDesc& value) const {
  TensorDesc output = foveal::output_like(query, value);
  int64_t stride = 1;
  for (size_t i = letters_.size(); letters_ != kOwn && i-- > 0;) {
    const size_t axis = kOwn.find(letters_[i]);
    output.strides[axis] = stride;
    stride *= std::max<int64_t>(1, output.shape[axis]);
  }
  return output;
}

nb::list Axes::arranged(const std::array<int64_t, 4>& figures) const {
  nb::list list;
  for (const char letter : letters_) list.append(figures[kOwn.find(letter)]);
  return list;
}

}  // namespace foveal::python
