// Checks on single tensors, for any operation. Each throws ErrorCode::invalid_argument.
#pragma once

#include <initializer_list>

#include "core/text.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

class TensorChecks {
 public:
  /// Messages begin with the operation's name.
  explicit constexpr TensorChecks(const char* operation) : operation_(operation) {}

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(ErrorCode::invalid_argument, operation_, ": ", parts...);
  }

  /// Sizes and strides are within what kernels can index.
  void extent(const char* name, const TensorDesc& tensor) const;
  void device(const char* name, const TensorDesc& tensor, const char* other_name,
              Device other) const;
  void dtype(const char* name, const TensorDesc& tensor,
             std::initializer_list<DType> allowed) const;
  /// float16, bfloat16 or float32.
  void floating(const char* name, const TensorDesc& tensor) const;
  /// No two elements share memory.
  void writable(const char* name, const TensorDesc& tensor) const;
  void address(const char* name, const void* address, int alignment_bytes) const;

 private:
  const char* operation_;
};

}  // namespace foveal
