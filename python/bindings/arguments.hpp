// Reads Python's description of tensors. Messages begin with the operation's name.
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

/// `fields` is (address, shape, strides, dtype, device kind, device index). A tensor with fewer
/// than four axes gains leading ones, unless `axes` names the four that it must have.
Tensor parse_tensor(const char* operation, const char* name, nanobind::handle fields,
                    const char* axes = nullptr);

/// The same, but the type may also be int8, which only codes have.
Tensor parse_codes(const char* operation, const char* name, nanobind::handle fields,
                   const char* axes);

DType parse_dtype(const char* operation, const char* name, std::string_view text);

/// Empty for anything but a string.
std::string_view text_of(nanobind::handle object);

std::string shown(nanobind::handle object);

inline void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace foveal::python
