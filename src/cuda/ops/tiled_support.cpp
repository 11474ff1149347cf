#include "cuda/ops/tiled_support.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/survey.hpp"
#include "cuda/runtime/architectures.hpp"
#include "cuda/runtime/driver.hpp"

namespace foveal::cuda {

const char* name_of(Family family) { return family == Family::hopper ? "hopper" : "mma"; }

std::string target_of(Family family, int sm) {
  return concat("sm_", sm, family == Family::hopper ? "a" : "");
}

Refusal why_not_on(const DeviceInfo& device, Family family, int oldest_sm) {
  if (family == Family::mma) return why_too_old(device, oldest_sm);
  if (device.sm == kHopperSm) return std::nullopt;
  return refuse("needs sm_90, but the device is sm_", device.sm);
}

Refusal why_too_large(const AttentionProblem& problem, int block_queries) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 30;
  const SequenceBounds bounds = SequenceBounds::of(problem, block_queries);
  if (std::max({problem.query.heads() * bounds.most[kBlocks],
                problem.query.heads() * bounds.most[kTiles],
                problem.key.heads() * bounds.entries}) >= kMaxBlocks) {
    return refuse("the call has 2^30 blocks of work or more; split the batch");
  }
  return why_uncopyable({&problem.key, &problem.value});
}

Refusal why_uncopyable(std::initializer_list<const TensorDesc*> tensors) {
  constexpr int64_t kMaxStrideBytes = int64_t{1} << 40;
  for (const TensorDesc* tensor : tensors) {
    for (size_t axis = 0; axis < 3; ++axis) {
      if (stride_bytes(*tensor, axis) >= kMaxStrideBytes) {
        return refuse("an input has a stride of 2^40 bytes or more; pass a contiguous copy");
      }
    }
  }
  return std::nullopt;
}

TensorMap encode_map(const TensorDesc& tensor, const void* address, int tokens, int box_tokens) {
  const uint64_t row_halves = tensor.dim() * size_of(tensor.dtype) / 2;
  const auto sizes = std::to_array<uint64_t>(
      {row_halves, uint64_t(tokens), uint64_t(tensor.heads()), uint64_t(tensor.batch())});
  const auto strides =
      std::to_array<uint64_t>({uint64_t(stride_bytes(tensor, 2)), uint64_t(stride_bytes(tensor, 1)),
                               uint64_t(stride_bytes(tensor, 0))});
  const std::array<uint32_t, 4> box{kPanelRowBytes / 2, uint32_t(box_tokens), 1, 1};
  constexpr std::array<uint32_t, 4> kSteps{1, 1, 1, 1};
  TensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
            &map, TensorMapType::uint16, sizes.size(), const_cast<void*>(address), sizes.data(),
            strides.data(), box.data(), kSteps.data(), TensorMapInterleave::none,
            TensorMapSwizzle::bytes_128, TensorMapL2Promotion::bytes_128, TensorMapFill::zeros),
        "describing a tensor to the GPU's copy engine");
  return map;
}

Softcap softcap_of(const AttentionProblem& problem) {
  // These limits keep the bound and its inverse normal numbers.
  const double bound = std::clamp(problem.softcap.value_or(1) * kLog2E, 0x1p-120, 0x1p126);
  return {static_cast<float>(bound), static_cast<float>(1 / bound)};
}

}  // namespace foveal::cuda
