#include "cuda/ops/survey.hpp"

#include <algorithm>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr i64 kSeenBlocks = 4096;  // About as many small ones as a GPU runs at once.

bool varies_along(const std::optional<TensorDesc>& tensor, size_t axis) {
  return tensor && stride_bytes(*tensor, axis) != 0;
}

/// A boolean mask of keys alone is told in full by the keys that are seen.
bool needs_summary(const AttentionProblem& problem) {
  const auto& mask = problem.extras.mask;
  return mask && (mask->dtype != DType::boolean || has_mask_rows(problem));
}

/// Only the scout can load from a cache, and it follows the list.
bool is_listed(const AttentionProblem& problem) {
  return sequences_of(problem).ragged() || needs_cache_loader(problem);
}

SeenConfig seen_config_of(const AttentionProblem& problem) {
  const auto reading = [](const std::optional<TensorDesc>& tensor) {
    if (!tensor) return Reading::never;
    if (!varies_along(tensor, 2)) return Reading::one_row;
    return tensor->dtype == DType::boolean ? Reading::summary_bits : Reading::every_row;
  };
  const auto type = [](const std::optional<TensorDesc>& tensor) {
    return tensor ? tensor->dtype : DType::boolean;
  };
  const auto& extras = problem.extras;
  return {is_listed(problem), reading(extras.mask), reading(extras.bias), type(extras.mask),
          type(extras.bias)};
}

bool reads_every_row(const SeenConfig& config) {
  return config.mask_reading == Reading::every_row || config.bias_reading == Reading::every_row;
}

/// The K/V heads that may see different keys, and the query heads to read for each.
struct SeenHeads {
  int count = 1, group_size = 1;
};

SeenHeads seen_heads_of(const AttentionProblem& problem) {
  if (!varies_along(problem.extras.mask, 1) && !varies_along(problem.extras.bias, 1)) return {};
  return {static_cast<int>(problem.key.heads()),
          static_cast<int>(problem.query.heads() / problem.key.heads())};
}

/// Of the rows that decide which keys of a tile are seen.
int most_splits_of(const AttentionProblem& problem) {
  return ceil_div(static_cast<int>(problem.query.tokens()), 512);
}

/// If `ragged`, the sequences may have any lengths that the tensors have room for.
SequenceBounds bounds_of(const AttentionProblem& problem, int block_queries, bool ragged) {
  const Sequences sequences = sequences_of(problem);
  const Sequence whole = whole_sequence(problem);
  const int keys = ragged ? sequences.keys : whole.mask.keys;
  const auto splits = [&](int run_keys) {
    return ragged ? sequences.key_offsets.present || sequences.key_starts.present ||
                        problem.window_left
                  : whole.first_key % run_keys != 0;
  };
  const bool in_tiles = problem.staged.key || problem.staged.value || problem.extras.page_table;
  const bool needs_grid = (problem.dropout > 0 && splits(DropoutGenerator::kRunKeys)) ||
                          (in_tiles && splits(kTileKeys));
  SequenceBounds bounds{
      .ragged = ragged,
      .with_seen = (problem.extras.mask || problem.extras.bias || needs_grid) && keys > 0,
      .entries = sequences.entries(),
      .end_key = ragged ? keys : whole.first_key + keys};
  auto& [blocks, tiles, spans] = bounds.most;
  const TiledSequence alike = TiledSequence::of(whole, 0, {block_queries, bounds.with_seen});
  blocks = sequences.count * alike.sizes[kBlocks];
  tiles = sequences.count * alike.sizes[kTiles];
  spans = sequences.count * alike.sizes[kSpans];
  if (!bounds.ragged) return bounds;

  // Each sequence may end in a short block, tile and span, and on the grid begin with a short tile.
  const bool share_keys = sequences.key_offsets.present;
  const int64_t with_keys =
      std::min<int64_t>(sequences.count, keys * (share_keys ? 1 : sequences.count));
  tiles = sequences.count * ceil_div(keys, kTileKeys);
  if (sequences.packed()) {
    blocks =
        sequences.queries / block_queries + std::min<int64_t>(bounds.entries, sequences.queries);
  }
  if (share_keys)
    tiles = std::min(tiles, keys / kTileKeys + with_keys * (bounds.with_seen ? 2 : 1));
  spans =
      std::min(with_keys * kMaxSpans, (tiles + with_keys * (kMinSpanTiles - 1)) / kMinSpanTiles);
  return bounds;
}

}  // namespace

