// From generated source to a function that can be launched.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/driver.hpp"

namespace foveal::cuda {

/// One translation unit: a few lines that pick a configuration of the embedded headers.
struct Program {
  std::string source;
  std::string target;  ///< "sm_90a"
};

/// The program's machine code, from the disk cache or else from NVRTC. Needs no GPU.
[[nodiscard]] std::string cubin_of(const Program& program);

/// Compiles side by side those of the programs that this process has not compiled yet.
void compile_together(const std::vector<Program>& programs);

/// An entry point of a program, loaded on one device for the life of the process.
class Function {
 public:
  /// Compiles and loads the program unless this process has done so before.
  Function(const Program& program, const char* entry, int device_index, int threads,
           size_t shared_bytes = 0);

  /// The device's context must be current. Entry points take one structure, by value.
  template <class Parameters>
  void launch(unsigned blocks, const Parameters& parameters, void* stream) const {
    launch_untyped(blocks, &parameters, stream);
  }

 private:
  void launch_untyped(unsigned blocks, const void* parameters, void* stream) const;

  FunctionHandle handle_ = nullptr;
  unsigned threads_;
  unsigned shared_bytes_;
};

}  // namespace foveal::cuda
