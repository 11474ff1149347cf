#include "cuda/runtime/program.hpp"

#include <map>
#include <mutex>

#include "core/text.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/embedded_sources.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace foveal::cuda {
namespace {

/// Loads each program once. Threads wait only for the program that they need.
LibraryHandle library_of(const Program& program) {
  struct Entry {
    std::mutex mutex;
    std::string cubin;  // The driver may read it again for each device.
    LibraryHandle library = nullptr;
  };
  struct Registry {
    std::mutex mutex;
    std::map<std::string, Entry> entries;
  };
  static Registry& registry = *new Registry();

  std::unique_lock registry_lock(registry.mutex);
  Entry& entry = registry.entries[program.target + program.source];
  registry_lock.unlock();

  const std::scoped_lock lock(entry.mutex);
  if (entry.library == nullptr) {
    entry.cubin = cubin_of(program);
    LibraryHandle library = nullptr;
    check(driver().cuLibraryLoadData(&library, entry.cubin.data(), nullptr, nullptr, 0, nullptr,
                                     nullptr, 0),
          concat("loading a kernel from NVRTC ", Nvrtc::get().version(),
                 " (the driver must support that major version of CUDA)"));
    entry.library = library;
  }
  return entry.library;
}

}  // namespace

std::string cubin_of(const Program& program) {
  const Nvrtc& nvrtc = Nvrtc::get();
  const std::string key =
      concat("nvrtc ", nvrtc.version(), " ", join(nvrtc.options(program.target), " "), "\nheaders ",
             embedded_sources_digest(), "\n", program.source);
  const DiskCache cache = DiskCache::from_environment();
  if (auto cubin = cache.load(key)) return *cubin;
  std::string cubin = nvrtc.compile(program.source, program.target).cubin;
  cache.store(key, cubin);
  return cubin;
}

Function::Function(const Program& program, const char* entry, int device_index, int threads,
                   size_t shared_bytes)
    : threads_(threads), shared_bytes_(static_cast<unsigned>(shared_bytes)) {
  const ContextScope context(device_index);
  KernelHandle kernel = nullptr;
  check(driver().cuLibraryGetKernel(&kernel, library_of(program), entry), "finding a kernel");
  check(driver().cuKernelGetFunction(&handle_, kernel), "loading a kernel onto the GPU");
  check(driver().cuFuncSetAttribute(handle_, FunctionAttribute::max_dynamic_shared_size_bytes,
                                    static_cast<int>(shared_bytes)),
        "reserving a kernel's shared memory");
}

void Function::launch_untyped(unsigned blocks, const void* parameters, void* stream) const {
  void* argument = const_cast<void*>(parameters);
  check(driver().cuLaunchKernel(handle_, blocks, 1, 1, threads_, 1, 1, shared_bytes_, stream,
                                &argument, nullptr),
        "launching a kernel");
}

}  // namespace foveal::cuda
