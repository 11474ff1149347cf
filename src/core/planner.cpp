#include "core/planner.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "cpu/backend.hpp"
#include "cuda/ops/backend.hpp"

namespace foveal {
namespace {

const Kernel& kernel_named(const std::string& name) {
  std::vector<std::string> names;
  for (const auto& kernel : kernel_table()) {
    if (kernel->name() == name) return *kernel;
    names.push_back(kernel->name());
  }
  fail(ErrorCode::invalid_argument, "attention: there is no kernel \"", name,
       "\". Leave kernel unset, or pass one of ", join(names), ".");
}

/// Whether the call is addressed to this kernel at all.
Refusal why_excluded(const Kernel& kernel, const AttentionProblem& problem, Device device) {
  if (!problem.kernel.empty() && problem.kernel != kernel.name()) {
    return refuse("kernel=\"", problem.kernel, "\" was asked for");
  }
  if (kernel.device_kind() != device.kind) {
    return refuse("runs on ", kernel.device_kind() == DeviceKind::cpu ? "a CPU" : "a CUDA GPU",
                  ", but the tensors are on ", name_of(device));
  }
  if (kernel.precision() > problem.precision) {
    return refuse("is too coarse for precision=\"", name_of(problem.precision),
                  "\"; it needs precision=\"", name_of(kernel.precision()), "\"");
  }
  return std::nullopt;
}

Refusal why_unable(const Kernel& kernel, const AttentionProblem& problem,
                   const DeviceInfo& device) {
  if (auto reason = why_excluded(kernel, problem, device.device)) return reason;
  return kernel.why_not(problem, device);
}

/// The first able kernel that expects to be fastest; failing that, the last able one.
const Kernel* find_kernel(const AttentionProblem& problem, const DeviceInfo& device) {
  if (!problem.kernel.empty()) {
    const Kernel& forced = kernel_named(problem.kernel);
    return why_unable(forced, problem, device) ? nullptr : &forced;
  }
  const Kernel* able = nullptr;
  for (const auto& kernel : kernel_table()) {
    if (kernel->device_kind() != device.device.kind) continue;
    if (why_unable(*kernel, problem, device)) continue;
    able = kernel.get();
    if (!kernel->why_slower(problem, device)) break;
  }
  return able;
}

}  // namespace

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
    if (!reason) reason = kernel->why_slower(problem, device);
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
  fail(ErrorCode::unsupported, "attention: ", forced ? "the forced kernel cannot" : "no kernel can",
       " run q ", describe(problem.query), " on ", name_of(device.device), " (", device.name,
       ").\n", reasons,
       forced ? "Meet that need, or leave kernel unset."
              : "Meet one kernel's need, or use PyTorch's scaled_dot_product_attention here.");
}

}  // namespace foveal
