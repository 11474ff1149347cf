#include "cuda/ops/tiled_samples.hpp"

#include <algorithm>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/forward_tiles.hpp"
#include "cuda/ops/tiled_layout.hpp"
#include "cuda/runtime/architectures.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kHeads = 8;
constexpr int64_t kTokens = 1024;

TensorDesc dense(DType dtype, std::array<int64_t, 4> shape) {
  return {.dtype = dtype,
          .device = {DeviceKind::cuda, 0},
          .shape = shape,
          .strides = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
}

std::vector<AttentionProblem> plain_samples() {
  std::vector<AttentionProblem> samples;
  const auto add = [&](DType dtype, int64_t dim, int64_t value_dim = 0) -> AttentionProblem& {
    const TensorDesc query = dense(dtype, {1, kHeads, kTokens, dim});
    const TensorDesc value = dense(dtype, {1, kHeads, kTokens, value_dim == 0 ? dim : value_dim});
    samples.push_back({query, query, value, output_like(query, value)});
    return samples.back();
  };
  const auto scores = [](DType dtype, int64_t queries = kTokens, int64_t keys = kTokens) {
    return dense(dtype, {1, 1, queries, keys});
  };
  const TensorDesc per_head = dense(DType::float32, {1, 1, 1, kHeads});
  const TensorDesc offsets = dense(DType::int32, {1, 1, 1, 4});

  for (const int dim : {64, 128}) {
    for (const bool with_lse : {false, true}) add(DType::bfloat16, dim).with_lse = with_lse;
    add(DType::float16, dim);
  }
  add(DType::float16, 40);
  add(DType::bfloat16, 96);
  add(DType::float16, 160);
  add(DType::bfloat16, 192, 128);
  add(DType::bfloat16, 64, 160);
  add(DType::bfloat16, 256);
  add(DType::float8_e4m3fn, 128);
  add(DType::bfloat16, 128).output.dtype = DType::float32;
  add(DType::bfloat16, 128).dropout = 0.1;
  add(DType::bfloat16, 128).window_left = 127;
  add(DType::bfloat16, 128).extras.query_offsets = offsets;
  add(DType::bfloat16, 128).extras.mask = scores(DType::boolean, 1);
  add(DType::bfloat16, 128).extras.mask = scores(DType::boolean);
  add(DType::bfloat16, 256).extras.mask = scores(DType::boolean);
  add(DType::bfloat16, 128).extras.bias = scores(DType::bfloat16);
  add(DType::float16, 72).extras.mask = scores(DType::float16, 1, 77);
  add(DType::bfloat16, 128).extras.alibi_slopes = per_head;

  AttentionProblem& sparse = add(DType::bfloat16, 128);
  sparse.extras.mask = scores(DType::boolean, kTokens / 128, kTokens / 128);
  sparse.mask_block = {128, 128};
  AttentionProblem& padded = add(DType::bfloat16, 128);
  padded.extras.mask = scores(DType::boolean);
  padded.extras.key_lengths = dense(DType::int32, {1, 1, 1, 1});
  AttentionProblem& by_heads = add(DType::bfloat16, 128);
  by_heads.extras.query_offsets = offsets;
  by_heads.whole_heads = true;
  AttentionProblem& capped = add(DType::bfloat16, 256);
  capped.softcap = 50;
  capped.window_left = 511;
  AttentionProblem& with_sinks = add(DType::bfloat16, 64);
  with_sinks.extras.sinks = per_head;
  with_sinks.extras.query_offsets = offsets;
  with_sinks.window_left = 127;
  return samples;
}

std::vector<AttentionProblem> cache_samples(Precision kernel) {
  const TensorDesc tensor = dense(DType::bfloat16, {1, kHeads, kTokens, 128});
  std::vector samples(kernel == Precision::exact ? 2 : 1,
                      AttentionProblem{tensor, tensor, tensor, tensor});
  put_in_pages(samples[0], DType::int8, 1);
  if (kernel == Precision::exact) put_in_pages(samples[1], DType::bfloat16, 0);
  return samples;
}

/// With peak weights, as FP8 training asks for them.
std::vector<AttentionProblem> peak_samples(Precision kernel) {
  std::vector<AttentionProblem> samples;
  for (const int64_t dim : {128, 64}) {
    const TensorDesc input =
        dense(kernel == Precision::exact ? DType::bfloat16 : DType::float8_e4m3fn,
              {1, kHeads, kTokens, dim});
    AttentionProblem problem{input, input, input, dense(DType::float32, input.shape)};
    problem.with_lse = problem.with_peaks = true;
    problem.extras.query_offsets = dense(DType::int32, {1, 1, 1, 4});
    problem.dropout = dim == 64 ? 0.1 : 0;
    if (dim == 128 || kernel == Precision::fast) samples.push_back(problem);
  }
  return samples;
}

/// With all that a kernel of this precision can take quantised beforehand. They have no words.
std::vector<AttentionProblem> staged_samples(Precision kernel) {
  if (kernel == Precision::exact) return {};
  const TensorDesc tensor = dense(DType::bfloat16, {1, kHeads, kTokens, 128});
  AttentionProblem problem{tensor, tensor, tensor, tensor};
  problem.staged.key = {TiledLayout::kName};
  if (kernel == Precision::fast) problem.staged.value = {TiledLayout::kName};
  std::vector samples(3, problem);
  samples[1].staged.query = {TiledLayout::kName};
  samples[2].extras.mask = dense(DType::boolean, {1, 1, 1, kTokens});
  return samples;
}

AttentionProblem forced(AttentionProblem call, const char* family, Precision kernel) {
  call.precision = kernel;
  call.kernel = concat(family, "_", name_of(kernel));
  return call;
}

/// The mma family is compiled for many architectures, so each takes the commonest call, the one
/// that needs most shared memory, and its own share of the rest.
std::vector<AttentionProblem> share_of(const std::vector<AttentionProblem>& samples,
                                       const DeviceInfo& device, int turn) {
  const std::vector<int> architectures = known_architectures();
  const auto own = std::ranges::find(architectures, device.sm) - architectures.begin() + turn;
  const auto is_plain = [](const AttentionProblem& call, int64_t dim) {
    const TensorDesc tensor = dense(DType::bfloat16, {1, kHeads, kTokens, dim});
    return call == AttentionProblem{tensor, tensor, tensor, tensor};
  };
  std::vector<AttentionProblem> share;
  for (size_t i = 0; i < samples.size(); ++i) {
    const bool has_most_scales =
        device.sm == kTuringSm && samples[i].value.dim() > samples[i].key.dim();
    if (has_most_scales || is_plain(samples[i], 128) || is_plain(samples[i], 256) ||
        (i + own) % architectures.size() == 0)
      share.push_back(samples[i]);
  }
  return share;
}

BackwardProblem backward_of(const AttentionProblem& call) {
  BackwardProblem problem{call, call.output, call.query, call.key, call.value};
  problem.optional.bias = call.extras.bias;
  if (is_float8(call.query.dtype)) {
    problem = {call, call.output, call.output, call.output, call.output};
    problem.forward.with_peaks = false;
    problem.output_gradient.dtype = DType::float8_e5m2;
    problem.optional.score_amax.emplace();
  }
  return problem;
}

}  // namespace

