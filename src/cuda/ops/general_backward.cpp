#include "cuda/ops/general_backward.hpp"

#include <algorithm>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "core/workspace.hpp"
#include "cuda/ops/general_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/sink_gradient.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

Program program_of(const GeneralBackwardConfig& config, int sm) {
  return {concat("#include \"cuda/device/general/backward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr GeneralBackwardConfig kConfig{.input = ",
                 spelling_of(config.input), ", .output = ", spelling_of(config.output),
                 ", .output_gradient = ", spelling_of(config.output_gradient),
                 ", .tiles = ", config.tiles, "};\n",
                 entry_point("general_row_terms", "GeneralBackwardParams",
                             "general::Backward<kConfig>::find_row_terms", "kGeneralThreads"),
                 entry_point("general_backward", "GeneralBackwardParams",
                             "general::Backward<kConfig>::sum",
                             concat("kGeneralThreads, ", config.tiles <= 2 ? 2 : 1))),
          concat("sm_", sm)};
}

/// Cuts the scores into one box for each tile of the result.
GeneralSum sum_of(SumOf target, const AttentionProblem& problem, const TensorDesc& result,
                  const void* address) {
  using Cut = GeneralSum::Cut;
  const auto whole = [](i64 extent) { return Cut{1, extent}; };
  const auto tiled = [](i64 extent) {
    return Cut{ceil_div<i64>(extent, kGeneralTile), kGeneralTile};
  };
  const auto like_result = [&](size_t axis, i64 extent) {
    return result.shape.at(axis) == 1 ? whole(extent) : tiled(extent);
  };
  const i64 queries = problem.query.tokens(), keys = problem.key.tokens();
  GeneralSum sum{.target = target,
                 .result = element_view(result, address),
                 .rows = static_cast<int>(result.tokens()),
                 .columns = static_cast<int>(result.dim()),
                 .cuts = {{result.batch(), problem.query.batch() / result.batch()},
                          {result.heads(), problem.query.heads() / result.heads()},
                          like_result(2, queries),
                          like_result(3, keys)},
                 .boxes = 1};
  if (target == SumOf::query) {
    sum.cuts[3] = whole(keys);
  } else if (target == SumOf::key || target == SumOf::value) {
    sum.cuts[2] = whole(queries);
    sum.cuts[3] = tiled(keys);
  }
  for (const Cut& cut : sum.cuts) sum.boxes *= cut.count;
  return sum;
}

/// One float for each query.
TensorDesc per_row(const TensorDesc& query) {
  return {.dtype = DType::float32,
          .device = query.device,
          .shape = {query.batch(), query.heads(), query.tokens(), 1},
          .strides = {query.heads() * query.tokens(), query.tokens(), 1, 1}};
}

bool needs_masses(const BackwardProblem& problem) {
  return has_added_term(problem.forward) && !problem.merged;
}

}  // namespace

Program GeneralBackwardLauncher::program(const BackwardProblem& problem, int sm) {
  const AttentionProblem& forward = problem.forward;
  return program_of({forward.query.dtype, forward.output.dtype, problem.output_gradient.dtype,
                     general_tiles(std::max(forward.query.dim(), forward.value.dim()))},
                    sm);
}

GeneralBackwardLauncher::Room::Room(const BackwardProblem& problem)
    : rows(element_count(per_row(problem.forward.query))),
      row_terms(layout.reserve_for<float>(rows)),
      masses(layout.reserve_for<RowMass>(needs_masses(problem) ? rows : 0)) {}

GeneralBackwardLauncher::GeneralBackwardLauncher(const BackwardProblem& problem,
                                                 const DeviceInfo& device)
    : problem_(problem),
      find_row_terms_(program(problem, device.sm), "foveal_general_row_terms", device.device.index,
                      kGeneralThreads),
      sum_(program(problem, device.sm), "foveal_general_backward", device.device.index,
           kGeneralThreads),
      sinks_(problem),
      room_(problem) {}

void GeneralBackwardLauncher::run(const BackwardBuffers& buffers, void* stream) const {
  const ContextScope context(problem_.forward.query.device.index);
  LaunchQueue queue{stream};
  launch(buffers, nullptr, queue);
}

void GeneralBackwardLauncher::launch(const BackwardBuffers& buffers, const u32* only_if,
                                     LaunchQueue& queue) const {
  const AttentionProblem& forward = problem_.forward;
  const auto& optional = problem_.optional;
  GeneralBackwardParams params{
      .forward = general_params(forward, buffers.forward),
      .batches = forward.query.batch(),
      .output_gradient = element_view(problem_.output_gradient, buffers.output_gradient),
      .lse_gradient = view_if_any(optional.lse, buffers.optional.lse),
      .row_terms = room_.row_terms.in(buffers.workspace),
      .masses = needs_masses(problem_) ? room_.masses.in(buffers.workspace) : nullptr,
      .only_if = only_if,
      .score_amax = buffers.optional.score_amax,
      .merged = problem_.merged};
  const auto sum = [&](SumOf target, const std::optional<TensorDesc>& result, const void* address) {
    if (!result || result->empty()) return;
    params.sum = sum_of(target, forward, *result, address);
    sum_.launch(general_grid(params.sum.boxes), params, queue);
  };

  if (room_.rows > 0) {
    find_row_terms_.launch(general_grid(ceil_div<i64>(room_.rows, kGeneralWarps)), params, queue);
  }
  if (needs_masses(problem_)) sum(SumOf::weights, per_row(forward.query), nullptr);
  sum(SumOf::query, problem_.query_gradient, buffers.query_gradient);
  sum(SumOf::key, problem_.key_gradient, buffers.key_gradient);
  sum(SumOf::value, problem_.value_gradient, buffers.value_gradient);
  sum(forward.bias_before_scale ? SumOf::early_term : SumOf::late_term, optional.bias,
      buffers.optional.bias);
  sum(SumOf::late_term, optional.mask, buffers.optional.mask);
  sinks_.launch(problem_, buffers, {params.row_terms, params.masses, only_if}, queue);
}

Refusal GeneralBackwardKernel::why_not(const BackwardProblem& problem,
                                       const DeviceInfo& device) const {
  return why_not_general(problem.forward, device);
}

std::unique_ptr<BackwardLauncher> GeneralBackwardKernel::prepare(const BackwardProblem& problem,
                                                                 const DeviceInfo& device) const {
  return std::make_unique<GeneralBackwardLauncher>(problem, device);
}

size_t GeneralBackwardKernel::workspace_bound(const BackwardProblem& largest,
                                              const DeviceInfo& /*device*/) const {
  return GeneralBackwardLauncher::Room(largest).layout.bytes();
}

std::vector<Program> GeneralBackwardKernel::programs(const BackwardProblem& problem,
                                                     const DeviceInfo& device) const {
  std::vector programs{GeneralBackwardLauncher::program(problem, device.sm)};
  if (problem.optional.sinks) programs.push_back(SinkGradient::program(device.sm));
  return programs;
}

std::vector<Program> GeneralBackwardKernel::sample_programs(int sm) {
  return {program_of({DType::float8_e4m3fn, DType::bfloat16, DType::float8_e5m2, 1}, sm),
          program_of({DType::float32, DType::float32, DType::float32, 2}, sm),
          program_of({DType::bfloat16, DType::bfloat16, DType::bfloat16, 8}, sm)};
}

}  // namespace foveal::cuda
