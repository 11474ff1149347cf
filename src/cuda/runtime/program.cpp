#include "cuda/runtime/program.hpp"

#include <future>
#include <map>
#include <mutex>

#include "core/text.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/embedded_sources.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace foveal::cuda {
namespace {

/// A program in this process. Threads wait only for the one that they need.
class LoadedProgram {
 public:
  static LoadedProgram& of(const Program& program) {
    static std::mutex mutex;
    static auto& all = *new std::map<std::string, LoadedProgram>();
    const std::scoped_lock lock(mutex);
    return all.try_emplace(program.target + program.source, program).first->second;
  }

  explicit LoadedProgram(Program program) : program_(std::move(program)) {}

  bool is_compiled() {
    const std::scoped_lock lock(mutex_);
    return !cubin_.empty();
  }

  /// Makes no driver call, so any thread may do it.
  void compile() {
    const std::scoped_lock lock(mutex_);
    if (cubin_.empty()) cubin_ = cubin_of(program_);
  }

  LibraryHandle library() {
    compile();
    const std::scoped_lock lock(mutex_);
    if (library_ == nullptr) {
      LibraryHandle library = nullptr;
      check(driver().cuLibraryLoadData(&library, cubin_.data(), nullptr, nullptr, 0, nullptr,
                                       nullptr, 0),
            concat("loading a kernel from NVRTC ", Nvrtc::get().version(),
                   " (the driver must support that major version of CUDA)"));
      library_ = library;
    }
    return library_;
  }

 private:
  Program program_;
  std::mutex mutex_;
  std::string cubin_;  // The driver may read it again for each device.
  LibraryHandle library_ = nullptr;
};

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

void compile_together(const std::vector<Program>& programs) {
  std::vector<std::future<void>> jobs;
  for (const Program& program : programs) {
    LoadedProgram& loaded = LoadedProgram::of(program);
    if (!loaded.is_compiled()) jobs.push_back(std::async(&LoadedProgram::compile, &loaded));
  }
  for (std::future<void>& job : jobs) job.get();
}

Function::Function(const Program& program, const char* entry, int device_index, int threads,
                   size_t shared_bytes)
    : threads_(threads),
      shared_bytes_(static_cast<unsigned>(shared_bytes)),
      may_overlap_(device_info(device_index).sm >= 90) {
  const ContextScope context(device_index);
  KernelHandle kernel = nullptr;
  check(driver().cuLibraryGetKernel(&kernel, LoadedProgram::of(program).library(), entry),
        "finding a kernel");
  check(driver().cuKernelGetFunction(&handle_, kernel), "loading a kernel onto the GPU");
  check(driver().cuFuncSetAttribute(handle_, FunctionAttribute::max_dynamic_shared_size_bytes,
                                    static_cast<int>(shared_bytes)),
        "reserving a kernel's shared memory");
}

void Function::launch_untyped(unsigned blocks, const void* parameters, LaunchQueue& queue) const {
  void* argument = const_cast<void*>(parameters);
  LaunchAttribute overlap{LaunchAttributeId::programmatic_stream_serialization, {1}};
  const LaunchConfig config{{blocks, 1, 1}, {threads_, 1, 1},
                            shared_bytes_,  queue.stream,
                            &overlap,       queue.started && may_overlap_ ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, handle_, &argument, nullptr), "launching a kernel");
  queue.started = true;
}

}  // namespace foveal::cuda
