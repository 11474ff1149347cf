#include "cuda/ops/backend.hpp"

#include <algorithm>

#include "cuda/ops/hopper_forward.hpp"

namespace foveal::cuda {
namespace {

constexpr std::array kFastestFirst{Precision::fast, Precision::balanced, Precision::exact};

}  // namespace

KernelList kernels() {
  KernelList list;
  for (const Precision precision : kFastestFirst) {
    list.push_back(std::make_unique<HopperForwardKernel>(precision));
  }
  return list;
}

std::vector<Program> all_programs() {
  std::vector<Program> all;
  for (const Precision precision : kFastestFirst) {
    std::ranges::move(HopperForwardKernel(precision).programs(), std::back_inserter(all));
  }
  std::ranges::sort(all, {}, &Program::source);
  all.erase(std::ranges::unique(all, {}, &Program::source).begin(), all.end());
  return all;
}

}  // namespace foveal::cuda
