// From exceptions to the C interface's statuses and messages.
#pragma once

#include <stdexcept>

#include "foveal/foveal.h"

namespace foveal::c {

/// The C++ interface has no such failure, since it is not told a workspace's size.
struct WorkspaceTooSmall : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// For a catch block. It keeps the message for this thread, after the function's name.
[[nodiscard]] foveal_status status_of_exception(const char* function) noexcept;

template <class Body>
[[nodiscard]] foveal_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return FOVEAL_OK;
  } catch (...) {
    return status_of_exception(function);
  }
}

}  // namespace foveal::c
