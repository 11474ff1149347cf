#pragma once

#include <stdexcept>
#include <string>

namespace foveal {

enum class ErrorCode {
  invalid_argument,  ///< The call has no meaning, on any device.
  unsupported,       ///< The call is valid, but no kernel can run it here.
  backend,           ///< The CUDA driver or NVRTC is missing, or failed.
  cache_full,        ///< A cache has no room for more tokens. It is unchanged.
};

/// Every failure of the library. The message names the cause and a way out.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace foveal
