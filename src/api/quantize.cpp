#include "foveal/quantize.hpp"

#include <bit>
#include <cmath>
#include <limits>

#include "api/quantizer_call.hpp"
#include "core/workspace.hpp"

namespace foveal::quantize {
namespace {

TokenGroups token_groups(const TensorChecks& check, const Groups& groups) {
  const auto is_size = [](int64_t n) { return n == 16 || n == 32 || n == 64 || n == 128; };
  if (!is_size(groups.block)) check.reject("block is ", groups.block, ". Pass 16, 32, 64 or 128.");
  const int64_t run = groups.warp.value_or(groups.block);
  if (!is_size(run) || run > groups.block) {
    check.reject("warp is ", run, ". Pass a power of two from 16 to the block's ", groups.block,
                 ".");
  }
  const PerThread sets = groups.per_thread;
  return {.run_log2 = std::countr_zero(static_cast<uint64_t>(run)),
          .sets_log2 = sets == PerThread::none  ? 0
                       : sets == PerThread::key ? 2
                                                : 3};
}

Shape scales_shape(const TensorDesc& x, const Groups& groups) {
  return {1, x.batch(), x.heads(), scale_count(groups, x.tokens())};
}

struct Workspace {
  WorkspaceLayout layout;
  WorkspaceLayout::Part<ChannelStatistics> spans;
  WorkspaceLayout::Part<Fp8Channel> fp8;

