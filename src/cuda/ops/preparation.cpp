#include "cuda/ops/preparation.hpp"

#include <algorithm>

#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

int sm_of(const TensorDesc& tensor) { return device_info(tensor.device.index).sm; }

}  // namespace

Program program_of(const PrepareConfig& config, int sm) {
  // Padding, FP8, ragged lengths and V alone take a few registers more than three blocks
  // on a multiprocessor leave.
  const bool plain = std::min(config.key_dim, config.value_dim) == config.tile_dim() &&
                     bytes_of(config.input) == 2 && !config.ragged && config.with_keys;
  const int resident_blocks = config.tile_dim() == 256           ? 1
                              : plain || config.tile_dim() == 64 ? 3
                                                                 : 2;
  const auto entry = [&](const char* name) {
    return entry_point(name, "PrepareParams", concat(name, "<kConfig>"),
                       concat(config.threads(), ", ", resident_blocks));
  };
  return {concat(std::boolalpha,
                 "#include \"cuda/device/prepare/encode.cuh\"\n"
                 "#include \"cuda/device/prepare/summarize.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr PrepareConfig kConfig{.input = ",
                 spelling_of(config.input), ", .key_dim = ", config.key_dim,
                 ", .value_dim = ", config.value_dim, ", .with_keys = ", config.with_keys,
                 ", .values = ValueWork(", static_cast<int>(config.values),
                 "), .ragged = ", config.ragged, ", .with_seen = ", config.with_seen,
                 ", .staged = ", config.staged, ", .cache = ", spelling_of(config.cache),
                 ", .largest_value_code = ", config.largest_value_code, "};\n", entry("summarize"),
                 entry("encode")),
          concat("sm_", sm)};
}

Program widening_program(DType input, int sm) {
  return {concat("#include \"cuda/device/prepare/widen.cuh\"\n"
                 "using namespace foveal::cuda;\n",
                 entry_point("widen", "WidenParams", concat("widen<", spelling_of(input), ">"),
                             "kWidenThreads")),
          concat("sm_", sm)};
}

Preparation::Room::Room(const AttentionProblem& problem, const PrepareConfig& config,
                        const SequenceBounds& bounds, WorkspaceLayout& layout) {
  const size_t heads = problem.key.heads() * bounds.entries;
  const size_t tiles = problem.key.heads() * bounds.most[kTiles];
  const size_t spans = problem.key.heads() * bounds.most[kSpans];
  const size_t dim = config.tile_dim();
  summaries = layout.reserve_for<ChannelSummary>(spans * config.operands() * dim);
  counts = layout.reserve_for<HeadCounts>(heads);
  if (config.values == ValueWork::reach) reaches = layout.reserve_for<HeadReach>(heads);
  const bool with_values = config.values == ValueWork::quantize;
  if (with_values) code_sums = layout.reserve_for<float>(spans * dim);
  if (config.staged) return;
  if (config.with_keys) {
    key_codes = layout.reserve_for<u8>(tiles * kTileKeys * dim);
    key_scales = layout.reserve_for<float>(tiles * kKeyScalesPerTile);
    key_means = layout.reserve_for<float>(heads * dim);
  }
  if (with_values) {
    value_codes = layout.reserve_for<u8>(tiles * value_tile_bytes(config.value_dim));
    value_channels = layout.reserve_for<ChannelMap>(heads * dim);
  }
}

Preparation::Preparation(const AttentionProblem& problem, const PrepareConfig& config,
                         const SequenceBounds& bounds, const Room& room)
    : summarize_(program_of(config, sm_of(problem.key)), "foveal_summarize",
                 problem.key.device.index, config.threads()),
      encode_(program_of(config, sm_of(problem.key)), "foveal_encode", problem.key.device.index,
              config.threads()),
      params_{.key = view_of(problem.key),
              .value = view_of(problem.value),
              .all_spans = static_cast<int>(problem.key.heads() * bounds.most[kSpans])},
      blocks_(params_.all_spans * config.operands()),
      room_(room) {}

QuantizedOperands Preparation::launch(const AttentionBuffers& buffers, const Findings& findings,
                                      LaunchQueue& queue, const StoredCache& cache) const {
  void* workspace = buffers.workspace;
  const QuantizedOperands results{
      {room_.key_codes.in(workspace), room_.key_scales.in(workspace),
       room_.key_means.in(workspace)},
      {room_.value_codes.in(workspace), room_.value_channels.in(workspace)},
      room_.reaches.in(workspace)};
  launch_into(results, buffers, findings, queue, cache);
  return results;
}

void Preparation::launch_into(const QuantizedOperands& results, const AttentionBuffers& buffers,
                              const Findings& findings, LaunchQueue& queue,
                              const StoredCache& cache) const {
  PrepareParams params = params_;
  params.cache = cache;
  params.key = at_address(params.key, buffers.key);
  params.value = at_address(params.value, buffers.value);
  params.table = findings.table;
  params.seen = findings.seen;
  params.summaries = room_.summaries.in(buffers.workspace);
  params.code_sums = room_.code_sums.in(buffers.workspace);
  params.counts = room_.counts.in(buffers.workspace);
  params.reaches = results.reaches;
  params.quantized_keys = results.keys;
  params.quantized_values = results.values;
  summarize_.launch(blocks_, params, queue);
  encode_.launch(blocks_, params, queue);
}

Widening::Room Widening::reserve(const TensorDesc& tensor, int tokens, WorkspaceLayout& layout) {
  return layout.reserve_for<u8>(size_of(DType::float16) * tensor.batch() * tensor.heads() * tokens *
                                tensor.dim());
}

Widening::Widening(const TensorDesc& tensor, int tokens, Room room)
    : widen_(widening_program(tensor.dtype, sm_of(tensor)), "foveal_widen", tensor.device.index,
             kWidenThreads),
      result_{.dtype = DType::float16,
              .device = tensor.device,
              .shape = {tensor.batch(), tensor.heads(), tokens, tensor.dim()},
              .strides = {tensor.heads() * tokens * tensor.dim(), tokens * tensor.dim(),
                          tensor.dim(), 1}},
      params_{.from = view_of(tensor),
              .keys = tokens,
              .dim = static_cast<int>(tensor.dim()),
              .tokens = tensor.batch() * tensor.heads() * tokens},
      copy_(room) {}

const void* Widening::launch(const void* tensor, void* workspace, LaunchQueue& queue) const {
  WidenParams params = params_;
  params.from = at_address(params.from, tensor);
  params.to = copy_.in(workspace);
  const i64 blocks = ceil_div<i64>(params.tokens * params.dim / 8, kWidenThreads);
  widen_.launch(static_cast<unsigned>(std::min<i64>(blocks, 1 << 20)), params, queue);
  return params.to;
}

}  // namespace foveal::cuda
