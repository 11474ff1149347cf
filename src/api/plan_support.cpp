#include "api/plan_support.hpp"

#include "core/cache_layout.hpp"
#include "core/environment.hpp"
#include "core/extras.hpp"
#include "core/features.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal {

const DeviceInfo& info_of(Device device) {
  return device.kind == DeviceKind::cpu ? cpu::device_info() : cuda::device_info(device.index);
}

void check_lengths(const AttentionProblem& problem, AttentionExtras<const void*> addresses,
                   void* stream) {
  const auto& extras = problem.extras;
  if (!extras.key_lengths && !extras.key_starts && !extras.query_offsets && !is_indirect(problem))
    return;
  const Device device = problem.query.device;
  std::vector<std::vector<std::byte>> copies;
  if (device.kind == DeviceKind::cuda) {
    if (environment("FOVEAL_CHECK") != "1" || cuda::is_capturing(device.index, stream)) return;
    for (const Extra& extra : kExtras) {
      const auto& tensor = problem.extras.*extra.tensor;
      if (!tensor || tensor->empty()) continue;
      if (&tensor == &problem.extras.mask_summary || &tensor == &problem.extras.dropout_state) {
        continue;
      }
      if (tensor->dtype != DType::int32 && tensor->dtype != DType::int64) continue;
      const int64_t bytes = (tensor->tokens() - 1) * stride_bytes(*tensor, 2) +
                            (tensor->dim() - 1) * stride_bytes(*tensor, 3) + size_of(tensor->dtype);
      copies.push_back(cuda::read(device.index, addresses.*extra.address, bytes, stream));
      addresses.*extra.address = copies.back().data();
    }
  }
  const Sequences sequences = sequences_of(problem, addresses);
  validate_lengths(sequences);
  validate_places(sequences, cache_of(problem, {.extras = addresses}).places);
}

}  // namespace foveal
