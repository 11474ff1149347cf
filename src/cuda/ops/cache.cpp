#include "cuda/ops/cache.hpp"

#include <bit>

#include "core/lru_cache.hpp"
#include "cuda/device/cache/append_params.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

Program program_with(const std::string& entries, int sm) {
  return {"#include \"cuda/device/cache/append.cuh\"\nusing namespace foveal::cuda;\n" + entries,
          concat("sm_", sm)};
}

Program books_program(int sm) {
  return program_with(
      entry_point("claim", "foveal::cache::ClaimPass", "keep_books", "kCacheThreads") +
          entry_point("truncate", "foveal::cache::TruncationPass", "keep_books", "kCacheThreads"),
      sm);
}

Program tokens_program(const AppendConfig& config, int sm) {
  return program_with(
      concat("constexpr AppendConfig kConfig{", spelling_of(config.source), ", ",
             spelling_of(config.tables), ", ", spelling_of(config.keys), ", ",
             spelling_of(config.values), "};\n",
             entry_point("append", "AppendParams", "move_tokens<kConfig>", "kCacheThreads")),
      sm);
}

template <class MakeProgram>
Function function_of(const char* entry, const std::string& variant, int device_index,
                     MakeProgram program) {
  static auto& functions = *new LruCache<std::string, Function>(256);
  const std::string key = entry + variant + std::to_string(device_index);
  if (const auto found = functions.find(key)) return *found;
  const Function function(program(device_info(device_index).sm), entry, device_index,
                          kCacheThreads);
  functions.insert(key, function);
  return function;
}

}  // namespace

void append(const cache::TokenPass& pass, int device_index, void* stream) {
  const auto& [queries, keys, values] = pass.transfers;
  const AppendConfig config{keys.source.dtype, pass.rotary.cos.dtype, keys.target.codes.dtype,
                            values.target.codes.dtype};
  const auto letter = [](DType dtype) { return static_cast<char>('a' + static_cast<int>(dtype)); };
  const Function claim = function_of("foveal_claim", {}, device_index, books_program);
  const Function move = function_of(
      "foveal_append",
      {letter(config.source), letter(config.tables), letter(config.keys), letter(config.values)},
      device_index, [&](int sm) { return tokens_program(config, sm); });

  AppendParams params{pass};
  int blocks = 0;
  for (int role = 0; role < 3; ++role) {
    const cache::Transfer& transfer = pass.transfers[role];
    // A lane for each word of 4-bit codes, and for four channels of anything else.
    const int share = transfer.target.codes.dtype == DType::int32 ? kWordCodes : 4;
    const auto lanes =
        static_cast<unsigned>(clamped(transfer.target.group_channels.value() / share, 1, 32));
    params.lanes_log2[role] = std::countr_zero(std::bit_ceil(lanes));
    params.first_block[role] = blocks;
    blocks += ceil_div(transfer.items, kCacheThreads >> params.lanes_log2[role]);
  }
  const ContextScope context(device_index);
  LaunchQueue queue{stream};
  claim.launch(1, pass.books, queue);
  if (blocks > 0) move.launch(blocks, params, queue);
}

void truncate(const cache::TruncationPass& pass, int device_index, void* stream) {
  const Function function = function_of("foveal_truncate", {}, device_index, books_program);
  const ContextScope context(device_index);
  LaunchQueue queue{stream};
  function.launch(1, pass, queue);
}

std::vector<Program> cache_programs(int sm) {
  using enum DType;
  return {books_program(sm), tokens_program({bfloat16, float32, float8_e4m3fn, int32}, sm)};
}

}  // namespace foveal::cuda
