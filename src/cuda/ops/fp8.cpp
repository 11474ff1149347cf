#include "cuda/ops/fp8.hpp"

#include <algorithm>
#include <bit>

#include "core/lru_cache.hpp"
#include "cuda/device/fp8/config.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

struct Entry {
  const char* file;
  const char* function;
  const char* pass;
  const char* config;  ///< Null if it has none.
  int threads;
  int resident_blocks;  ///< Of a multiprocessor, which sets the budget of registers.
};

constexpr Entry kConversion{
    "convert", "convert_tile", "ConversionPass", "ConversionConfig", ConversionConfig::kThreads, 2};
constexpr Entry kSums{"sums", "add_parts", "SumPass", nullptr, kSumSide * kSumSide, 1};
constexpr Entry kNorm{"layer_norm", "layer_norm", "NormPass", "NormConfig", kNormThreads, 1};
constexpr Entry kNormBackward{"layer_norm", "layer_norm_backward", "NormBackwardPass",
                              "NormConfig", kNormBackwardThreads,  1};
constexpr Entry kScales{"scales", "update_scales", "ScalePass", nullptr, kScaleThreads, 1};

struct NoConfig {};

/// The source and the key of a variant both come from these lists.
void for_each_field(const NoConfig& /*config*/, auto /*use*/) {}

void for_each_field(const ConversionConfig& config, auto use) {
  const auto& [x, bias, addend, gelu_input, result, pre_activation, transposed, gelu,
               infinity_as_nan, keeps_codes, sums] = config;
  use("x", x);
  use("bias", bias);
  use("addend", addend);
  use("gelu_input", gelu_input);
  use("result", result);
  use("pre_activation", pre_activation);
  use("transposed", transposed);
  use("gelu", gelu);
  use("infinity_as_nan", infinity_as_nan);
  use("keeps_codes", keeps_codes);
  use("sums", sums);
}

void for_each_field(const NormConfig& config, auto use) {
  const auto& [x, weight, bias, result, result_gradient, infinity_as_nan, team, held] = config;
  use("x", x);
  use("weight", weight);
  use("bias", bias);
  use("result", result);
  use("result_gradient", result_gradient);
  use("infinity_as_nan", infinity_as_nan);
  use("team", team);
  use("held", held);
}

std::string spelled(int number) { return concat(number); }
std::string spelled(const MatrixLayout& layout) {
  return layout.present ? concat("{1, ", spelling_of(layout.dtype), ", ", layout.packed, "}")
                        : "{}";
}

char16_t code_of(int number) { return static_cast<char16_t>(number); }
char16_t code_of(const MatrixLayout& layout) {
  return code_of(static_cast<int>(layout.dtype) * 4 + layout.present * 2 + layout.packed);
}

template <class Config>
Program program_of(const Entry& entry, const Config& config, int sm) {
  std::string fields;
  for_each_field(config, [&](const char* name, const auto& value) {
    fields += concat("\n    .", name, " = ", spelled(value), ",");
  });
  const bool has_config = entry.config != nullptr;
  return {
      concat("#include \"cuda/device/fp8/", entry.file, ".cuh\"\nusing namespace foveal::cuda;\n",
             has_config ? concat("constexpr ", entry.config, " kConfig{", fields, "};\n") : "",
             entry_point(entry.function, concat("foveal::fp8::", entry.pass),
                         concat(entry.function, has_config ? "<kConfig>" : ""),
                         concat(entry.threads, ", ", entry.resident_blocks))),
      concat("sm_", sm)};
}

template <const Entry& kEntry, class Config, class Pass>
void launch(const Config& config, const Pass& pass, i64 blocks, int device_index, void* stream) {
  static auto& functions = *new LruCache<std::u16string, Function>(256);
  std::u16string key(1, code_of(device_index));
  for_each_field(config, [&](const char*, const auto& value) { key += code_of(value); });
  std::optional<Function> function = functions.find(key);
  if (!function) {
    function.emplace(program_of(kEntry, config, device_info(device_index).sm),
                     concat("foveal_", kEntry.function).c_str(), device_index, kEntry.threads);
    functions.insert(key, *function);
  }
  const ContextScope context(device_index);
  LaunchQueue queue{stream};
  function->launch(static_cast<unsigned>(blocks), pass, queue);
}