SequenceBounds SequenceBounds::of(const AttentionProblem& problem, int block_queries) {
  return bounds_of(problem, block_queries, is_listed(problem));
}

SequenceBounds SequenceBounds::up_to(const AttentionProblem& largest, int block_queries) {
  return bounds_of(largest, block_queries, /*ragged=*/true);
}

bool has_mask_rows(const AttentionProblem& problem) {
  const auto& mask = problem.extras.mask;
  return mask && mask->dtype == DType::boolean &&
         (varies_along(mask, 2) ||
          (varies_along(mask, 1) && problem.query.heads() > problem.key.heads()));
}

Program list_program(int sm) {
  return {concat("#include \"cuda/device/survey/list_sequences.cuh\"\n"
                 "using namespace foveal::cuda;\n",
                 entry_point("list", "ListParams", "list_sequences", "kSurveyThreads")),
          concat("sm_", sm)};
}

Program program_of(const SeenConfig& config, int sm) {
  return {
      concat(
          std::boolalpha,
          "#include \"cuda/device/survey/find_seen.cuh\"\n"
          "using namespace foveal::cuda;\n"
          "constexpr SeenConfig kConfig{.ragged = ",
          config.ragged, ", .mask_reading = Reading(", static_cast<int>(config.mask_reading),
          "), .bias_reading = Reading(", static_cast<int>(config.bias_reading),
          "), .mask = ", spelling_of(config.mask), ", .bias = ", spelling_of(config.bias), "};\n",
          entry_point("find_seen", "SeenParams", "SeenSearch<kConfig>::run", "kSurveyThreads, 2"),
          entry_point("join_seen", "SeenParams", "SeenSearch<kConfig>::join", "kSurveyThreads")),
      concat("sm_", sm)};
}

std::vector<Program> Survey::programs(const AttentionProblem& problem, int sm) {
  const SequenceBounds bounds = SequenceBounds::of(problem, MaskSummary::kTileQueries);
  std::vector<Program> programs;
  if (bounds.ragged) programs.push_back(list_program(sm));
  if (bounds.with_seen) {
    programs.push_back(program_of(seen_config_of(problem), sm));
    if (const auto& mask = problem.extras.mask; mask && needs_summary(problem))
      programs.push_back(mask_summary_program(mask->dtype, sm));
  }
  return programs;
}

Survey::Room::Room(const AttentionProblem& problem, const SequenceBounds& bounds,
                   WorkspaceLayout& layout) {
  if (bounds.ragged || bounds.with_seen) tickets = layout.reserve_for<Tickets>(1);
  if (bounds.ragged) entries = layout.reserve_for<TiledSequence>(bounds.entries + 1);
  if (!bounds.with_seen) return;
  const SeenHeads heads = seen_heads_of(problem);
  const i64 tiles = bounds.most[kTiles] * heads.count;
  seen = layout.reserve_for<KeyBits>(tiles);
  if (reads_every_row(seen_config_of(problem))) {
    // Not the very number of blocks, which may fall as the columns grow.
    const i64 columns = tiles * heads.group_size;
    parts = layout.reserve_for<KeyBits>(
        std::max(columns, std::min(kSeenBlocks, columns * most_splits_of(problem))));
  }
  const auto& extras = problem.extras;
  if (extras.mask && needs_summary(problem) && !extras.mask_summary)
    summary = layout.reserve_for<u8>(summary_of(*extras.mask, problem.mask_block).bytes());
}

