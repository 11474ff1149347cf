#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace foveal {

enum class DType { float16, bfloat16, float32 };

[[nodiscard]] std::string_view name_of(DType dtype);
[[nodiscard]] constexpr int size_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

enum class DeviceKind { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

[[nodiscard]] std::string name_of(Device device);

/// No kernel gains from an address aligned to more than this.
inline constexpr int kMaxAlignmentBytes = 16;

/// The largest power of two, up to kMaxAlignmentBytes, that divides the address.
[[nodiscard]] int alignment_of(const void* address);

/// A [batch, heads, tokens, dim] tensor without its address.
struct TensorDesc {
  DType dtype = DType::bfloat16;
  Device device;
  std::array<int64_t, 4> shape{};
  std::array<int64_t, 4> strides{};          ///< In elements. Zero broadcasts an input.
  int alignment_bytes = kMaxAlignmentBytes;  ///< What the caller promises of the first element.

  [[nodiscard]] int64_t batch() const { return shape[0]; }
  [[nodiscard]] int64_t heads() const { return shape[1]; }
  [[nodiscard]] int64_t tokens() const { return shape[2]; }
  [[nodiscard]] int64_t dim() const { return shape[3]; }
  [[nodiscard]] bool empty() const {
    return batch() == 0 || heads() == 0 || tokens() == 0 || dim() == 0;
  }

  bool operator==(const TensorDesc&) const = default;
};

}  // namespace foveal
