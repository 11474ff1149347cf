// Whatever is written over a kernel's file, the cache gives nothing, or what would be stored as
// just those bytes. The fuzzer can forge a checksum: only permissions guard against that.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "cuda/runtime/disk_cache.hpp"

// The first byte says how much of the true file is kept, and the second whether its end is too.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fs = std::filesystem;
  if (size < 2) return -1;
  const foveal::cuda::DiskCache cache(fs::temp_directory_path() /
                                      ("foveal-fuzz-" + std::to_string(getpid())));
  cache.store("key", "content");
  const fs::path file = fs::directory_iterator(cache.folder())->path();
  const size_t start = data[0] % (fs::file_size(file) + 1);
  if (data[1] % 2 == 0) fs::resize_file(file, start);
  std::fstream(file, std::ios::binary | std::ios::in | std::ios::out)
      .seekp(static_cast<std::streamoff>(start))
      .write(reinterpret_cast<const char*>(data + 2), static_cast<std::streamsize>(size - 2));
  if (const auto loaded = cache.load("key")) {
    const auto bytes = [&] {
      std::ifstream stream(file, std::ios::binary);
      return std::string(std::istreambuf_iterator<char>(stream), {});
    };
    const std::string found = bytes();
    cache.store("key", *loaded);
    if (loaded->empty() || bytes() != found) std::abort();
  }
  fs::remove_all(cache.folder());
  return 0;
}