std::vector<AttentionProblem> forward_samples(const DeviceInfo& device) {
  std::vector<AttentionProblem> all;
  for (const Precision kernel : {Precision::exact, Precision::balanced, Precision::fast}) {
    std::vector<AttentionProblem> calls = plain_samples();
    for (const auto& more : {cache_samples(kernel), staged_samples(kernel), peak_samples(kernel)})
      calls.insert(calls.end(), more.begin(), more.end());
    if (device.sm == kHopperSm) {
      for (const AttentionProblem& call : calls) all.push_back(forced(call, "hopper", kernel));
    }
    for (const AttentionProblem& call : share_of(calls, device, 3 * static_cast<int>(kernel))) {
      const bool is_chosen =
          kernel != Precision::fast || warps_multiply_fp8(device) || call.staged.value;
      if (is_chosen && (kernel == Precision::exact || !call.with_peaks))
        all.push_back(forced(call, "mma", kernel));
    }
  }
  return all;
}

std::vector<BackwardProblem> backward_samples(const DeviceInfo& device) {
  std::vector<AttentionProblem> calls = plain_samples();
  std::erase_if(calls, [](const AttentionProblem& call) { return is_float8(call.query.dtype); });
  for (const AttentionProblem& call : peak_samples(Precision::fast)) calls.push_back(call);

  std::vector<BackwardProblem> all;
  const auto add = [&](const AttentionProblem& call, const char* family) {
    all.push_back(backward_of(forced(call, family, Precision::exact)));
    if (is_float8(call.query.dtype)) {
      auto& optional = all.emplace_back(BackwardProblem(all.back())).optional;
      optional.weight_scale = optional.score_scale = optional.score_amax;
    }
    if (has_added_term(call) || call.query.dtype != DType::bfloat16) return;
    if (call.with_lse) all.emplace_back(BackwardProblem(all.back())).deterministic = true;
    AttentionProblem balanced = forced(call, family, Precision::balanced);
    all.push_back(backward_of(balanced));
    balanced.key.shape[2] = balanced.value.shape[2] = 1 << 16;
    if (call.with_lse) all.push_back(backward_of(balanced));
  };
  if (device.sm == kHopperSm) {
    for (const AttentionProblem& call : calls) add(call, "hopper");
  }
  if (device.sm >= kAmpereSm) {
    for (const AttentionProblem& call : share_of(calls, device, 1)) add(call, "mma");
  }
  return all;
}

}  // namespace foveal::cuda
