#include "cuda/ops/launch_support.hpp"

#include "core/cache_layout.hpp"
#include "core/problem.hpp"

namespace foveal::cuda {

std::string spelling_of(DType dtype) {
  return concat("foveal::DType::", dtype == DType::boolean ? "boolean" : name_of(dtype));
}

std::string entry_point(std::string_view name, std::string_view params, std::string_view function,
                        std::string_view launch_bounds) {
  return concat("extern \"C\" __global__ void __launch_bounds__(", launch_bounds, ")\nfoveal_",
                name, "(const __grid_constant__ ", params, " params) { ", function,
                "(params); }\n");
}

Refusal why_too_old(const DeviceInfo& device, int oldest_sm) {
  if (device.sm >= oldest_sm) return std::nullopt;
  return refuse("needs sm_", oldest_sm, " or newer, but the device is sm_", device.sm);
}

Refusal why_unaligned(const char* name, const TensorDesc& tensor, int fp8_bytes) {
  if (tensor.empty()) return std::nullopt;
  const auto way_out = [&] {
    return concat("; pass ", name, ".clone(memory_format=torch.contiguous_format)");
  };
  if (tensor.strides[3] != 1) {
    return refuse(name, "'s last stride is ", tensor.strides[3], ", not 1", way_out());
  }
  const int unit = size_of(tensor.dtype) == 1 ? fp8_bytes : 16;
  if (tensor.alignment_bytes < unit) {
    return refuse(name, " starts on a multiple of ", tensor.alignment_bytes, " bytes, not of ",
                  unit, way_out());
  }
  for (size_t axis = 0; axis < 3; ++axis) {
    if (stride_bytes(tensor, axis) % unit != 0) {
      return refuse(name, "'s axis ", axis, " steps by ", stride_bytes(tensor, axis),
                    " bytes, not a multiple of ", unit, way_out());
    }
  }
  return std::nullopt;
}

bool has_aligned_rows(const TensorDesc& tensor, int bytes) {
  bool aligned = tensor.dim() > 1 && tensor.strides[3] == 1 && tensor.alignment_bytes >= bytes;
  for (size_t axis = 0; axis < 3; ++axis) aligned &= stride_bytes(tensor, axis) % bytes == 0;
  return aligned;
}

Refusal why_not_head_dims(const AttentionProblem& problem) {
  for (const int64_t dim : {problem.query.dim(), channels_of(problem.value)}) {
    if (dim % 8 != 0 || dim > kMaxHeadDim) {
      return refuse("needs head dims that are multiples of 8 up to ", kMaxHeadDim, ", not ", dim);
    }
  }
  return std::nullopt;
}

Refusal why_not_tuned(const AttentionProblem& problem) {
  if (problem.query.dtype == DType::float32) {
    return refuse("needs float16, bfloat16 or FP8, but the tensors are float32");
  }
  return why_not_head_dims(problem);
}

TensorView view_of(const TensorDesc& tensor) {
  return {nullptr, Divisor(static_cast<int>(tensor.heads())), stride_bytes(tensor, 0),
          stride_bytes(tensor, 1), stride_bytes(tensor, 2)};
}

}  // namespace foveal::cuda
