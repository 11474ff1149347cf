// The attention calls of well-known models must not fall back to the general kernel on any GPU.
#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "api/planner.hpp"
#include "core/validate.hpp"
#include "cuda/runtime/architectures.hpp"
#include "problems.hpp"

namespace foveal {
namespace {

constexpr Device kGpu{DeviceKind::cuda, 0};
constexpr int64_t kMaxTunedDim = 256;
constexpr int64_t kFewQueries = 64;

using Feature = std::function<void(AttentionProblem&)>;

TensorDesc per_key(const AttentionProblem& problem, DType dtype) {
  return contiguous({problem.query.batch(), 1, 1, problem.key.tokens()}, dtype, kGpu);
}

void key_mask(AttentionProblem& problem) { problem.extras.mask = per_key(problem, DType::boolean); }

void additive_key_mask(AttentionProblem& problem) {
  problem.extras.mask = per_key(problem, problem.query.dtype);
}

void dense_mask(AttentionProblem& problem) {
  problem.extras.mask =
      contiguous({problem.query.batch(), 1, problem.query.tokens(), problem.key.tokens()},
                 DType::boolean, kGpu);
}

void key_lengths(AttentionProblem& problem) {
  problem.extras.key_lengths = contiguous({1, 1, 1, problem.query.batch()}, DType::int32, kGpu);
}

void causal(AttentionProblem& problem) {
  problem.causal = true;
  problem.diagonal.anchor = Anchor::bottom_right;
}

void sinks(AttentionProblem& problem) {
  problem.extras.sinks = contiguous({1, 1, 1, problem.query.heads()}, problem.query.dtype, kGpu);
}

void softcap(AttentionProblem& problem) { problem.softcap = 50; }

void unscaled_bias(AttentionProblem& problem) {
  problem.scale = 1;
  problem.extras.bias =
      contiguous({1, problem.query.heads(), problem.query.tokens(), problem.key.tokens()},
                 problem.query.dtype, kGpu);
}

/// As an embedding of relative positions gives it: [queries, keys, heads].
void permuted_bias(AttentionProblem& problem) {
  TensorDesc bias =
      contiguous({1, problem.query.heads(), problem.query.tokens(), problem.key.tokens()},
                 problem.query.dtype, kGpu);
  bias.strides = {bias.strides[0], 1, bias.dim() * bias.heads(), bias.heads()};
  problem.scale = 1;
  problem.extras.bias = bias;
}

Feature window(int64_t tokens) {
  return [=](AttentionProblem& problem) { problem.window_left = tokens - 1; };
}

Feature packed(int64_t sequences) {
  return [=](AttentionProblem& problem) {
    problem.extras.query_offsets = contiguous({1, 1, 1, sequences + 1}, DType::int32, kGpu);
    problem.extras.key_offsets = problem.extras.query_offsets;
  };
}

struct Model {
  const char* name;
  int64_t batch, heads, key_heads, queries, keys, dim;
  std::vector<Feature> features;
  int64_t value_dim = dim;
};

void PrintTo(const Model& model, std::ostream* stream) { *stream << model.name; }

/// Where a model's text or video has no fixed length, the length here is a typical one.
std::vector<Model> models() {
  constexpr int64_t kContext = 131072;
  return {
      {"Wan_1_3B", 1, 12, 12, 32760, 32760, 128},
      {"Wan_1_3B_text", 2, 12, 12, 32760, 512, 128},
      {"Wan_1_3B_image", 2, 12, 12, 32760, 257, 128},
      {"Wan_14B", 1, 40, 40, 75600, 75600, 128},
      {"Wan_14B_text", 2, 40, 40, 75600, 512, 128},
      {"Wan_14B_padded_text", 2, 40, 40, 75600, 512, 128, {key_lengths}},
      {"Wan_14B_image", 2, 40, 40, 75600, 257, 128},
      {"Wan_5B", 1, 24, 24, 27280, 27280, 128},
      {"Wan_5B_text", 2, 24, 24, 27280, 512, 128},
      {"HunyuanVideo", 1, 24, 24, 119056, 119056, 128, {key_mask}},
      {"HunyuanVideo_1_5", 2, 16, 16, 51275, 51275, 128, {dense_mask}},
      {"Flux_1", 1, 24, 24, 4608, 4608, 128},
      {"Flux_2", 1, 48, 48, 4608, 4608, 128},
      {"Qwen_Image", 1, 24, 24, 4173, 4173, 128},
      {"Qwen_Image_padded", 2, 24, 24, 4173, 4173, 128, {key_mask}},
      {"LTX", 2, 32, 32, 7392, 7392, 64},
      {"LTX_text", 2, 32, 32, 7392, 128, 64, {additive_key_mask}},
      {"LTX_2", 2, 32, 32, 6144, 6144, 128},
      {"LTX_2_text", 2, 32, 32, 6144, 1024, 128, {additive_key_mask}},
      {"LTX_2_audio", 2, 32, 32, 126, 126, 64},
      {"LTX_2_audio_text", 2, 32, 32, 126, 1024, 64, {additive_key_mask}},
      {"LTX_2_video_audio", 2, 32, 32, 6144, 126, 64},
      {"Ideogram_4", 2, 18, 18, 4397, 4397, 256, {dense_mask}},
      {"SDXL_4096", 2, 10, 10, 4096, 4096, 64},
      {"SDXL_4096_text", 2, 10, 10, 4096, 77, 64},
      {"SDXL_1024", 2, 20, 20, 1024, 1024, 64},
      {"SDXL_1024_text", 2, 20, 20, 1024, 77, 64},
      {"SD_1_5_4096", 2, 8, 8, 4096, 4096, 40},
      {"SD_1_5_4096_text", 2, 8, 8, 4096, 77, 40},
      {"SD_1_5_1024", 2, 8, 8, 1024, 1024, 80},
      {"SD_1_5_1024_text", 2, 8, 8, 1024, 77, 80},
      {"SD_1_5_256", 2, 8, 8, 256, 256, 160},
      {"SD_1_5_256_text", 2, 8, 8, 256, 77, 160},
      {"PixArt", 2, 16, 16, 4096, 4096, 72},
      {"PixArt_text", 2, 16, 16, 4096, 300, 72, {additive_key_mask}},
      {"Lumina_2", 2, 24, 8, 4173, 4173, 96, {key_mask}},
      {"Wan_VAE", 1, 1, 1, 14400, 14400, 384},
      {"SD_VAE", 1, 1, 1, 16384, 16384, 512},
      {"SVD_temporal", 18432, 5, 5, 25, 25, 64},
      {"Llama_3", 1, 32, 8, kContext, kContext, 128, {causal}},
      {"Llama_3_one_token", 1, 32, 8, 1, 1, 128, {causal}},
      {"Llama_3_left_padded", 4, 32, 8, 2047, 2047, 128, {causal, key_mask}},
      {"Llama_3_dense_mask", 4, 32, 8, 2047, 2047, 128, {dense_mask}},
      {"Llama_3_packed", 1, 32, 8, 32768, 32768, 128, {causal, packed(24)}},
      {"Llama_3_decode", 1, 32, 8, 1, kContext, 128, {causal}},
      {"Llama_3_decode_left_padded", 4, 32, 8, 1, 2049, 128, {causal, key_mask}},
      {"Llama_3_decode_static_cache", 64, 32, 8, 1, 8192, 128, {causal, key_lengths}},
      {"Qwen2_5", 1, 28, 4, kContext, kContext, 128, {causal}},
      {"Qwen2_5_left_padded", 4, 28, 4, 2047, 2047, 128, {causal, key_mask}},
      {"Qwen2_5_packed", 1, 28, 4, 32768, 32768, 128, {causal, packed(24)}},
      {"Qwen2_5_decode", 1, 28, 4, 1, kContext, 128, {causal}},
      {"Qwen2_5_decode_left_padded", 4, 28, 4, 1, 2049, 128, {causal, key_mask}},
      {"gpt_oss_local", 1, 64, 8, kContext, kContext, 64, {causal, window(128), sinks}},
      {"gpt_oss_global", 1, 64, 8, kContext, kContext, 64, {causal, sinks}},
      {"gpt_oss_local_decode", 4, 64, 8, 1, kContext, 64, {causal, window(128), sinks}},
      {"gpt_oss_global_decode", 4, 64, 8, 1, kContext, 64, {causal, sinks}},
      {"Gemma_2_local", 2, 8, 4, 8192, 8192, 256, {causal, window(4096), softcap}},
      {"Gemma_2_global", 2, 8, 4, 8192, 8192, 256, {causal, softcap}},
      {"Gemma_2_decode", 2, 8, 4, 1, 8192, 256, {causal, window(4096), softcap}},
      {"Gemma_4_local", 1, 8, 4, kContext, kContext, 256, {causal, window(512)}},
      {"Gemma_4_image_spans", 2, 8, 4, 8191, 8191, 256, {dense_mask}},
      {"Gemma_4_local_decode", 2, 8, 4, 1, kContext, 256, {causal, window(512)}},
      {"Gemma_4_global", 1, 8, 4, kContext, kContext, 512, {causal}},
      {"DeepSeek_V3", 1, 128, 128, 8192, 8192, 192, {causal}, 128},
      {"DeepSeek_V3_decode", 2, 128, 128, 1, 8193, 192, {causal}, 128},
      {"ViT_B", 64, 12, 12, 197, 197, 64},
      {"SigLIP", 16, 16, 16, 729, 729, 72},
      {"Qwen2_5_VL_windows", 1, 16, 16, 5476, 5476, 80, {packed(100)}},
      {"Qwen2_5_VL_one_window", 1, 16, 16, 64, 64, 80},
      {"Whisper_encoder", 4, 20, 20, 1500, 1500, 64},
      {"Whisper_decode", 4, 20, 20, 1, 1500, 64},
      {"T5_XXL", 2, 64, 64, 512, 512, 64, {unscaled_bias}},
      {"T5_XXL_permuted", 2, 64, 64, 512, 512, 64, {permuted_bias}},
  };
}

enum class Layout {
  tokens_first,  ///< [batch, tokens, heads, dim], as a projection leaves it.
  heads_first,
  fused,        ///< Slices of one projection to q, k and v.
  shared_keys,  ///< Every batch item has the same k and v.
};

AttentionProblem problem_of(const Model& model, Layout layout, DType dtype, Precision precision) {
  const int64_t fused_row =
      model.heads * model.dim + model.key_heads * (model.dim + model.value_dim);
  const auto tensor = [&](int64_t heads, int64_t tokens, int64_t dim) {
    TensorDesc result = contiguous({model.batch, heads, tokens, dim}, dtype, kGpu);
    const int64_t row = layout == Layout::fused ? fused_row : heads * dim;
    if (layout != Layout::heads_first) result.strides = {tokens * row, dim, row, 1};
    return result;
  };
  AttentionProblem problem{.query = tensor(model.heads, model.queries, model.dim),
                           .key = tensor(model.key_heads, model.keys, model.dim),
                           .value = tensor(model.key_heads, model.keys, model.value_dim),
                           .precision = precision};
  if (layout == Layout::shared_keys) problem.key.strides[0] = problem.value.strides[0] = 0;
  problem.output = output_like(problem.query, problem.value);
  for (const Feature& add_to : model.features) add_to(problem);
  return problem;
}

class ModelTest : public testing::TestWithParam<Model> {};

void expect_tuned(const Model& model, const DeviceInfo& device) {
  const char* family = device.sm == cuda::kHopperSm ? "hopper_" : "mma_";
  const std::string expected = model.dim <= kMaxTunedDim ? family : "general_exact";
  for (const auto& [layout_name, layout] :
       {std::pair{"tokens first", Layout::tokens_first},
        std::pair{"heads first", Layout::heads_first}, std::pair{"fused", Layout::fused},
        std::pair{"shared keys", Layout::shared_keys}}) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
        const AttentionProblem problem = problem_of(model, layout, dtype, precision);
        validate(problem);
        const Explanation found = explain(problem, device);
        const std::string chosen = found.chosen ? found.chosen->kernel : "no kernel";
        std::string reasons;
        for (const KernelVerdict& other : found.others) {
          if (other.kernel.starts_with(expected)) {
            reasons += concat("\n  ", other.kernel, ": ", other.reason);
          }
        }
        const bool decodes = problem.query.tokens() <= kFewQueries && chosen == "mma_decode";
        ASSERT_TRUE(decodes || chosen.starts_with(expected))
            << chosen << " runs " << name_of(precision) << ", " << name_of(dtype) << ", "
            << layout_name << " on " << device.name << reasons;
      }
    }
  }
}

TEST_P(ModelTest, RunsOnATunedKernelUnlessItsHeadsAreTooWide) {
  for (const int sm : cuda::known_architectures())
    expect_tuned(GetParam(), cuda::described_gpu(sm));
}

INSTANTIATE_TEST_SUITE_P(Each, ModelTest, testing::ValuesIn(models()));

}  // namespace
}  // namespace foveal
