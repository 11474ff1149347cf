#include "api/backward_planner.hpp"

#include <algorithm>

#include "api/planner.hpp"
#include "core/problem.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/ops/backend.hpp"

namespace foveal {
namespace {

/// The kernel of the same family whose name ends in `ending`.
std::string relative_of(const std::string& kernel, std::string_view ending) {
  return concat(kernel.substr(0, kernel.rfind('_') + 1), ending);
}

Refusal why_unable(const BackwardKernel& kernel, const BackwardProblem& problem,
                   const DeviceInfo& device) {
  if (auto reason = why_not_addressed(kernel, problem.kernel, device.device)) return reason;
  return kernel.why_not(problem, device);
}

const BackwardKernel* find_kernel(const BackwardProblem& problem, const DeviceInfo& device) {
  const BackwardKernelList& table = backward_kernel_table();
  if (!problem.kernel.empty()) {
    const BackwardKernel& forced = kernel_named(kBackwardChecks, table, problem.kernel);
    return why_unable(forced, problem, device) ? nullptr : &forced;
  }
  const std::string preferred = relative_of(problem.forward.kernel, "backward");
  const BackwardKernel* fastest = nullptr;
  for (const auto& kernel : table) {
    if (why_unable(*kernel, problem, device)) continue;
    if (kernel->name() == preferred) return kernel.get();
    if (fastest == nullptr) fastest = kernel.get();
  }
  return fastest;
}

}  // namespace

const BackwardKernelList& backward_kernel_table() {
  // Never destroyed: other threads may still be running plans at exit.
  static const BackwardKernelList& table = *[] {
    auto* kernels = new BackwardKernelList(cuda::backward_kernels());
    std::ranges::move(cpu::backward_kernels(), std::back_inserter(*kernels));
    return kernels;
  }();
  return table;
}

Statistics statistics_for(const BackwardKernel& kernel, const BackwardProblem& problem,
                          const DeviceInfo& device) {
  const AttentionProblem& given = problem.forward;
  const Kernel& planned = choose_kernel(given, device);
  const bool int8_scores = planned.precision() != Precision::exact &&
                           relative_of(planned.name(), "backward") == kernel.name() &&
                           kernel.repeats_int8_scores(problem, device);
  AttentionProblem source = given;
  source.precision = int8_scores ? Precision::balanced : Precision::exact;
  if (source.precision == planned.precision() || given.output.empty()) return {source, false};

  source.output = output_like(given.query, given.value);
  source.output.dtype = given.output.dtype;
  source.kernel = relative_of(planned.name(), name_of(source.precision));
  return {source, true};
}

Explanation explain(const BackwardProblem& problem, const DeviceInfo& device) {
  const BackwardKernel* chosen = find_kernel(problem, device);
  const bool forward_runs = find_kernel(problem.forward, device) != nullptr;
  Explanation explanation;
  for (const auto& kernel : backward_kernel_table()) {
    KernelVerdict verdict{kernel->name(), Precision::exact, {}};
    if (kernel.get() == chosen && forward_runs) {
      verdict.precision = statistics_for(*kernel, problem, device).source.precision;
      explanation.chosen = verdict;
      continue;
    }
    verdict.reason = why_unable(*kernel, problem, device)
                         .value_or(forward_runs ? "could run, but the chosen kernel is preferred"
                                                : "no kernel can run the forward pass");
    explanation.others.push_back(verdict);
  }
  return explanation;
}

const BackwardKernel& choose_kernel(const BackwardProblem& problem, const DeviceInfo& device) {
  static_cast<void>(choose_kernel(problem.forward, device));  // Throws if it cannot have run.
  if (const BackwardKernel* kernel = find_kernel(problem, device)) return *kernel;
  const bool forced = !problem.kernel.empty();
  std::string reasons;
  for (const auto& kernel : backward_kernel_table()) {
    if (forced ? kernel->name() != problem.kernel : kernel->device_kind() != device.device.kind) {
      continue;
    }
    reasons +=
        concat("  ", kernel->name(), ": ", why_unable(*kernel, problem, device).value_or(""), "\n");
  }
  fail_without_kernel("attention_backward", forced, problem.forward.query, device, reasons);
}

size_t workspace_bound(const BackwardProblem& largest, const DeviceInfo& device) {
  size_t bytes = 0;
  BackwardProblem seen = largest;
  for (const Precision scores : {Precision::exact, Precision::balanced}) {
    if (scores > largest.forward.precision) break;
    seen.forward.precision = scores;
    for (const auto& kernel : backward_kernel_table()) {
      if (why_not_addressed(*kernel, largest.kernel, device.device)) continue;
      bytes = std::max(bytes, kernel->workspace_bound(seen, device));
    }
  }
  return bytes;
}

}  // namespace foveal
