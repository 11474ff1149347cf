#include "cuda/ops/backend.hpp"

#include "cuda/ops/decode.hpp"
#include "cuda/ops/general_backward.hpp"
#include "cuda/ops/general_forward.hpp"
#include "cuda/ops/tiled_backward.hpp"
#include "cuda/ops/tiled_forward.hpp"
#include "cuda/ops/tiled_layout.hpp"

namespace foveal::cuda {
namespace {

constexpr std::array kFamilies{Family::hopper, Family::mma};

}  // namespace

KernelList kernels() {
  KernelList list;
  list.push_back(std::make_unique<DecodeKernel>());
  for (const Family family : kFamilies) {
    for (const Precision precision : {Precision::fast, Precision::balanced, Precision::exact})
      list.push_back(std::make_unique<TiledForwardKernel>(family, precision));
  }
  list.push_back(std::make_unique<GeneralForwardKernel>());
  return list;
}

StagedLayoutList staged_layouts() {
  StagedLayoutList list;
  list.push_back(std::make_unique<TiledLayout>());
  return list;
}

BackwardKernelList backward_kernels() {
  BackwardKernelList list;
  for (const Family family : kFamilies)
    list.push_back(std::make_unique<TiledBackwardKernel>(family));
  list.push_back(std::make_unique<GeneralBackwardKernel>());
  return list;
}

}  // namespace foveal::cuda