  explicit Workspace(const TensorDesc& x) {
    const int64_t channels = x.batch() * x.heads() * x.dim();
    spans = layout.reserve_for<ChannelStatistics>(
        channels * ceil_div<int64_t>(x.tokens(), SpanPass::kTileTokens));
    fp8 = layout.reserve_for<Fp8Channel>(channels);
  }
};

/// For results of `shape`, whose views the caller adds.
ChannelPass channel_pass(const Call& call, const TensorDesc& x, const Shape& shape, void* memory) {
  call.floating("x", x);
  const Workspace workspace(x);
  if (workspace.layout.bytes() > 0) call.address("the workspace", memory, 1);
  return {.source = {call.tiles(SpanPass::kTileTokens), call.input, workspace.spans.in(memory)},
          .count = shape[1] * shape[2] * shape[3],
          .joined_batch = shape[1] == 1 ? x.batch() : 1};
}

/// The shape that a result should have, given whether it is one for the whole batch.
Shape joined_like(const Call& call, const Output& result) {
  Shape shape = call.per_channel();
  if (result.tensor.shape[1] == 1) shape[1] = 1;
  return shape;
}

}  // namespace

size_t workspace_bytes(const TensorDesc& x) {
  TensorChecks("quantize").extent("x", x);
  return Workspace(x).layout.bytes();
}

int64_t scale_count(const Groups& groups, int64_t tokens) {
  constexpr TensorChecks kCheck("quantize");
  const TokenGroups dealt = token_groups(kCheck, groups);
  if (tokens < 0 || tokens > kMaxTokens) {
    kCheck.reject("there are ", tokens, " tokens. Pass 0 to ", kMaxTokens, ".");
  }
  return dealt.of(static_cast<int>(round_up(tokens, groups.block)));
}

void to_int8(const Input& x, const Int8Options& options, const Output& codes, const Output& scales,
             const Resources& resources) {
  Call call("to_int8", "x", x, resources);
  call.floating("x", x.tensor);
  call.dtype("codes", codes.tensor, {DType::int8});
  call.dtype("scales", scales.tensor, {DType::float32});
  if (!(std::abs(options.multiplier) <= std::numeric_limits<float>::max())) {
    call.reject("multiplier is ", options.multiplier, ". Pass a finite number that fits float32.");
  }
  const TokenGroups groups = token_groups(call, options.groups);
  const Shape shape = scales_shape(x.tensor, options.groups);
  call.run(Int8Pass{.tiles = call.tiles(Int8Pass::kTileTokens, true),
                    .input = call.input,
                    .mean = call.read_channels("mean", options.mean),
                    .codes = call.write("codes", codes, x.tensor.shape),
                    .scales = call.write("scales", scales, shape),
                    .groups = groups,
                    .scale_count = static_cast<int>(shape[3]),
                    .multiplier = static_cast<float>(options.multiplier),
                    .triton = options.rule == Int8Rule::triton});
}

void from_int8(const Input& codes, const Input& scales, const Groups& groups, const Output& result,
               const Resources& resources) {
  Call call("from_int8", "codes", codes, resources);
  call.dtype("codes", codes.tensor, {DType::int8});
  call.dtype("scales", scales.tensor, {DType::float32});
  call.floating("the result", result.tensor);
  const TokenGroups dealt = token_groups(call, groups);
  call.run(ConversionPass{.tiles = call.tiles(ConversionPass::kTileTokens),
                          .input = call.input,
                          .scales = call.read("scales", scales, scales_shape(codes.tensor, groups)),
                          .output = call.write("the result", result, codes.tensor.shape),
                          .groups = dealt});
}

void normalize(const Input& x, const std::optional<Input>& mean, const std::optional<Input>& scales,
               const Output& result, const Resources& resources) {
  Call call("normalize", "x", x, resources);
  call.floating("x", x.tensor);
  call.floating("the result", result.tensor);
  call.run(ConversionPass{.tiles = call.tiles(ConversionPass::kTileTokens),
                          .input = call.input,
                          .mean = call.read_channels("mean", mean),
                          .scales = call.read_channels("scales", scales),
                          .output = call.write("the result", result, x.tensor.shape)});
}

void token_mean(const Input& x, const Output& mean, const Resources& resources) {
  Call call("token_mean", "x", x, resources);
  call.floating("the mean", mean.tensor);
  const Shape shape = joined_like(call, mean);
  ChannelPass channels = channel_pass(call, x.tensor, shape, resources.workspace);
  channels.mean = call.write("the mean", mean, shape);
  call.run(StatisticsPasses{channels});
}

void power_of_two_scales(const Input& x, const Output& scales, const Resources& resources) {
  Call call("power_of_two_scales", "x", x, resources);
  call.dtype("scales", scales.tensor, {DType::float32});
  const Shape shape = joined_like(call, scales);
  ChannelPass channels = channel_pass(call, x.tensor, shape, resources.workspace);
  channels.scales = call.write("scales", scales, shape);
  call.run(StatisticsPasses{channels});
}

void to_fp8(const Input& x, double largest_code, const Output& codes, const Output& scales,
            const std::optional<Output>& mean, const Resources& resources) {
  Call call("to_fp8", "x", x, resources);
  call.dtype("codes", codes.tensor, {DType::float8_e4m3fn});
  call.dtype("scales", scales.tensor, {DType::float32});
  if (mean) call.dtype("the mean", mean->tensor, {DType::float32});
  if (std::isnan(largest_code) || largest_code < 0x1p-9 || largest_code > 0x1p16) {
    call.reject("largest_code is ", largest_code,
                ". Pass 2^-9 to 2^16; 448 uses the whole range of E4M3.");
  }
  ChannelPass channels = channel_pass(call, x.tensor, call.per_channel(), resources.workspace);
  channels.scales = call.write("scales", scales, call.per_channel());
  if (mean) channels.mean = call.write("the mean", *mean, call.per_channel());
  channels.fp8 = Workspace(x.tensor).fp8.in(resources.workspace);
  channels.largest_code = static_cast<float>(largest_code);

  const auto [batch, heads, tokens, dim] = x.tensor.shape;
  const auto padded = round_up<int64_t>(tokens, kFp8TokenMultiple);
  const Fp8Pass fp8{.tiles = call.tiles(Fp8Pass::kTileTokens),
                    .input = call.input,
                    .codes = call.write("codes", codes, {batch, heads, dim, padded}),
                    .channels = channels.fp8,
                    .padded_tokens = static_cast<int>(padded)};
  if (!codes.tensor.empty() && !has_aligned_rows(fp8.codes, Fp8Pass::kRunTokens)) {
    call.reject("codes has strides ", bracketed(codes.tensor.strides),
                ". Make its rows contiguous, and align them to 16 bytes.");
  }
  call.run(StatisticsPasses{channels, fp8});
}

}  // namespace foveal::quantize