MatrixLayout layout_of(const fp8::MatrixView& view, i64 columns) {
  if (!view.present()) return {};
  const int element = size_of(view.dtype);
  const i64 starts = reinterpret_cast<i64>(view.data) | view.row_bytes;
  return {true, view.dtype,
          view.column_bytes == element && columns % kRunElements == 0 &&
              starts % smaller(kRunElements * element, kMaxAlignmentBytes) == 0};
}

/// A thread can hold so many bytes of its runs, and of the sums that go with them.
struct RegisterBudget {
  int threads, bytes, sum_bytes;
};
constexpr RegisterBudget kNormBudget{kNormThreads, 64, 0};
constexpr RegisterBudget kNormBackwardBudget{kNormBackwardThreads, 256, 2 * sizeof(float)};

/// The smallest team that holds a row, or else one that has enough of it to read.
NormConfig with_team(NormConfig config, i64 columns, const RegisterBudget& budget) {
  constexpr int kReadRuns = 4;
  int element_bytes = budget.sum_bytes;
  bool packed = true;
  for (const MatrixLayout& layout : {config.x, config.result_gradient}) {
    if (!layout.present) continue;
    element_bytes += size_of(layout.dtype);
    packed = packed && layout.packed;
  }
  const int most_held = budget.bytes / (element_bytes * kRunElements);
  const i64 runs = ceil_div<i64>(columns, kRunElements);
  const bool holds = packed && runs <= i64{most_held} * budget.threads;
  const i64 members =
      smaller<i64>(ceil_div<i64>(runs, holds ? most_held : kReadRuns), budget.threads);
  // Each team of several warps needs a barrier of its own, and a block has 15 to spare.
  config.team = members <= 32 ? 32 : static_cast<int>(std::bit_ceil(larger<u64>(members, 128)));
  config.held = holds ? static_cast<int>(ceil_div<i64>(runs, config.team)) : 0;
  return config;
}

NormConfig config_of(const fp8::NormBackwardPass& pass) {
  const i64 columns = pass.norm.columns;
  return with_team({.x = layout_of(pass.norm.x, columns),
                    .weight = layout_of(pass.norm.weight, columns),
                    .result = layout_of(pass.x_gradient, columns),
                    .result_gradient = layout_of(pass.result_gradient, columns)},
                   columns, kNormBackwardBudget);
}

i64 blocks_of(const fp8::NormOperands& norm, int device_index) {
  const int multiprocessors = device_info(device_index).multiprocessors;
  if (norm.sm_margin >= multiprocessors) {
    fail(ErrorCode::invalid_argument, "fp8.layer_norm: sm_margin is ", norm.sm_margin,
         ", but the GPU has only ", multiprocessors, " multiprocessors. Leave it at least one.");
  }
  return smaller<i64>(norm.rows, multiprocessors - norm.sm_margin);
}

}  // namespace

void run_fp8(const fp8::ConversionPass& pass, int device_index, void* stream) {
  const auto layout = [&](const fp8::MatrixView& view) { return layout_of(view, pass.columns); };
  const ConversionConfig config{.x = layout(pass.x),
                                .bias = layout(pass.bias),
                                .addend = layout(pass.addend),
                                .gelu_input = layout(pass.gelu_input),
                                .result = layout(pass.result),
                                .pre_activation = layout(pass.pre_activation),
                                .transposed = layout_of(pass.transposed.transposed(), pass.rows),
                                .gelu = pass.gelu,
                                .infinity_as_nan = pass.infinity_as_nan,
                                .keeps_codes = pass.keeps_codes,
                                .sums = pass.sums.data != nullptr};
  launch<kConversion>(config, pass, pass.tiles_down() * pass.tiles_across(), device_index, stream);
}

