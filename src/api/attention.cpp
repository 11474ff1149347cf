// The public entry points: validate, look up the device, choose, cache.
#include "foveal/attention.hpp"

#include "api/plan_support.hpp"
#include "api/planner.hpp"
#include "core/pieces.hpp"
#include "core/validate.hpp"

namespace foveal {

struct AttentionPlan::State {
  AttentionProblem problem;
  const Kernel* kernel;
  std::unique_ptr<Launcher> launcher;  ///< Null if there is nothing to compute.
};

AttentionPlan::AttentionPlan(const AttentionProblem& problem)
    : state_(cached_state<State>(problem, [&] {
        validate(problem);
        const DeviceInfo& device = info_of(problem.query.device);
        const Kernel& kernel = choose_kernel(problem, device);
        return State{
            problem, &kernel,
            problem.output.empty() ? nullptr : prepare_within_limit(kernel, problem, device)};
      })) {}

const AttentionProblem& AttentionPlan::problem() const { return state_->problem; }

std::string_view AttentionPlan::kernel() const { return state_->kernel->name(); }

size_t AttentionPlan::workspace_bytes() const {
  return state_->launcher ? state_->launcher->workspace_bytes() : 0;
}

void AttentionPlan::run(const AttentionBuffers& buffers, void* stream) const {
  if (!state_->launcher) return;
  validate(state_->problem, buffers, workspace_bytes());
  check_lengths(state_->problem, buffers.extras, stream);
  state_->launcher->run(buffers, stream);
}

size_t workspace_bound(const AttentionProblem& largest) {
  validate(largest);
  const DeviceInfo& device = info_of(largest.query.device);
  static_cast<void>(choose_kernel(largest, device));  // Throws if none can run.
  return workspace_bound(largest, device);
}

Explanation explain(const AttentionProblem& problem) {
  validate(problem);
  return explain(problem, info_of(problem.query.device));
}

}  // namespace foveal
