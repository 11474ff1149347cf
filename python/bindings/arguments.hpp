// Reads Python's tensors. Messages begin with the operation's name.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal::python {

struct Tensor {
  TensorDesc description;
  void* data;
};

/// `given` is as facts_of() takes it. A tensor with fewer
/// than four axes gains leading ones, unless `axes` names the four that it must have.
Tensor parse_tensor(const char* operation, const char* name, nanobind::handle given,
                    const char* axes = nullptr);

/// The same, but the type may also be int8, which only codes have.
Tensor parse_codes(const char* operation, const char* name, nanobind::handle given,
                   const char* axes);

/// The order in which a caller's q, k, v, coefficients and output have their axes, as letters:
/// "bthd" is [batch, tokens, heads, dim]. An axis that it lacks has one element.
///
/// "btghd" has groups of heads. Those of q must be viewable as one axis, and all else is read at
/// each group's first head.
class Axes {
 public:
  explicit Axes(std::string_view letters = kOwn);

  /// With `codes`, the type may be int8.
  [[nodiscard]] Tensor parse(const char* operation, const char* name, nanobind::handle given,
                             bool codes = false) const;
  /// The output that a call allocates: contiguous, unless the order is foveal's own.
  [[nodiscard]] TensorDesc output_like(const TensorDesc& query, const TensorDesc& value) const;
  /// In the caller's order. `groups` counts the K/V heads.
  [[nodiscard]] nanobind::tuple shape_of(const TensorDesc& output, int64_t groups) const;
  [[nodiscard]] nanobind::tuple strides_of(const TensorDesc& output, int64_t groups) const;

 private:
  static constexpr std::string_view kOwn = "bhtd";

  [[nodiscard]] bool has(char letter) const { return letters_.find(letter) != std::string::npos; }

  std::string letters_;
};

DType parse_dtype(const char* operation, const char* name, std::string_view text);

/// Empty for anything but a string.
std::string_view text_of(nanobind::handle object);

std::string shown(nanobind::handle object);

inline void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace foveal::python
