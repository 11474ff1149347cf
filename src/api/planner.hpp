// The kernel table, and the choice from it. Pure: any device can be described.
#pragma once

#include "core/kernel.hpp"
#include "core/tensor_checks.hpp"

namespace foveal {

[[nodiscard]] const KernelList& kernel_table();

/// For a valid problem: the first able kernel that expects to be fastest; failing that, the first
/// able one, or null.
[[nodiscard]] const Kernel* find_kernel(const AttentionProblem& problem, const DeviceInfo& device);

/// For a valid problem. An unknown forced kernel is an invalid argument.
[[nodiscard]] Explanation explain(const AttentionProblem& problem, const DeviceInfo& device);

/// For a valid problem. Throws ErrorCode::unsupported, with each kernel's reason, if none can run.
[[nodiscard]] const Kernel& choose_kernel(const AttentionProblem& problem,
                                          const DeviceInfo& device);

/// For a valid problem: the most that any kernel which the call allows could ask for.
[[nodiscard]] size_t workspace_bound(const AttentionProblem& largest, const DeviceInfo& device);

// The rest serves the tables of both passes.

template <class Table>
const auto& kernel_named(const TensorChecks& check, const Table& table, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& kernel : table) {
    if (kernel->name() == name) return *kernel;
    names.push_back(kernel->name());
  }
  check.reject("there is no kernel \"", name, "\". Leave kernel unset, or pass one of ",
               join(names), ".");
}

/// Objects if another kernel is forced, or the tensors are on another kind of device.
template <class AnyKernel>
Refusal why_not_addressed(const AnyKernel& kernel, const std::string& forced, Device device) {
  if (!forced.empty() && forced != kernel.name()) {
    return refuse("kernel=\"", forced, "\" was asked for");
  }
  if (kernel.device_kind() != device.kind) {
    return refuse("runs on ", kernel.device_kind() == DeviceKind::cpu ? "a CPU" : "a CUDA GPU",
                  ", but the tensors are on ", name_of(device));
  }
  return std::nullopt;
}

/// `reasons` has a line for each kernel.
[[noreturn]] void fail_without_kernel(const char* operation, bool forced, const TensorDesc& query,
                                      const DeviceInfo& device, const std::string& reasons);

}  // namespace foveal
