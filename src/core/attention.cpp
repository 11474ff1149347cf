// The public entry points: validate, look up the device, choose, cache.
#include "foveal/attention.hpp"

#include "core/environment.hpp"
#include "core/extras.hpp"
#include "core/features.hpp"
#include "core/lru_cache.hpp"
#include "core/planner.hpp"
#include "core/problem.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal {
namespace {

/// A growing sequence makes a new problem at every step, so the cache must be bounded.
constexpr size_t kCachedPlans = 1024;

const DeviceInfo& info_of(Device device) {
  return device.kind == DeviceKind::cpu ? cpu::device_info() : cuda::device_info(device.index);
}

/// On a CPU this is cheap. A GPU must be waited for, so it is asked only with FOVEAL_CHECK=1.
void check_lengths(const AttentionProblem& problem, AttentionExtras<const void*> addresses,
                   void* stream) {
  if (!problem.extras.key_lengths && !problem.extras.query_offsets) return;
  const Device device = problem.query.device;
  std::vector<std::vector<std::byte>> copies;
  if (device.kind == DeviceKind::cuda) {
    if (environment("FOVEAL_CHECK") != "1" || cuda::is_capturing(device.index, stream)) return;
    for (const Extra& extra : kExtras) {
      const auto& tensor = problem.extras.*extra.tensor;
      if (!tensor || tensor->empty() || &tensor == &problem.extras.mask_summary) continue;
      if (tensor->dtype != DType::int32 && tensor->dtype != DType::int64) continue;
      const int64_t bytes = (tensor->dim() - 1) * stride_bytes(*tensor, 3) + size_of(tensor->dtype);
      copies.push_back(cuda::read(device.index, addresses.*extra.address, bytes, stream));
      addresses.*extra.address = copies.back().data();
    }
  }
  validate_lengths(sequences_of(problem, addresses));
}

}  // namespace

struct AttentionPlan::State {
  AttentionProblem problem;
  const Kernel* kernel;
  std::unique_ptr<Launcher> launcher;  ///< Null if there is nothing to compute.
};

AttentionPlan::AttentionPlan(const AttentionProblem& problem) {
  // Never destroyed: other threads may still be planning at exit.
  static auto& cache =
      *new LruCache<AttentionProblem, std::shared_ptr<const State>, ProblemHash>(kCachedPlans);
  if (auto cached = cache.find(problem)) {
    state_ = std::move(*cached);
    return;
  }
  validate(problem);
  const DeviceInfo& device = info_of(problem.query.device);
  const Kernel& kernel = choose_kernel(problem, device);
  state_ = std::make_shared<const State>(
      State{problem, &kernel, problem.output.empty() ? nullptr : kernel.prepare(problem, device)});
  cache.insert(problem, state_);
}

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

Explanation explain(const AttentionProblem& problem) {
  validate(problem);
  return explain(problem, info_of(problem.query.device));
}

}  // namespace foveal
