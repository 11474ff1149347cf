#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace foveal::cuda {

/// A library opened at run time. It is never closed: its code may be in use until the process ends.
class SharedLibrary {
 public:
  /// On failure, appends a line with the loader's reason to `failures`.
  static std::optional<SharedLibrary> open(const std::filesystem::path& path,
                                           std::string& failures);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Throws if the library lacks the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  SharedLibrary(void* handle, std::filesystem::path path)
      : handle_(handle), path_(std::move(path)) {}
  [[nodiscard]] void* address_of(const char* symbol) const;

  void* handle_;
  std::filesystem::path path_;
};

}  // namespace foveal::cuda