Survey::Survey(const AttentionProblem& problem, int block_queries, int workers, const Room& room)
    : block_units_(ceil_div(block_queries, MaskSummary::kTileQueries)),
      workers_(workers),
      room_(room) {
  const SequenceBounds bounds = SequenceBounds::of(problem, block_queries);
  const int device = problem.query.device.index;
  const int sm = device_info(device).sm;
  tiling_ = {block_queries, bounds.with_seen};
  SequenceTable& table = findings_.table;
  table.count = static_cast<int>(bounds.entries);
  table.alike = TiledSequence::of(whole_sequence(problem), 0, tiling_);
  std::ranges::transform(table.alike.sizes, table.alike_sizes,
                         [](int size) { return Divisor(std::max(size, 1)); });

  if (bounds.ragged) list_.emplace(list_program(sm), "foveal_list", device, kSurveyThreads);
  if (!bounds.with_seen) return;

  const auto& extras = problem.extras;
  const SeenHeads heads = seen_heads_of(problem);
  findings_.seen.heads = heads.count;
  group_size_ = heads.group_size;
  seen_tiles_ = static_cast<int>(bounds.most[kTiles] * heads.count);
  seen_blocks_ = seen_tiles_;
  const SeenConfig config = seen_config_of(problem);
  if (reads_every_row(config)) {
    // A key that no query sees takes every row to rule out.
    const i64 columns = std::max<i64>(1, i64{seen_tiles_} * group_size_);
    splits_ = clamped(kSeenBlocks / columns, 1, most_splits_of(problem));
    seen_blocks_ *= group_size_ * splits_;
    join_seen_.emplace(program_of(config, sm), "foveal_join_seen", device, kSurveyThreads);
  }
  // Most blocks end after their first rows, so many blocks are better small.
  const bool many = seen_blocks_ > 2U * device_info(device).multiprocessors;
  find_seen_.emplace(program_of(config, sm), "foveal_find_seen", device,
                     many ? kSurveyThreads / 4 : kSurveyThreads);
  if (!extras.mask || !needs_summary(problem)) return;
  findings_.summary = summary_of(*extras.mask, problem.mask_block);
  if (!extras.mask_summary) summarizer_.emplace(extras.mask->dtype, device);
}

Findings Survey::launch(const AttentionProblem& problem, const AttentionBuffers& buffers,
                        LaunchQueue& queue) const {
  Findings findings = findings_;
  if (!list_ && !find_seen_) return findings;
  findings.tickets = room_.tickets.in(buffers.workspace);
  const auto heads = static_cast<int>(problem.query.heads());
  if (list_) {
    findings.table.entries = room_.entries.in(buffers.workspace);
    list_->launch(1,
                  ListParams{sequences_of(problem, buffers.extras), findings.table, tiling_,
                             findings.tickets, heads, block_units_, workers_},
                  queue);
  }
  if (!find_seen_) return findings;

  const ScoreTerms terms = score_terms_of(problem, buffers.extras);
  if (summarizer_) {
    findings.summary.data = room_.summary.in(buffers.workspace);
    summarizer_->launch(findings.summary, terms.mask, queue);
  } else if (findings.summary.tiles() > 0) {
    findings.summary.data = static_cast<u8*>(const_cast<void*>(buffers.extras.mask_summary));
  }
  findings.seen.bits = room_.seen.in(buffers.workspace);
  if (seen_blocks_ == 0) return findings;
  const SeenParams params{
      findings.table, findings.seen, findings.tickets, findings.summary,
      terms,          group_size_,   splits_,          room_.parts.in(buffers.workspace),
      seen_tiles_};
  find_seen_->launch(seen_blocks_, params, queue);
  if (join_seen_)
    join_seen_->launch(ceil_div(seen_tiles_, kSurveyThreads / KeyBits::kWords), params, queue);
  return findings;
}

}  // namespace foveal::cuda
