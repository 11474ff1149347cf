// From generated source to a function that can be launched.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/driver.hpp"

namespace foveal::cuda {

/// One translation unit: a few lines that pick a configuration of the embedded headers.
struct Program {
  std::string source;
  std::string target;    ///< "sm_90a"
  int shared_bytes = 0;  ///< What its main entry point asks for at each launch.
};

inline void append(std::vector<Program>& programs, const std::vector<Program>& more) {
  programs.insert(programs.end(), more.begin(), more.end());
}

/// The program's machine code, from the disk cache or else from NVRTC. Needs no GPU. For a GPU that
/// is newer than that NVRTC it is PTX, which the driver compiles further.
[[nodiscard]] std::string cubin_of(const Program& program);

/// The same, but it says only whether the code is in the disk cache afterwards.
[[nodiscard]] bool fill_cache(const Program& program);

/// Compiles side by side those of the programs that this process has not compiled yet.
void compile_together(const std::vector<Program>& programs);

/// The launches of one call. From sm_90 on, each after the first may start before the last has
/// ended, and so must call ptx::await_earlier_launches() before it reads what an earlier one wrote.
struct LaunchQueue {
  void* stream;
  bool started = false;
};

/// An entry point of a program, loaded on one device for the life of the process.
class Function {
 public:
  /// Compiles and loads the program unless this process has done so before.
  Function(const Program& program, const char* entry, int device_index, int threads,
           size_t shared_bytes = 0);

  /// The device's context must be current. Entry points take one structure, by value.
  template <class Parameters>
  void launch(unsigned blocks, const Parameters& parameters, LaunchQueue& queue) const {
    launch_untyped(blocks, &parameters, queue);
  }

 private:
  void launch_untyped(unsigned blocks, const void* parameters, LaunchQueue& queue) const;

  FunctionHandle handle_ = nullptr;
  unsigned threads_;
  unsigned shared_bytes_;
  bool may_overlap_;
};

}  // namespace foveal::cuda
