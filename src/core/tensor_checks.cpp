#include "core/tensor_checks.hpp"

#include <algorithm>
#include <vector>

#include "core/overlap.hpp"
#include "core/problem.hpp"

namespace foveal {

void TensorChecks::extent(const char* name, const TensorDesc& tensor) const {
  // Leaves room to multiply any count or offset by an element size, or by a tile's padding.
  constexpr double kMaxElements = 0x1p48;
  double elements = 1;
  double span = 0;
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] < 0 || tensor.strides[axis] < 0) {
      reject(name, " has shape ", bracketed(tensor.shape), " and strides ",
             bracketed(tensor.strides), ", but neither may be negative. Pass a contiguous copy.");
    }
    const auto size = static_cast<double>(larger<int64_t>(tensor.shape[axis], 1));
    elements *= size;
    span += (size - 1) * static_cast<double>(tensor.strides[axis]);
  }
  if (tensor.tokens() > kMaxTokens || elements > kMaxElements || span > kMaxElements) {
    reject(name, " is ", describe(tensor), ", beyond the limits of ", kMaxTokens,
           " tokens and 2^48 elements. Split the call.");
  }
  if (tensor.alignment_bytes < size_of(tensor.dtype)) {
    reject(name, " starts in the middle of a ", name_of(tensor.dtype), " element. Pass a copy.");
  }
}

void TensorChecks::device(const char* name, const TensorDesc& tensor, const char* other_name,
                          Device other) const {
  if (tensor.device == other) return;
  reject(other_name, " is on ", name_of(other), " but ", name, " is on ", name_of(tensor.device),
         ". Move them to one device.");
}

void TensorChecks::dtype(const char* name, const TensorDesc& tensor,
                         std::initializer_list<DType> allowed) const {
  if (std::ranges::count(allowed, tensor.dtype) > 0) return;
  std::vector<std::string_view> names;
  for (const DType dtype : allowed) names.push_back(name_of(dtype));
  reject(name, " is ", name_of(tensor.dtype), ". Convert it to ", join(names, " or "), ".");
}

void TensorChecks::floating(const char* name, const TensorDesc& tensor) const {
  dtype(name, tensor, {DType::bfloat16, DType::float16, DType::float32});
}

void TensorChecks::writable(const char* name, const TensorDesc& tensor) const {
  if (!may_overlap_itself(tensor)) return;
  reject("elements of ", name, " share memory (shape ", bracketed(tensor.shape), ", strides ",
         bracketed(tensor.strides), "). Pass a tensor that is not expanded.");
}

void TensorChecks::address(const char* name, const void* address, int alignment_bytes) const {
  if (address == nullptr) reject(name, " has no memory. Pass an allocated tensor.");
  if (alignment_of(address) < smaller(alignment_bytes, kMaxAlignmentBytes)) {
    reject(name, " is aligned to ", alignment_of(address), " bytes, but the plan expects ",
           alignment_bytes, ". Align it, or plan with its true alignment.");
  }
}

}  // namespace foveal