void run_fp8(const fp8::SumPass& pass, int device_index, void* stream) {
  launch<kSums>(NoConfig{}, pass, ceil_div<i64>(pass.partial.columns, kSumSide), device_index,
                stream);
}

void run_fp8(const fp8::NormPass& pass, int device_index, void* stream) {
  const i64 columns = pass.norm.columns;
  const NormConfig config = with_team({.x = layout_of(pass.norm.x, columns),
                                       .weight = layout_of(pass.norm.weight, columns),
                                       .bias = layout_of(pass.bias, columns),
                                       .result = layout_of(pass.result, columns),
                                       .infinity_as_nan = pass.infinity_as_nan},
                                      columns, kNormBudget);
  launch<kNorm>(config, pass, blocks_of(pass.norm, device_index), device_index, stream);
}

i64 parts_of(const fp8::NormBackwardPass& pass, int device_index) {
  const int teams = kNormBackwardThreads / config_of(pass).team;
  return smaller(pass.norm.rows, blocks_of(pass.norm, device_index) * teams);
}

void run_fp8(const fp8::NormBackwardPass& pass, int device_index, void* stream) {
  launch<kNormBackward>(config_of(pass), pass, blocks_of(pass.norm, device_index), device_index,
                        stream);
}

void run_fp8(const fp8::ScalePass& pass, int device_index, void* stream) {
  launch<kScales>(NoConfig{}, pass, pass.slots, device_index, stream);
}

std::vector<Program> fp8_programs(int sm) {
  constexpr MatrixLayout kBrain{true, DType::bfloat16, true}, kFloat{true, DType::float32, true};
  constexpr MatrixLayout kE4m3{true, DType::float8_e4m3fn, true};
  constexpr MatrixLayout kE5m2{true, DType::float8_e5m2, true};
  constexpr MatrixLayout kRagged{true, DType::float16}, kRaggedE4m3{true, DType::float8_e4m3fn};
  std::vector<Program> programs{program_of(kSums, NoConfig{}, sm),
                                program_of(kScales, NoConfig{}, sm)};
  const auto convert = [&](const ConversionConfig& config) {
    programs.push_back(program_of(kConversion, config, sm));
  };
  const auto normalize = [&](const MatrixLayout& type, i64 columns) {
    const NormConfig forward{
        .x = type, .weight = type, .bias = type, .result = kE4m3, .infinity_as_nan = true};
    const NormConfig backward{.x = type, .weight = type, .result = type, .result_gradient = type};
    programs.push_back(program_of(kNorm, with_team(forward, columns, kNormBudget), sm));
    programs.push_back(
        program_of(kNormBackward, with_team(backward, columns, kNormBackwardBudget), sm));
  };
  convert({.x = kE4m3, .result = kE5m2, .pre_activation = kBrain});
  normalize(kBrain, 8192);
  if (sm != kHopperSm) return programs;

  convert({.x = kBrain, .result = kE4m3});
  convert({.x = kBrain, .result = kE4m3, .transposed = kE4m3, .gelu = true});
  convert({.x = kBrain,
           .gelu_input = kBrain,
           .result = kE5m2,
           .transposed = kE5m2,
           .infinity_as_nan = true,
           .sums = true});
  convert({.x = kE5m2, .transposed = kE5m2, .keeps_codes = true, .sums = true});
  convert({.x = kFloat,
           .bias = kBrain,
           .addend = kBrain,
           .result = kBrain,
           .pre_activation = kBrain,
           .gelu = true});
  convert({.x = kRagged, .result = kRaggedE4m3, .transposed = kRaggedE4m3, .sums = true});
  normalize(kFloat, 512);
  normalize(kRagged, 767);
  return programs;
}

}  // namespace foveal::cuda
