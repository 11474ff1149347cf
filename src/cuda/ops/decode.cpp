#include "cuda/ops/decode.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/cache_layout.hpp"
#include "core/decoding.hpp"
#include "core/features.hpp"
#include "core/workspace.hpp"
#include "cuda/device/decode/params.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kMaxTokenStrideBytes = int64_t{1} << 30;

struct Layout {
  DecodeConfig config;
  int resident_blocks;  ///< Of a multiprocessor.
  int stretches, short_stretches;
  int part_rows;
};

/// One block can ask for all that memory delivers, and leaves the fewest parts to join. More of
/// them hide each other's arithmetic and page look-ups, as far as the registers allow.
int wanted_blocks(const DecodeConfig& config, bool looks_up) {
  const CacheConfig& cache = config.cache;
  const int channels = config.keys().padded_dim() + config.values().padded_dim();
  if (config.block_rows() > kStripRows || config.with_terms()) return 2;
  if (cache.keys.codes == DType::int32 && cache.values.codes == DType::int32 && channels <= 256)
    return 3;
  return cache.keys.is_wide() && cache.values.is_wide() && !looks_up && channels >= 256 ? 1 : 2;
}

double all_rows(const AttentionProblem& problem) {
  return static_cast<double>(problem.query.batch() * problem.query.heads() *
                             problem.query.tokens());
}

/// Of one K/V head's line, whatever the lengths.
double most_units(const AttentionProblem& problem, const DecodeConfig& config) {
  const auto heads = static_cast<double>(std::max<int64_t>(1, problem.key.heads()));
  const double blocks = std::floor(all_rows(problem) / heads / config.block_rows()) +
                        static_cast<double>(sequences_of(problem).entries());
  return blocks * (3 + static_cast<double>(row_keys(problem)) / kDecodeTileKeys);
}

/// For so many query rows to a K/V head.
Layout layout_of(const AttentionProblem& problem, const DeviceInfo& device, int64_t rows) {
  const auto& extras = problem.extras;
  DecodeConfig config{.input = problem.query.dtype,
                      .output = problem.output.dtype,
                      .key_dim = static_cast<int>(problem.query.dim()),
                      .value_dim = static_cast<int>(problem.output.dim()),
                      .cache = cache_config_of(problem),
                      .ragged = sequences_of(problem).ragged(),
                      .offsets = extras.query_offsets || extras.key_offsets || extras.key_starts,
                      .mask = extras.mask.has_value(),
                      .bias = extras.bias.has_value(),
                      .alibi = extras.alibi_slopes.has_value(),
                      .softcap = problem.softcap.has_value(),
                      .sinks = extras.sinks.has_value(),
                      .scaled = extras.query_scale || extras.key_scale || extras.value_scale};
  const bool narrow = config.keys().padded_dim() + config.values().padded_dim() <= 320;
  config.strips = rows > kStripRows && narrow ? 2 : 1;
  config.row_warps = static_cast<int>(std::bit_ceil(static_cast<unsigned>(
      clamped(ceil_div<int64_t>(rows, config.warp_rows()), 1, kDecodeWarps))));

  // More bytes on their way than this make memory no faster, and the last tiles later.
  constexpr int kMultiprocessorBytes = 128 << 10, kMaxStages = 4;
  int resident = wanted_blocks(config, config.cache.paged);
  const auto fits = [&] { return blocks_that_fit(device, config.shared_bytes()) >= resident; };
  config.stages = 2;
  while (resident > 1 && !fits()) --resident;
  config.stages = clamped(kMultiprocessorBytes / (resident * config.tile_bytes()), 2, kMaxStages);
  while (config.stages > 1 && !fits()) --config.stages;

  const int64_t heads = std::max<int64_t>(1, problem.key.heads());
  const auto stretches = [&](int blocks) {
    return static_cast<int>(std::max<int64_t>(1, blocks * device.multiprocessors / heads));
  };
  const int few = stretches(std::min(resident, wanted_blocks(config, false)));
  const bool is_short = most_units(problem, config) <= kShortStretchUnits * few;
  return {config, resident, is_short ? few : stretches(resident), few,
          clamped(problem.query.tokens() * problem.query.heads() / heads, 1, config.block_rows())};
}

