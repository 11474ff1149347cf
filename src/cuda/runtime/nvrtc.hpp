// Finding and calling NVIDIA's run-time compiler.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace foveal::cuda {

using ProgramHandle = struct OpaqueProgram*;

/// tests/cpp/nvidia_abi_test.cpp holds these declarations against NVIDIA's.
struct NvrtcFunctions {
  int (*nvrtcVersion)(int* major, int* minor);
  const char* (*nvrtcGetErrorString)(int result);
  int (*nvrtcCreateProgram)(ProgramHandle* program, const char* source, const char* name,
                            int header_count, const char* const* headers, const char* const* names);
  int (*nvrtcDestroyProgram)(ProgramHandle* program);
  int (*nvrtcCompileProgram)(ProgramHandle program, int option_count, const char* const* options);
  int (*nvrtcGetProgramLogSize)(ProgramHandle program, size_t* bytes);
  int (*nvrtcGetProgramLog)(ProgramHandle program, char* log);
  int (*nvrtcGetCUBINSize)(ProgramHandle program, size_t* bytes);
  int (*nvrtcGetCUBIN)(ProgramHandle program, char* cubin);
  int (*nvrtcGetPTXSize)(ProgramHandle program, size_t* bytes);
  int (*nvrtcGetPTX)(ProgramHandle program, char* ptx);
  int (*nvrtcGetNumSupportedArchs)(int* count);
  int (*nvrtcGetSupportedArchs)(int* architectures);
};

/// 90 for "sm_90a" or "compute_90".
[[nodiscard]] int architecture_of(const std::string& target);

/// The target, or if it is none of the architectures, the PTX of the newest one before it.
[[nodiscard]] std::string target_among(std::span<const int> architectures,
                                       const std::string& target);

struct Compiled {
  std::string cubin;  ///< Or PTX, for a target such as "compute_89".
  std::string log;    ///< With the assembler's report of registers and spills.
};

class Nvrtc {
 public:
  /// Loads the file that FOVEAL_NVRTC names, or else the first NVRTC found. Throws if there is
  /// none.
  static const Nvrtc& get();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// "13.0"
  [[nodiscard]] std::string version() const;

  [[nodiscard]] std::string usable_target(const std::string& target) const {
    return target_among(architectures_, target);
  }

  /// The options that compile() passes for a target such as "sm_90a".
  [[nodiscard]] std::vector<std::string> options(const std::string& target) const;

  /// `source` may include the embedded headers and nothing else.
  [[nodiscard]] Compiled compile(const std::string& source, const std::string& target) const;

 private:
  Nvrtc();

  NvrtcFunctions api_{};
  std::filesystem::path path_;
  std::vector<int> architectures_;
  int major_ = 0;
  int minor_ = 0;
};

}  // namespace foveal::cuda
