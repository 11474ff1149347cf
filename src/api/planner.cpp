#include "api/planner.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "core/staged_layout.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/ops/backend.hpp"

namespace foveal {
namespace {

/// Whether the call is addressed to this kernel at all.
Refusal why_excluded(const Kernel& kernel, const AttentionProblem& problem, Device device) {
  if (auto reason = why_not_addressed(kernel, problem.kernel, device)) return reason;
  if (kernel.precision() > problem.precision) {
    return refuse("is too coarse for precision=\"", name_of(problem.precision),
                  "\"; it needs precision=\"", name_of(kernel.precision()), "\"");
  }
  return std::nullopt;
}

Refusal why_unable(const Kernel& kernel, const AttentionProblem& problem,
                   const DeviceInfo& device) {
  if (auto reason = why_excluded(kernel, problem, device.device)) return reason;
  if (auto reason = why_not_staged(kernel, problem)) return reason;
  if (problem.with_peaks && kernel.precision() != Precision::exact &&
      !(is_float8(problem.query.dtype) && kernel.multiplies_fp8())) {
    return refuse("rounds the scores to INT8, so their peaks would not be the caller's");
  }
  return kernel.why_not(problem, device);
}

Refusal why_slower(const Kernel& kernel, const AttentionProblem& problem,
                   const DeviceInfo& device) {
  if (problem.with_backward && kernel.precision() == Precision::fast)
    return refuse("its backward pass would first have to run a stricter forward pass");
  return kernel.why_slower(problem, device);
}

}  // namespace

const Kernel* find_kernel(const AttentionProblem& problem, const DeviceInfo& device) {
  if (!problem.kernel.empty()) {
    const Kernel& forced = kernel_named(kAttentionChecks, kernel_table(), problem.kernel);
    return why_unable(forced, problem, device) ? nullptr : &forced;
  }
  const Kernel* able = nullptr;
  for (const auto& kernel : kernel_table()) {
    if (kernel->device_kind() != device.device.kind) continue;
    if (why_unable(*kernel, problem, device)) continue;
    if (!why_slower(*kernel, problem, device)) return kernel.get();
    if (able == nullptr) able = kernel.get();
  }
  return able;
}

const KernelList& kernel_table() {
  // Never destroyed: other threads may still be running plans at exit.
  static const KernelList& table = *[] {
    auto* kernels = new KernelList(cuda::kernels());
    std::ranges::move(cpu::kernels(), std::back_inserter(*kernels));
    return kernels;
  }();
  return table;
}

Explanation explain(const AttentionProblem& problem, const DeviceInfo& device) {
  const Kernel* chosen = find_kernel(problem, device);
  Explanation explanation;
  for (const auto& kernel : kernel_table()) {
    KernelVerdict verdict{kernel->name(), kernel->precision(), {}};
    if (kernel.get() == chosen) {
      explanation.chosen = verdict;
      continue;
    }
    Refusal reason = why_unable(*kernel, problem, device);
    if (!reason) reason = why_slower(*kernel, problem, device);
    verdict.reason = reason.value_or("could run, but the chosen kernel is faster");
    explanation.others.push_back(verdict);
  }
  return explanation;
}

const Kernel& choose_kernel(const AttentionProblem& problem, const DeviceInfo& device) {
  if (const Kernel* kernel = find_kernel(problem, device)) return *kernel;
  const bool forced = !problem.kernel.empty();
  std::string reasons;
  for (const auto& kernel : kernel_table()) {
    const bool relevant =
        forced ? kernel->name() == problem.kernel : !why_excluded(*kernel, problem, device.device);
    if (!relevant) continue;
    reasons +=
        concat("  ", kernel->name(), ": ", why_unable(*kernel, problem, device).value_or(""), "\n");
  }
  fail_without_kernel("attention", forced, problem.query, device, reasons);
}

size_t workspace_bound(const AttentionProblem& largest, const DeviceInfo& device) {
  if (largest.output.empty()) return 0;
  size_t bytes = 0;
  for (const auto& kernel : kernel_table()) {
    if (why_excluded(*kernel, largest, device.device) || why_not_staged(*kernel, largest)) continue;
    bytes = std::max(bytes, kernel->workspace_bound(largest, device));
  }
  return std::min(bytes, largest.workspace_limit.value_or(bytes));
}

void fail_without_kernel(const char* operation, bool forced, const TensorDesc& query,
                         const DeviceInfo& device, const std::string& reasons) {
  fail(ErrorCode::unsupported, operation, ": ",
       forced ? "the forced kernel cannot" : "no kernel can", " run q ", describe(query), " on ",
       name_of(device.device), " (", device.name, ").\n", reasons,
       forced ? "Meet that need, or leave kernel unset."
              : "Meet one kernel's need, or use PyTorch's scaled_dot_product_attention here.");
}

}  // namespace foveal