Layout layout_of(const AttentionProblem& problem, const DeviceInfo& device) {
  return layout_of(problem, device, rows_per_key_head(problem));
}

struct Workspace {
  WorkspaceLayout layout;
  WorkspaceLayout::Part<float> parts;

  Workspace(const AttentionProblem& problem, const Layout& work)
      : parts(layout.reserve_for<float>(size_t{2} * work.stretches * problem.key.heads() *
                                        work.part_rows * (work.config.value_dim + 4))) {}
};

Program program_of(const Layout& layout, int sm) {
  const DecodeConfig& config = layout.config;
  return {
      concat(std::boolalpha,
             "#include \"cuda/device/decode/decode.cuh\"\n"
             "using namespace foveal::cuda;\n"
             "constexpr DecodeConfig kConfig{.input = ",
             spelling_of(config.input), ", .output = ", spelling_of(config.output),
             ", .key_dim = ", config.key_dim, ", .value_dim = ", config.value_dim,
             ", .cache = ", spelling_of(config.cache), ", .ragged = ", config.ragged,
             ", .offsets = ", config.offsets, ", .mask = ", config.mask, ", .bias = ", config.bias,
             ", .alibi = ", config.alibi, ", .softcap = ", config.softcap, ", .sinks = ",
             config.sinks, ", .scaled = ", config.scaled, ", .strips = ", config.strips,
             ", .row_warps = ", config.row_warps, ", .stages = ", config.stages, "};\n",
             entry_point("decode", "DecodeParams", "decode::Decode<kConfig>::run",
                         concat("kDecodeThreads, ", layout.resident_blocks)),
             entry_point("join", "DecodeParams", "decode::join_parts<kConfig>", "kDecodeThreads")),
      concat("sm_", sm), config.shared_bytes()};
}

class DecodeLauncher final : public Launcher {
 public:
  DecodeLauncher(const AttentionProblem& problem, const Layout& layout, const Program& program)
      : problem_(problem),
        workspace_(problem, layout),
        params_{
            .alike = whole_sequence(problem),
            .query = view_of(problem.query),
            .output = view_of(problem.output),
            .key_heads = Divisor(static_cast<int>(problem.key.heads())),
            .group_size = Divisor(static_cast<int>(problem.query.heads() / problem.key.heads())),
            .stretches = layout.stretches,
            .short_stretches = layout.short_stretches,
            .part_rows = layout.part_rows},
        decode_(program, "foveal_decode", problem.query.device.index, kDecodeThreads,
                layout.config.shared_bytes()),
        join_(program, "foveal_join", problem.query.device.index, kDecodeThreads) {}

  [[nodiscard]] size_t workspace_bytes() const override { return workspace_.layout.bytes(); }

  void run(const AttentionBuffers& buffers, void* stream) const override {
    DecodeParams params = params_;
    params.sequences = sequences_of(problem_, buffers.extras);
    params.cache = cache_of(problem_, buffers);
    params.query = at_address(params.query, buffers.query);
    params.output = at_address(params.output, buffers.output);
    params.lse = buffers.lse;
    params.terms = score_terms_of(problem_, buffers.extras);
    params.parts = workspace_.parts.in(buffers.workspace);

    const ContextScope context(problem_.query.device.index);
    LaunchQueue queue{stream};
    const unsigned blocks = params.stretches * params.key_heads.value();
    decode_.launch(blocks, params, queue);
    if (params.stretches > 1) join_.launch(blocks, params, queue);
  }

 private:
  AttentionProblem problem_;
  Workspace workspace_;
  DecodeParams params_;  ///< Without addresses.
  Function decode_, join_;
};

Refusal why_too_large(const AttentionProblem& problem, const DecodeConfig& config) {
  const auto& extras = problem.extras;
  for (const OptionalTensor& tensor : {OptionalTensor(problem.key), OptionalTensor(problem.value),
                                       extras.key_coefficients, extras.value_coefficients}) {
    if (tensor && stride_bytes(*tensor, 2) >= kMaxTokenStrideBytes)
      return refuse("the tokens of k or v are 2^30 bytes apart or more; pass a contiguous copy");
  }
  if (std::max(all_rows(problem), most_units(problem, config)) < kMaxLineUnits) return std::nullopt;
  return refuse("the call has 2^30 rows or tiles of work, or more; split the batch");
}

}  // namespace

