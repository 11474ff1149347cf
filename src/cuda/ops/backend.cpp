#include "cuda/ops/backend.hpp"

namespace foveal::cuda {
KernelList kernels() { return {}; }
std::vector<Program> all_programs() { return {}; }
}  // namespace foveal::cuda
