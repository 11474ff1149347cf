#include "cuda/ops/hopper_samples.hpp"

#include "cuda/ops/cache_support.hpp"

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

}  // namespace

std::vector<AttentionProblem> hopper_samples() {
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

  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const int dim : {64, 128}) {
      for (const bool with_lse : {false, true}) add(dtype, dim).with_lse = with_lse;
    }
  }
  add(DType::float16, 40);
  add(DType::bfloat16, 96);
  add(DType::float16, 160);
  add(DType::bfloat16, 192, 128);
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

std::vector<AttentionProblem> staged_hopper_samples(Precision kernel) {
  if (kernel == Precision::exact) return {};
  const TensorDesc tensor = dense(DType::bfloat16, {1, kHeads, kTokens, 128});
  AttentionProblem problem{tensor, tensor, tensor, tensor};
  problem.staged.key.emplace();
  if (kernel == Precision::fast) problem.staged.value.emplace();
  std::vector samples(3, problem);
  samples[1].staged.query.emplace();
  samples[2].extras.mask = dense(DType::boolean, {1, 1, 1, kTokens});
  return samples;
}

}  // namespace foveal::cuda
