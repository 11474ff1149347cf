#include "cuda/ops/launch_support.hpp"

#include "core/problem.hpp"

namespace foveal::cuda {

std::string spelling_of(DType dtype) {
  return concat("foveal::DType::", dtype == DType::boolean ? "boolean" : name_of(dtype));
}

Refusal why_unaligned(const char* name, const TensorDesc& tensor) {
  if (tensor.empty()) return std::nullopt;
  const auto way_out = [&] {
    return concat("; pass ", name, ".clone(memory_format=torch.contiguous_format)");
  };
  if (tensor.strides[3] != 1) {
    return refuse(name, "'s last stride is ", tensor.strides[3], ", not 1", way_out());
  }
  if (tensor.alignment_bytes < 16) {
    return refuse(name, " starts on a multiple of ", tensor.alignment_bytes, " bytes, not of 16",
                  way_out());
  }
  for (size_t axis = 0; axis < 3; ++axis) {
    if (stride_bytes(tensor, axis) % 16 != 0) {
      return refuse(name, "'s axis ", axis, " steps by ", stride_bytes(tensor, axis),
                    " bytes, not a multiple of 16", way_out());
    }
  }
  return std::nullopt;
}

TensorView view_of(const TensorDesc& tensor) {
  return {nullptr, Divisor(static_cast<int>(tensor.heads())), stride_bytes(tensor, 0),
          stride_bytes(tensor, 1), stride_bytes(tensor, 2)};
}

}  // namespace foveal::cuda
