#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace foveal::cuda {

/// Compiled kernels on disk, one checksummed file each. Files appear by rename, so processes share
/// a folder without locks. Nothing here throws: a damaged or read-only cache costs only time.
class DiskCache {
 public:
  /// In FOVEAL_CACHE_DIR, or else the user's cache folder. Without either, it stores nothing.
  static DiskCache from_environment();

  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Empty if there is none.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// Its files are run as code, so a folder is neither read nor written if anyone but this user and
  /// root may write to it. Nor is such a file read.
  [[nodiscard]] bool is_trusted() const;

  [[nodiscard]] std::optional<std::string> load(std::string_view key) const;
  void store(std::string_view key, std::string_view content) const;

  struct Usage {
    size_t files = 0;
    size_t bytes = 0;
  };
  [[nodiscard]] Usage usage() const;

 private:
  [[nodiscard]] std::filesystem::path file_of(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace foveal::cuda