Refusal DecodeKernel::why_not(const AttentionProblem& problem, const DeviceInfo& device) const {
  if (auto reason = why_too_old(device, kTuringSm)) return reason;
  if (auto reason = why_not_tuned(problem)) return reason;
  if (auto reason = why_not_decoding(problem)) return reason;
  if (auto reason = why_unaligned("q", problem.query)) return reason;
  if (auto reason = why_unaligned("out", problem.output)) return reason;
  if (auto reason = why_unreadable(problem)) return reason;
  const Layout layout = layout_of(problem, device);
  if (static_cast<size_t>(layout.config.shared_bytes()) > device.shared_memory_bytes)
    return refuse("needs ", layout.config.shared_bytes(), " bytes of shared memory");
  // Its results depend on the whole call, so it is never run a few heads at a time.
  if (const size_t bytes = Workspace(problem, layout).layout.bytes();
      bytes > problem.workspace_limit.value_or(bytes)) {
    return refuse("needs a workspace_limit of ", bytes, " bytes");
  }
  return why_too_large(problem, layout.config);
}

Refusal DecodeKernel::why_slower(const AttentionProblem& problem,
                                 const DeviceInfo& /*device*/) const {
  // The tiled kernels take each query head by itself, 64 queries at a time.
  constexpr int64_t kFewQueries = 16, kManyKeys = 1024;
  const int64_t few_rows = typical_mask(problem).keys >= kManyKeys ? 64 : 32;
  const int64_t group = problem.query.heads() / std::max<int64_t>(1, problem.key.heads());
  return why_too_many_rows(problem, std::max(few_rows, kFewQueries * group));
}

std::unique_ptr<Launcher> DecodeKernel::prepare(const AttentionProblem& problem,
                                                const DeviceInfo& device) const {
  const Layout layout = layout_of(problem, device);
  return std::make_unique<DecodeLauncher>(problem, layout, program_of(layout, device.sm));
}

size_t DecodeKernel::workspace_bound(const AttentionProblem& largest,
                                     const DeviceInfo& device) const {
  if (why_too_old(device, kTuringSm) || why_not_tuned(largest) || why_not_decoding(largest))
    return 0;
  // The layouts, of which those for fewer rows may have more stretches.
  size_t bytes = 0;
  for (int64_t rows = kStripRows;; rows *= 2) {
    const Layout layout = layout_of(largest, device, rows);
    bytes = std::max(bytes, Workspace(largest, layout).layout.bytes());
    if (layout.part_rows < rows) return bytes;
  }
}

std::vector<Program> DecodeKernel::programs(const AttentionProblem& problem,
                                            const DeviceInfo& device) const {
  return {program_of(layout_of(problem, device), device.sm)};
}

std::vector<Program> DecodeKernel::sample_programs(const DeviceInfo& device) {
  std::vector<Program> programs;
  const auto add = [&](int64_t queries, int64_t dim, DType codes, int64_t groups,
                       bool masked = false) {
    TensorDesc query = dense_floats({DeviceKind::cuda, 0}, {1, 32, queries, dim});
    query.dtype = DType::bfloat16;
    TensorDesc key = query;
    key.shape[1] = 8;
    AttentionProblem problem{query, key, key, query};
    put_in_pages(problem, codes, groups);
    if (masked) problem.extras.mask = {.dtype = DType::boolean};
    programs.push_back(program_of(layout_of(problem, device), device.sm));
  };
  add(1, 128, DType::bfloat16, 0);
  add(4, 128, DType::float8_e4m3fn, 1);
  if (device.sm != kHopperSm) return programs;
  add(1, 128, DType::int8, 1);
  add(1, 128, DType::int32, 4);
  add(16, 128, DType::bfloat16, 0, true);
  add(1, 256, DType::float8_e4m3fn, 1);
  return programs;
}

}  // namespace foveal::cuda
