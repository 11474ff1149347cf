#include "cuda/ops/backend.hpp"

#include <algorithm>
#include <tuple>

#include "cuda/ops/cache.hpp"
#include "cuda/ops/decode.hpp"
#include "cuda/ops/fp8.hpp"
#include "cuda/ops/general_backward.hpp"
#include "cuda/ops/general_forward.hpp"
#include "cuda/ops/hopper_backward.hpp"
#include "cuda/ops/hopper_forward.hpp"
#include "cuda/ops/hopper_layout.hpp"
#include "cuda/ops/merge.hpp"
#include "cuda/ops/quantizers.hpp"
#include "cuda/ops/sink_gradient.hpp"

namespace foveal::cuda {
namespace {

constexpr std::array kFastestFirst{Precision::fast, Precision::balanced, Precision::exact};

}  // namespace

KernelList kernels() {
  KernelList list;
  list.push_back(std::make_unique<DecodeKernel>());
  for (const Precision precision : kFastestFirst) {
    list.push_back(std::make_unique<HopperForwardKernel>(precision));
  }
  list.push_back(std::make_unique<GeneralForwardKernel>());
  return list;
}

std::vector<Program> all_programs() {
  std::vector<Program> all = GeneralForwardKernel::sample_programs(90);
  std::ranges::move(GeneralBackwardKernel::sample_programs(90), std::back_inserter(all));
  std::ranges::move(DecodeKernel::sample_programs(), std::back_inserter(all));
  std::ranges::move(cache_programs(90), std::back_inserter(all));
  all.push_back(merge_program(90));
  all.push_back(merge_backward_program(90));
  std::ranges::move(quantizer_programs(), std::back_inserter(all));
  std::ranges::move(fp8_programs(), std::back_inserter(all));
  all.push_back(SinkGradient::program(90));
  for (const Precision precision : kFastestFirst) {
    std::ranges::move(HopperForwardKernel(precision).programs(), std::back_inserter(all));
  }
  std::ranges::move(HopperBackwardKernel::programs(), std::back_inserter(all));
  std::ranges::move(HopperLayout::programs(), std::back_inserter(all));
  const auto key = [](const Program& program) { return std::tie(program.source, program.target); };
  std::ranges::sort(all, {}, key);
  all.erase(std::ranges::unique(all, {}, key).begin(), all.end());
  return all;
}

StagedLayoutList staged_layouts() {
  StagedLayoutList list;
  list.push_back(std::make_unique<HopperLayout>());
  return list;
}

BackwardKernelList backward_kernels() {
  BackwardKernelList list;
  list.push_back(std::make_unique<HopperBackwardKernel>());
  list.push_back(std::make_unique<GeneralBackwardKernel>());
  return list;
}

}  // namespace foveal::cuda
