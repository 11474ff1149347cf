// Asks a PyTorch tensor about itself through Python, so that nothing links to PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace foveal::python {

/// The texts last as long as the object that was asked.
struct TensorFacts {
  uintptr_t address;
  nanobind::tuple shape, strides;
  std::string_view dtype;  ///< Such as "bfloat16".
  std::string_view device_kind;
  int device_index;
};

/// `tensor` is a dense torch.Tensor, or a tuple of its facts for one that has no memory.
TensorFacts facts_of(nanobind::handle tensor);

/// Of a torch.dtype. Anything else gives its text.
std::string_view dtype_name(nanobind::handle dtype);

}  // namespace foveal::python
