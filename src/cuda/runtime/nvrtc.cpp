#include "cuda/runtime/nvrtc.hpp"

#include <memory>

#include "core/text.hpp"
#include "cuda/runtime/embedded_sources.hpp"
#include "cuda/runtime/toolkit.hpp"

namespace foveal::cuda {
namespace {

#ifdef _WIN32
std::string library_file(int major) { return concat("nvrtc64_", major, "0_0.dll"); }
std::string builtins_file(int major, int minor) {
  return concat("nvrtc-builtins64_", major, minor, ".dll");
}
#else
std::string library_file(int major) { return concat("libnvrtc.so.", major); }
std::string builtins_file(int major, int minor) {
  return concat("libnvrtc-builtins.so.", major, ".", minor);
}
#endif

/// 12.0 aborts the process on our templates, and before 12.4 warps have no FP8 product.
constexpr std::pair kOldestVersion{kOldestToolkit, 4};

constexpr ToolkitLibrary kLibrary{.description = "NVRTC, which compiles the GPU kernels",
                                  .variable = "FOVEAL_NVRTC",
                                  .package = "nvidia-cuda-nvrtc",
                                  .file_name = library_file};

}  // namespace

int architecture_of(const std::string& target) {
  return std::stoi(target.substr(target.find('_') + 1));
}

std::string target_among(std::span<const int> architectures, const std::string& target) {
  const int wanted = architecture_of(target);
  int newest = 0;
  for (const int known : architectures) {
    if (known <= wanted && known > newest) newest = known;
  }
  return newest == wanted || newest == 0 ? target : concat("compute_", newest);
}

const Nvrtc& Nvrtc::get() {
  static const Nvrtc& instance = *new Nvrtc();
  return instance;
}

Nvrtc::Nvrtc() {
  const SharedLibrary library = open_toolkit_library(kLibrary);
  path_ = library.path();
#define FOVEAL_BIND(function) library.bind(api_.function, #function)
  FOVEAL_BIND(nvrtcVersion);
  FOVEAL_BIND(nvrtcGetErrorString);
  FOVEAL_BIND(nvrtcCreateProgram);
  FOVEAL_BIND(nvrtcDestroyProgram);
  FOVEAL_BIND(nvrtcCompileProgram);
  FOVEAL_BIND(nvrtcGetProgramLogSize);
  FOVEAL_BIND(nvrtcGetProgramLog);
  FOVEAL_BIND(nvrtcGetCUBINSize);
  FOVEAL_BIND(nvrtcGetCUBIN);
  FOVEAL_BIND(nvrtcGetPTXSize);
  FOVEAL_BIND(nvrtcGetPTX);
  FOVEAL_BIND(nvrtcGetNumSupportedArchs);
  FOVEAL_BIND(nvrtcGetSupportedArchs);
#undef FOVEAL_BIND
  api_.nvrtcVersion(&major_, &minor_);
  if (std::pair(major_, minor_) < kOldestVersion) {
    fail(ErrorCode::backend, path_.string(), " is NVRTC ", version(), ", but ",
         kOldestVersion.first, ".", kOldestVersion.second,
         " or newer is needed. Install a newer CUDA toolkit or CUDA build of PyTorch.");
  }
  int count = 0;
  api_.nvrtcGetNumSupportedArchs(&count);
  architectures_.resize(count);
  api_.nvrtcGetSupportedArchs(architectures_.data());
  // NVRTC opens its builtins by bare name, which fails from a folder that the loader does not
  // search, unless they are open already. If this fails too, compile() reports it.
  std::string ignored;
  SharedLibrary::open(path_.parent_path() / builtins_file(major_, minor_), ignored);
}

std::string Nvrtc::version() const { return concat(major_, ".", minor_); }

std::vector<std::string> Nvrtc::options(const std::string& target) const {
  std::vector<std::string> options{"--std=c++20", "--gpu-architecture=" + usable_target(target),
                                   "--device-as-default-execution-space", "--ptxas-options=-v"};
  // From 12.9 on NVRTC has a cache of its own, whose hits hide the assembler's report.
  if (std::pair(major_, minor_) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

Compiled Nvrtc::compile(const std::string& source, const std::string& target) const {
  Compiled compiled;
  const auto check = [&](int result) {
    if (result == 0) return;
    fail(ErrorCode::backend, "NVRTC ", version(), " (", path_.string(),
         ") could not compile a kernel for ", target, ": ", api_.nvrtcGetErrorString(result), "\n",
         compiled.log, "\nSet FOVEAL_NVRTC to another NVRTC, or report this with the text above.");
  };

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedSource& header : embedded_sources()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  ProgramHandle program = nullptr;
  check(api_.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<ProgramHandle, decltype(api_.nvrtcDestroyProgram)> owner(
      &program, api_.nvrtcDestroyProgram);

  const std::vector<std::string> flags = options(target);
  std::vector<const char*> flag_texts;
  flag_texts.reserve(flags.size());
  for (const std::string& flag : flags) flag_texts.push_back(flag.c_str());
  const int result =
      api_.nvrtcCompileProgram(program, static_cast<int>(flags.size()), flag_texts.data());

  const auto read = [&](auto get_size, auto get_bytes) {
    size_t bytes = 0;
    check(get_size(program, &bytes));
    std::string content(bytes, '\0');
    check(get_bytes(program, content.data()));
    return content;
  };
  compiled.log = read(api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog);
  if (compiled.log.ends_with('\0')) compiled.log.pop_back();
  check(result);
  compiled.cubin = usable_target(target).starts_with("sm_")
                       ? read(api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN)
                       : read(api_.nvrtcGetPTXSize, api_.nvrtcGetPTX);
  return compiled;
}

}  // namespace foveal::cuda
