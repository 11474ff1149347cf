#include "cuda/ops/preparation.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"

namespace foveal::cuda {
namespace {

/// Every block of the second pass reads all summaries of its head, so spans are few and not short.
/// They depend on the length alone: a head's result is the same in any batch, on any GPU.
int span_tiles(int tiles) {
  constexpr int kMaxSpans = 32;
  constexpr int kMinSpanTiles = 4;
  return std::max(kMinSpanTiles, ceil_div(tiles, kMaxSpans));
}

int tiles_of(const AttentionProblem& problem) { return ceil_div(mask_of(problem).keys, kTileKeys); }

int spans_of(const AttentionProblem& problem) {
  return ceil_div(tiles_of(problem), span_tiles(tiles_of(problem)));
}

}  // namespace

Program program_of(const PrepareConfig& config, const std::string& target) {
  // Padding takes a few registers more than three blocks on a multiprocessor leave.
  const bool padded = std::min(config.key_dim, config.value_dim) < config.tile_dim;
  const int resident_blocks = padded && config.tile_dim == 128 ? 2 : 3;
  const auto entry = [&](const char* name) {
    return concat("extern \"C\" __global__ void __launch_bounds__(kPrepareThreads, ",
                  resident_blocks, ")\nfoveal_", name,
                  "(const __grid_constant__ PrepareParams params) { ", name,
                  "<kConfig>(params); }\n");
  };
  return {
      concat(std::boolalpha,
             "#include \"cuda/device/prepare/encode.cuh\"\n"
             "#include \"cuda/device/prepare/summarize.cuh\"\n"
             "using namespace foveal::cuda;\n"
             "constexpr PrepareConfig kConfig{.element = ",
             spelling_of(config.element), ", .key_dim = ", config.key_dim,
             ", .value_dim = ", config.value_dim, ", .tile_dim = ", config.tile_dim,
             ", .with_values = ", config.with_values, "};\n", entry("summarize"), entry("encode")),
      target};
}

int64_t Preparation::blocks(const AttentionProblem& problem, bool with_values) {
  return problem.key.batch() * problem.key.heads() * spans_of(problem) * (with_values ? 2 : 1);
}

Preparation::Preparation(const AttentionProblem& problem, const PrepareConfig& config,
                         const std::string& target)
    : summarize_(program_of(config, target), "foveal_summarize", problem.key.device.index,
                 kPrepareThreads),
      encode_(program_of(config, target), "foveal_encode", problem.key.device.index,
              kPrepareThreads),
      blocks_(static_cast<unsigned>(blocks(problem, config.with_values))),
      params_{.key = view_of(problem.key),
              .value = view_of(problem.value),
              .heads = static_cast<int>(problem.key.batch() * problem.key.heads()),
              .keys = mask_of(problem).keys,
              .span_tiles = span_tiles(tiles_of(problem)),
              .spans = spans_of(problem)} {
  const size_t heads = params_.heads;
  const size_t dim = config.tile_dim;
  const size_t tiles = heads * tiles_of(problem);
  offsets_.summaries = layout_.reserve(blocks_ * dim * sizeof(ChannelSummary));
  offsets_.counts = layout_.reserve(heads * sizeof(HeadCounts));
  offsets_.key_codes = layout_.reserve(tiles * kTileKeys * dim);
  offsets_.key_scales = layout_.reserve(tiles * kKeyScalesPerTile * sizeof(float));
  offsets_.key_means = layout_.reserve(heads * dim * sizeof(float));
  if (config.with_values) {
    offsets_.value_codes = layout_.reserve(tiles * value_tile_bytes(config.value_dim));
    offsets_.value_channels = layout_.reserve(heads * dim * sizeof(ChannelMap));
  }
}

QuantizedOperands Preparation::launch(const AttentionBuffers& buffers, void* stream) const {
  const auto place = [&]<class T>(T*& pointer, size_t offset) {
    pointer = WorkspaceLayout::at<T>(buffers.workspace, offset);
  };
  PrepareParams params = params_;
  params.key = at_address(params.key, buffers.key);
  params.value = at_address(params.value, buffers.value);
  place(params.summaries, offsets_.summaries);
  place(params.counts, offsets_.counts);
  place(params.quantized_keys.codes, offsets_.key_codes);
  place(params.quantized_keys.scales, offsets_.key_scales);
  place(params.quantized_keys.means, offsets_.key_means);
  place(params.quantized_values.codes, offsets_.value_codes);
  place(params.quantized_values.channels, offsets_.value_channels);
  summarize_.launch(blocks_, params, stream);
  encode_.launch(blocks_, params, stream);
  return {params.quantized_keys, params.quantized_values};
}

}  // namespace foveal::cuda
