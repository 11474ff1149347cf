#include "cuda/ops/sink_gradient.hpp"

#include "core/features.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {

SinkGradient::SinkGradient(const BackwardProblem& problem) {
  if (!problem.optional.sinks || problem.optional.sinks->empty()) return;
  const int device = problem.forward.query.device.index;
  function_.emplace(program(device_info(device).sm), "foveal_sink_gradient", device, kSinkThreads);
}

void SinkGradient::launch(const BackwardProblem& problem, const BackwardBuffers& buffers,
                          const SinkRows& rows, LaunchQueue& queue) const {
  const auto& gradient = problem.optional.sinks;
  if (!function_ || !gradient) return;
  const SinkParams params{.sequences = sequences_of(problem.forward, buffers.forward.extras),
                          .sinks = score_terms_of(problem.forward, buffers.forward.extras).sinks,
                          .lse = buffers.forward.lse,
                          .of_rows = rows,
                          .gradient = buffers.optional.sinks,
                          .heads = problem.forward.query.heads(),
                          .rows = gradient->shape[2],
                          .columns = gradient->shape[3]};
  const i64 blocks = smaller<i64>(params.rows * params.columns, 1 << 18);
  function_->launch(static_cast<unsigned>(blocks), params, queue);
}

Program SinkGradient::program(int sm) {
  return {concat("#include \"cuda/device/general/sinks.cuh\"\n"
                 "using namespace foveal::cuda;\n",
                 entry_point("sink_gradient", "SinkParams", "sum_sink_gradient", "kSinkThreads")),
          concat("sm_", sm)};
}

}  // namespace foveal::cuda
