#include "foveal/mask.hpp"

#include "core/features.hpp"
#include "core/mask_checks.hpp"
#include "core/overlap.hpp"
#include "cpu/mask_summary.hpp"
#include "cuda/ops/mask_summary.hpp"

namespace foveal {
namespace {

constexpr TensorChecks kCheck("summarize_mask");

}  // namespace

TensorDesc mask_summary_for(const TensorDesc& mask, std::array<int64_t, 2> block) {
  return checked_summary_for(kCheck, mask, block);
}

void summarize_mask(const TensorDesc& mask, const void* mask_data, std::array<int64_t, 2> block,
                    const TensorDesc& summary, void* summary_data, int cpu_threads, void* stream) {
  check_mask_summary(kCheck, mask, block, summary);
  if (cpu_threads < 0) {
    kCheck.reject("cpu_threads is ", cpu_threads, ". Pass a positive count, or 0 for every core.");
  }
  if (mask.empty()) return;
  kCheck.address("mask", mask_data, mask.alignment_bytes);
  kCheck.address("mask_summary", summary_data, summary.alignment_bytes);
  if (may_overlap(mask, mask_data, summary, summary_data)) {
    kCheck.reject("mask_summary shares memory with mask. Give it a tensor of its own.");
  }
  MaskSummary layout = summary_of(mask, block);
  layout.data = static_cast<u8*>(summary_data);
  if (mask.device.kind == DeviceKind::cpu) {
    cpu::summarize_mask(layout, element_view(mask, mask_data), cpu_threads);
  } else {
    cuda::summarize_mask(layout, element_view(mask, mask_data), mask.device.index, stream);
  }
}

}  // namespace foveal
