#include "cuda/ops/tiled_layout.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_stager.hpp"
#include "cuda/ops/tiled_support.hpp"

namespace foveal::cuda {
namespace {

/// One head, in bytes from its start. Its codes come first.
struct HeadMap {
  int tokens, dim, tile_dim;
  i64 tiles;

  HeadMap(int64_t token_count, int64_t channels)
      : tokens(static_cast<int>(token_count)),
        dim(static_cast<int>(channels)),
        tile_dim(tile_dim_of(dim, dim)),
        tiles(ceil_div(tokens, kTileKeys)) {}

  [[nodiscard]] i64 key_scales() const { return tiles * kTileKeys * tile_dim; }
  [[nodiscard]] i64 key_means() const { return key_scales() + tiles * kKeyScalesPerTile * 4; }
  [[nodiscard]] i64 value_channels() const { return tiles * value_tile_bytes(dim); }

  [[nodiscard]] i64 end(Operand operand) const {
    if (operand == Operand::key) return key_means() + i64{4} * tile_dim;
    if (operand == Operand::value) return value_channels() + i64{sizeof(ChannelMap)} * tile_dim;
    return query_steps_offset(std::max(tokens, 1), dim + 4);
  }
};

StagedStrides strides_of(const TensorDesc& words) {
  return {stride_bytes(words, 0), stride_bytes(words, 1)};
}

float float_at(const u8* array, i64 index) { return decode(DType::float32, array + 4 * index); }

/// Channel c of a token whose codes are Mixed, from the four that it was mixed into.
float unmixed(const u8* four_codes, int channel) {
  int sum = 0;
  for (int i = 0; i < 4; ++i) {
    const int code = four_codes[i] < 128 ? four_codes[i] : four_codes[i] - 256;
    sum += (i & channel) % 4 == 1 || (i & channel) % 4 == 2 ? -code : code;
  }
  return static_cast<float>(sum);
}

float query_at(const HeadMap& head, const u8* words, int token, int channel) {
  const float step = float_at(words + query_steps_offset(head.tokens, head.dim), token);
  return step / 4 * unmixed(words + i64{token} * head.dim + (channel - channel % 4), channel);
}

float key_at(const HeadMap& head, const u8* words, int token, int channel) {
  const i64 tile = token / kTileKeys;
  const int key = token % kTileKeys;
  const int first = channel - channel % 4;
  const int within = head.tile_dim == 64    ? paneled<kTileKeys, 64>(key, first)
                     : head.tile_dim == 128 ? paneled<kTileKeys, 128>(key, first)
                                            : paneled<kTileKeys, 256>(key, first);
  const float step =
      float_at(words + head.key_scales(), tile * kKeyScalesPerTile + KeyBits::word_of(key));
  return float_at(words + head.key_means(), channel) +
         step * unmixed(words + tile * kTileKeys * head.tile_dim + within, channel);
}

float value_at(const HeadMap& head, const u8* words, int token, int channel) {
  const u8* tile = words + i64{token / kTileKeys} * value_tile_bytes(head.dim);
  int column = token % kTileKeys / 16 * 16;
  while (operand_key(column % 16) != token % 16) ++column;
  const auto code = [&](int row) { return decode_e4m3(tile[swizzled<kTileKeys>(row, column)]); };
  const bool centred = code(padded_value_dim(head.dim) + 1) == 0;
  const u8* map = words + head.value_channels() + sizeof(ChannelMap) * channel;
  return code(channel) * float_at(map, 0) + (centred ? float_at(map, 1) : 0);
}

}  // namespace

Refusal TiledLayout::why_not(const StagingProblem& problem, const DeviceInfo& device) const {
  if (auto reason = why_too_old(device, kTuringSm)) return reason;
  if (size_of(problem.tensor.dtype) != 2) return refuse("needs float16 or bfloat16");
  const AttentionProblem call = self_attention_of(problem);
  if (auto reason = why_not_head_dims(call)) return reason;
  if (auto reason = why_unaligned(field_of(problem.operand).name, problem.tensor)) return reason;
  return why_too_large(call, staged_rows(kMaxHeadDim));
}

int64_t TiledLayout::head_words(Operand operand, int64_t tokens, int64_t dim) const {
  if (dim == 0 || dim % 8 != 0 || dim > kMaxHeadDim) return 0;
  return HeadMap(tokens, dim).end(operand) / 4;
}

std::unique_ptr<Stager> TiledLayout::prepare(const StagingProblem& problem,
                                             const DeviceInfo& /*device*/) const {
  return make_tiled_stager(problem, words_for(*this, problem.operand, problem.tensor));
}

void TiledLayout::dequantize(Operand operand, int64_t tokens, int64_t dim, const void* words,
                             float* numbers) const {
  const HeadMap head(tokens, dim);
  const auto number_at = operand == Operand::query ? query_at
                         : operand == Operand::key ? key_at
                                                   : value_at;
  for (int token = 0; token < head.tokens; ++token) {
    for (int channel = 0; channel < head.dim; ++channel)
      *numbers++ = number_at(head, static_cast<const u8*>(words), token, channel);
  }
}

std::vector<Program> TiledLayout::programs(int sm) {
  std::vector<Program> all;
  for (const OperandField& field : kOperandFields) {
    StagingProblem problem{field.operand, {.shape = {1, 1, 1024, 128}}};
    append(all, programs_of(problem, sm));
    if (field.operand == Operand::query) continue;
    problem.mask = {.dtype = DType::boolean, .shape = {1, 1, 1, 1024}, .strides = {0, 0, 0, 1}};
    append(all, programs_of(problem, sm));
  }
  return all;
}

TensorView staged_query(const TensorDesc& query, const TensorDesc& words) {
  TensorView view = view_of(words);
  view.token_stride_bytes = query.dim();
  return view;
}

QuantizedKeys staged_keys(const TensorDesc& key, const TensorDesc& words, const void* address) {
  const HeadMap head(key.tokens(), key.dim());
  u8* start = static_cast<u8*>(const_cast<void*>(address));
  return {start, reinterpret_cast<float*>(start + head.key_scales()),
          reinterpret_cast<float*>(start + head.key_means()), strides_of(words)};
}

QuantizedValues staged_values(const TensorDesc& value, const TensorDesc& words,
                              const void* address) {
  const HeadMap head(value.tokens(), value.dim());
  u8* start = static_cast<u8*>(const_cast<void*>(address));
  return {start, reinterpret_cast<ChannelMap*>(start + head.value_channels()), strides_of(words)};
}

}  // namespace foveal::cuda
