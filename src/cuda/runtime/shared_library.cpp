#include "cuda/runtime/shared_library.hpp"

#include "core/text.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace foveal::cuda {
namespace {

#ifdef _WIN32
void* open_handle(const std::filesystem::path& path) { return LoadLibraryW(path.c_str()); }
void* find_symbol(void* handle, const char* symbol) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle), symbol));
}
std::string last_failure(const std::filesystem::path& path) {
  return concat(path.string(), ": system error ", GetLastError());
}
#else
void* open_handle(const std::filesystem::path& path) {
  return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
}
void* find_symbol(void* handle, const char* symbol) { return dlsym(handle, symbol); }
std::string last_failure(const std::filesystem::path& path) {
  const char* reason = dlerror();
  return reason != nullptr ? reason : path.string();
}
#endif

}  // namespace

std::optional<SharedLibrary> SharedLibrary::open(const std::filesystem::path& path,
                                                 std::string& failures) {
  if (void* handle = open_handle(path)) return SharedLibrary(handle, path);
  failures += concat("  ", last_failure(path), "\n");
  return std::nullopt;
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = find_symbol(handle_, symbol);
  if (address == nullptr) {
    fail(ErrorCode::backend, path_.string(), " has no function ", symbol,
         ". Install the version that comes with CUDA 12 or newer.");
  }
  return address;
}

}  // namespace foveal::cuda
