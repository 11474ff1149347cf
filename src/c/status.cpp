#include "c/status.hpp"

#include <new>
#include <string>

#include "foveal/error.hpp"

namespace foveal::c {
namespace {

constexpr const char* kNoMemory = "the host is out of memory.";

thread_local std::string kept_message;
thread_local const char* last_message = "";

foveal_status status_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return FOVEAL_INVALID_ARGUMENT;
    case ErrorCode::unsupported:
      return FOVEAL_UNSUPPORTED;
    case ErrorCode::backend:
      return FOVEAL_BACKEND_ERROR;
    case ErrorCode::cache_full:  // No C function appends to a cache.
      break;
  }
  return FOVEAL_INTERNAL_ERROR;
}

}  // namespace

foveal_status status_of_exception(const char* function) noexcept {
  const auto keep = [&](foveal_status status, const char* message) {
    try {
      last_message = kept_message.assign(function).append(": ").append(message).c_str();
    } catch (...) {
      last_message = kNoMemory;
    }
    return status;
  };
  try {
    throw;
  } catch (const Error& error) {
    return keep(status_of(error.code()), error.what());
  } catch (const WorkspaceTooSmall& error) {
    return keep(FOVEAL_WORKSPACE_TOO_SMALL, error.what());
  } catch (const std::bad_alloc&) {
    return keep(FOVEAL_OUT_OF_MEMORY, kNoMemory);
  } catch (const std::exception& error) {
    return keep(FOVEAL_INTERNAL_ERROR, error.what());
  } catch (...) {
    return keep(FOVEAL_INTERNAL_ERROR, "an exception of an unknown type was thrown.");
  }
}

}  // namespace foveal::c

int64_t foveal_version() { return FOVEAL_VERSION; }

const char* foveal_last_error() { return foveal::c::last_message; }
