#include "cuda/ops/forward_tiles.hpp"

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/architectures.hpp"

namespace foveal::cuda {
namespace {

/// Rows that are all the same come from the cache anyway, and wide heads leave no room.
void stage_a_term(ForwardConfig& config, const AttentionProblem& problem) {
  const auto gains = [&](const TermConfig& term, const std::optional<TensorDesc>& tensor) {
    return term.present() && size_of(term.dtype) == 2 && stride_bytes(*tensor, 2) != 0 &&
           has_aligned_rows(*tensor, 16) && config.tile_dim() <= 128;
  };
  if (gains(config.bias, problem.extras.bias)) {
    config.bias.layout = TermLayout::staged;
  } else if (gains(config.mask, problem.extras.mask) && problem.mask_block[0] == 1 &&
             problem.mask_block[1] == 1) {
    config.mask.layout = TermLayout::staged;
  }
}

int consumers_of(const ForwardConfig& config, const AttentionProblem& problem) {
  if (config.tile_dim() > 128 || config.with_terms() || (config.dropout && config.fp8_values) ||
      config.dequantizes())
    return 2;
  // A job that spans two rows of a block mask loads the tiles of both, for part of its consumers.
  const int64_t rows = config.mask_rows ? problem.mask_block[0] : 1;
  return rows % (2 * kWarpgroupQueries) == 0 && rows % (3 * kWarpgroupQueries) != 0 ? 2
                                                                                    : kMaxConsumers;
}

/// Whether GeForce cards of the architecture sum twice as fast in float16 as in FP32.
bool prefers_half_sums(const DeviceInfo& device) {
  return device.sm == kTuringSm || device.sm == 86 || device.sm == kAdaSm || device.sm / 10 == 12;
}

/// Two strips share each load from shared memory, which otherwise sets the pace. They take nearly
/// all of a thread's registers.
bool has_room_for_two_strips(const ForwardConfig& config, const DeviceInfo& device) {
  const bool holds_steps = device.sm < kAmpereSm || config.dequantizes();
  return config.tile_dim() <= 128 && !config.with_terms() && !config.dropout && !holds_steps;
}

}  // namespace

ForwardConfig with_hopper_tiles(ForwardConfig config, const AttentionProblem& problem,
                                const DeviceInfo& device) {
  // FP8 attention promises its statistics no finer than E4M3's steps.
  const bool true_lse = problem.with_lse && !problem.lse_only_merged && !config.peaks;
  config.unbiased_sums = config.fp8_values && (true_lse || config.sinks || config.with_terms());
  stage_a_term(config, problem);
  config.consumers = consumers_of(config, problem);

  // A second stage matters more than a shelf on the chip, and that more than further stages.
  constexpr int kMaxStages = 4;
  const auto fits = [&] { return blocks_that_fit(device, config.shared_bytes()) > 0; };
  config.stages = 2;
  config.shelf_on_chip = fits();
  config.stages = kMaxStages;
  while (config.stages > 1 && !fits()) --config.stages;
  return config;
}

ForwardConfig with_mma_tiles(ForwardConfig config, const DeviceInfo& device) {
  config.family = Family::mma;
  config.whole_heads = false;  // Blocks do not stay, so there is no schedule to choose.
  if (!config.cache.present) {
    config.cache.keys =
        config.cache.values = {.codes = config.input, .unit_bytes = 8 * size_of(config.input)};
  }
  const bool lacks_type = device.sm < kAmpereSm && config.input == DType::bfloat16;
  // The codes of a staged V are too large for sums in float16.
  config.half_sums = config.int8_scores && prefers_half_sums(device) && !config.staged_values;
  config.half_scores = lacks_type && !config.int8_scores;
  config.half_values = (lacks_type || config.half_sums) && !config.fp8_values;

  struct Tiles {
    int consumers, strips, step_keys;
    bool one_buffer = false;
  };
  for (const Tiles& tiles : std::to_array<Tiles>({{2, 2, 64},
                                                  {2, 2, 32},
                                                  {2, 1, 64},
                                                  {2, 1, 32},
                                                  {1, 1, 64},
                                                  {1, 1, 32},
                                                  {1, 1, 32, true}})) {
    if (tiles.strips > 1 && !has_room_for_two_strips(config, device)) continue;
    if (config.fp8_values && tiles.step_keys != 64) continue;
    config.consumers = tiles.consumers;
    config.strips = tiles.strips;
    config.step_keys = tiles.step_keys;
    config.one_buffer = tiles.one_buffer;
    // Eight warps, in one block or two, have all of a multiprocessor's registers.
    if (blocks_that_fit(device, config.shared_bytes()) >= tiles.strips) break;
  }
  return config;
}

bool warps_multiply_fp8(const DeviceInfo& device) {
  return device.sm == kAdaSm || device.sm >= 120;
}

}  // namespace foveal::cuda
