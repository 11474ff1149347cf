#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portability.hpp"

namespace foveal {

/// Divides a caller's workspace among a plan's buffers, each aligned to a cache line.
class WorkspaceLayout {
 public:
  static constexpr size_t kAlignmentBytes = 128;

  /// Returns the buffer's offset, for at().
  size_t reserve(size_t bytes) {
    const size_t offset = used_bytes_;
    used_bytes_ += round_up(bytes, kAlignmentBytes);
    return offset;
  }

  template <class T>
  struct Part {
    size_t offset = 0;

    [[nodiscard]] T* in(void* workspace) const { return at<T>(workspace, offset); }
  };

  template <class T>
  Part<T> reserve_for(size_t count) {
    return {reserve(count * sizeof(T))};
  }

  /// With room to align the start.
  [[nodiscard]] size_t bytes() const {
    return used_bytes_ == 0 ? 0 : used_bytes_ + kAlignmentBytes;
  }

  template <class T>
  [[nodiscard]] static T* at(void* workspace, size_t offset) {
    const size_t padding = (0 - reinterpret_cast<uintptr_t>(workspace)) % kAlignmentBytes;
    return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + padding + offset);
  }

 private:
  size_t used_bytes_ = 0;
};

}  // namespace foveal
