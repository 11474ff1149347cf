// The public entry points of the backward pass.
#include "foveal/backward.hpp"

#include "api/backward_planner.hpp"
#include "api/plan_support.hpp"
#include "api/planner.hpp"
#include "core/validate.hpp"
#include "core/workspace.hpp"

namespace foveal {
namespace {

/// The workspace of a backward pass that first runs a forward one.
struct RerunRoom {
  RerunRoom(const AttentionProblem& rerun, size_t forward_bytes, size_t backward_bytes)
      : output(layout.reserve_for<std::byte>(element_count(rerun.output) *
                                             size_of(rerun.output.dtype))),
        lse(layout.reserve_for<float>(element_count(lse_like(rerun.query)))),
        forward(layout.reserve_for<std::byte>(forward_bytes)),
        backward(layout.reserve_for<std::byte>(backward_bytes)) {}

  WorkspaceLayout layout;
  WorkspaceLayout::Part<std::byte> output;
  WorkspaceLayout::Part<float> lse;
  WorkspaceLayout::Part<std::byte> forward, backward;
};

/// First makes an output and a log-sum-exp that agree with its weights, in the workspace.
class AfterRerun final : public BackwardLauncher {
 public:
  AfterRerun(const AttentionProblem& rerun, std::unique_ptr<BackwardLauncher> backward)
      : forward_(rerun),
        backward_(std::move(backward)),
        room_(rerun, forward_.workspace_bytes(), backward_->workspace_bytes()) {}

  [[nodiscard]] size_t workspace_bytes() const override { return room_.layout.bytes(); }

  void run(const BackwardBuffers& given, void* stream) const override {
    BackwardBuffers buffers = given;
    buffers.forward.output = room_.output.in(given.workspace);
    buffers.forward.lse = room_.lse.in(given.workspace);
    buffers.forward.workspace = room_.forward.in(given.workspace);
    buffers.workspace = room_.backward.in(given.workspace);
    forward_.run(buffers.forward, stream);
    backward_->run(buffers, stream);
  }

 private:
  AttentionPlan forward_;
  std::unique_ptr<BackwardLauncher> backward_;
  RerunRoom room_;
};

/// With no batch or no query heads, K, V and the terms that broadcast may still have elements.
/// Attention over no keys writes their zeros, on any device and with any strides.
class ZeroGradients final : public BackwardLauncher {
 public:
  explicit ZeroGradients(const BackwardProblem& problem) {
    const auto tensors = tensors_of(problem);
    for (size_t i = 0; i < kTensors; ++i) {
      if (!tensors[i].empty()) plans_[i].emplace(fill_of(tensors[i]));
    }
  }

  [[nodiscard]] static size_t workspace_bound(const BackwardProblem& largest,
                                              const DeviceInfo& device) {
    size_t bytes = 0;
    for (const TensorDesc& tensor : tensors_of(largest))
      bytes = larger(bytes, foveal::workspace_bound(fill_of(tensor), device));
    return bytes;
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    size_t bytes = 0;
    for (const auto& plan : plans_) bytes = larger(bytes, plan ? plan->workspace_bytes() : 0);
    return bytes;
  }

  void run(const BackwardBuffers& buffers, void* stream) const override {
    const std::array<void*, kTensors> addresses{buffers.key_gradient, buffers.value_gradient,
                                                buffers.optional.bias, buffers.optional.mask,
                                                buffers.optional.sinks};
    for (size_t i = 0; i < kTensors; ++i) {
      if (const auto& plan = plans_[i]) {
        plan->run({.query = addresses[i], .output = addresses[i], .workspace = buffers.workspace},
                  stream);
      }
    }
  }

 private:
  static constexpr size_t kTensors = 5;

  /// A contiguous tensor, viewed with a head dim of 1.
  static TensorDesc column_of(const std::optional<TensorDesc>& tensor) {
    if (!tensor) return {};
    TensorDesc column = dense_floats(
        tensor->device, {tensor->batch() * tensor->heads(), tensor->tokens(), tensor->dim(), 1});
    column.alignment_bytes = tensor->alignment_bytes;
    return column;
  }

  static std::array<TensorDesc, kTensors> tensors_of(const BackwardProblem& problem) {
    const auto& optional = problem.optional;
    return {problem.key_gradient, problem.value_gradient, column_of(optional.bias),
            column_of(optional.mask), column_of(optional.sinks)};
  }

  static AttentionProblem fill_of(const TensorDesc& tensor) {
    TensorDesc no_keys = tensor;
    no_keys.shape[2] = 0;
    return {.query = tensor, .key = no_keys, .value = no_keys, .output = tensor};
  }

  std::array<std::optional<AttentionPlan>, kTensors> plans_;
};

}  // namespace

struct BackwardPlan::State {
  BackwardProblem problem;
  const BackwardKernel* kernel;
  std::unique_ptr<BackwardLauncher> launcher;
};

BackwardPlan::BackwardPlan(const BackwardProblem& problem)
    : state_(cached_state<State>(problem, [&] {
        validate(problem);
        const TensorDesc& query = problem.forward.query;
        const DeviceInfo& device = info_of(query.device);
        const BackwardKernel& kernel = choose_kernel(problem, device);
        if (query.batch() == 0 || query.heads() == 0) {
          return State{problem, &kernel, std::make_unique<ZeroGradients>(problem)};
        }
        const Statistics statistics = statistics_for(kernel, problem, device);
        BackwardProblem seen = problem;
        seen.forward = statistics.source;
        auto launcher = kernel.prepare(seen, device);
        if (statistics.rerun)
          launcher = std::make_unique<AfterRerun>(statistics.source, std::move(launcher));
        return State{problem, &kernel, std::move(launcher)};
      })) {}

const BackwardProblem& BackwardPlan::problem() const { return state_->problem; }

std::string_view BackwardPlan::kernel() const { return state_->kernel->name(); }

size_t BackwardPlan::workspace_bytes() const { return state_->launcher->workspace_bytes(); }

void BackwardPlan::run(const BackwardBuffers& buffers, void* stream) const {
  validate(state_->problem, buffers, workspace_bytes());
  check_lengths(state_->problem.forward, buffers.forward.extras, stream);
  state_->launcher->run(buffers, stream);
}

size_t workspace_bound(const BackwardProblem& largest) {
  validate(largest);
  const TensorDesc& query = largest.forward.query;
  const DeviceInfo& device = info_of(query.device);
  static_cast<void>(choose_kernel(largest, device));  // Throws if none can run.
  const size_t zeros_bytes = ZeroGradients::workspace_bound(largest, device);
  if (query.batch() == 0 || query.heads() == 0) return zeros_bytes;

  size_t bytes = workspace_bound(largest, device);
  if (largest.forward.precision != Precision::exact) {
    AttentionProblem rerun = largest.forward;
    rerun.precision = Precision::balanced;
    rerun.kernel.clear();
    bytes = RerunRoom(rerun, workspace_bound(rerun, device), bytes).layout.bytes();
  }
  return larger(bytes, zeros_bytes);
}

Explanation explain(const BackwardProblem& problem) {
  validate(problem);
  return explain(problem, info_of(problem.forward.query.device));
}

}  // namespace foveal
