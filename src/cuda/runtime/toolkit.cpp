#include "cuda/runtime/toolkit.hpp"

#include <mutex>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kNewestToolkit = 13;

#ifdef _WIN32
constexpr const char* kToolkitFolder = "bin";
#else
constexpr const char* kToolkitFolder = "lib64";
#endif

struct PreferredFolders {
  std::mutex mutex;
  std::vector<fs::path> folders;
};

PreferredFolders& preferred() {
  static PreferredFolders instance;
  return instance;
}

std::vector<fs::path> search_folders() {
  const std::scoped_lock lock(preferred().mutex);
  std::vector<fs::path> folders = preferred().folders;
  folders.emplace_back();  // The system's loader.
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = environment(variable))
      folders.push_back(fs::path(*root) / kToolkitFolder);
  }
  folders.push_back(fs::path("/usr/local/cuda") / kToolkitFolder);
  return folders;
}

}  // namespace

void prefer_toolkit_folders(std::vector<fs::path> folders) {
  const std::scoped_lock lock(preferred().mutex);
  preferred().folders = std::move(folders);
}

SharedLibrary open_toolkit_library(const ToolkitLibrary& wanted) {
  const std::string missing = concat(wanted.description, ", was not found:\n");
  const std::string sources = concat(
      "It comes with the CUDA toolkit, with every CUDA build of PyTorch, and with `pip install ",
      wanted.package, "`.");
  std::string failures;
  if (const auto file = environment(wanted.variable)) {
    if (auto library = SharedLibrary::open(*file, failures)) return *library;
    fail(ErrorCode::backend, missing, failures, "Set ", wanted.variable,
         " to the library's file, or unset it. ", sources);
  }
  for (const fs::path& folder : search_folders()) {
    for (int major = kNewestToolkit; major >= kOldestToolkit; --major) {
      if (auto library = SharedLibrary::open(folder / wanted.file_name(major), failures)) {
        return *library;
      }
    }
  }
  fail(ErrorCode::backend, missing, failures, sources, " If it lies elsewhere, set ",
       wanted.variable, " to its file.");
}

}  // namespace foveal::cuda
