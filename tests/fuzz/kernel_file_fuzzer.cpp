// Whatever is written over a kernel's file, the cache gives that kernel or nothing.
#include <unistd.h>

#include <cstdlib>
#include <fstream>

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
  if (cache.load("key").value_or("content") != "content") std::abort();
  fs::remove_all(cache.folder());
  return 0;
}
