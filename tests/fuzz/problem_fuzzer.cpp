#include <cstddef>

#include "problem_trial.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  foveal::fuzz::try_problem({data, size});
  return 0;
}
