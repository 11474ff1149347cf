#include "cuda/runtime/program.hpp"

#include <future>
#include <map>
#include <mutex>

#include "core/text.hpp"
#include "cuda/runtime/architectures.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/embedded_sources.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace foveal::cuda {
namespace {

/// What this process's GPUs run for a program. That of another architecture is PTX.
Program runnable(Program program) {
  if (const auto forced = forced_architecture(); forced && *forced != kHopperSm)
    program.target = concat("compute_", portable_instructions(*forced));
  return program;
}

std::string cache_key_of(const Program& program) {
  const Nvrtc& nvrtc = Nvrtc::get();
  return concat("nvrtc ", nvrtc.version(), " ", join(nvrtc.options(program.target), " "),
                "\nheaders ", embedded_sources_digest(), "\n", program.source);
}

/// Only code for Hopper or later waits for the launch before it.
bool may_overlap(const Program& program) {
  const std::string target = Nvrtc::get().usable_target(runnable(program).target);
  return architecture_of(target) >= kHopperSm;
}

/// A program in this process. Threads wait only for the one that they need.
class LoadedProgram {
 public:
  static LoadedProgram& of(const Program& program) {
    static std::mutex mutex;
    static auto& all = *new std::map<std::string, LoadedProgram>();
    const std::scoped_lock lock(mutex);
    return all.try_emplace(program.target + program.source, program).first->second;
  }

  explicit LoadedProgram(Program program) : program_(runnable(std::move(program))) {}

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
  const std::string key = cache_key_of(program);
  const DiskCache cache = DiskCache::from_environment();
  if (auto cubin = cache.load(key)) return *cubin;
  std::string cubin = Nvrtc::get().compile(program.source, program.target).cubin;
  cache.store(key, cubin);
  return cubin;
}

bool fill_cache(const Program& program) {
  static_cast<void>(cubin_of(program));
  return DiskCache::from_environment().load(cache_key_of(program)).has_value();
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
      may_overlap_(may_overlap(program)) {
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
