// The launches that look at lengths and masks on the device, for the tiled kernels that follow.
#pragma once

#include <optional>

#include "core/kernel.hpp"
#include "core/workspace.hpp"
#include "cuda/device/survey/params.hpp"
#include "cuda/ops/mask_summary.hpp"

namespace foveal::cuda {

/// What the host knows of a problem's sequences.
struct SequenceBounds {
  bool ragged;
  /// Whether a mask or a bias may hide keys, so that SeenKeys must be found. Tiles then lie on the
  /// tensor's grid, which is also asked for where they would split the runs of dropout, the
  /// tiles of a staged operand, or pages.
  bool with_seen;
  int64_t entries;                   ///< Of the table.
  int end_key;                       ///< No sequence reaches past it.
  std::array<int64_t, kUnits> most;  ///< Units of all sequences, for one head.

  [[nodiscard]] static SequenceBounds of(const AttentionProblem& problem, int block_queries);
  /// No count is less than that of a problem with fewer sequences, queries or keys.
  [[nodiscard]] static SequenceBounds up_to(const AttentionProblem& largest, int block_queries);
};

/// Whether the mask is boolean, and differs between the queries that read one key.
[[nodiscard]] bool has_mask_rows(const AttentionProblem& problem);

[[nodiscard]] Program list_program(int sm);
[[nodiscard]] Program program_of(const SeenConfig& config, int sm);

struct Findings {
  SequenceTable table;
  SeenKeys seen;
  MaskSummary summary;
  Tickets* tickets;
};

class Survey {
 public:
  /// Its parts of the workspace.
  struct Room {
    Room(const AttentionProblem& problem, const SequenceBounds& bounds, WorkspaceLayout& layout);

    WorkspaceLayout::Part<TiledSequence> entries;
    WorkspaceLayout::Part<KeyBits> seen, parts;
    WorkspaceLayout::Part<u8> summary;
    WorkspaceLayout::Part<Tickets> tickets;
  };

  /// The attention kernel has `workers`, which take blocks of so many queries.
  Survey(const AttentionProblem& problem, int block_queries, int workers, const Room& room);

  [[nodiscard]] static std::vector<Program> programs(const AttentionProblem& problem, int sm);

  /// Launches nothing if the host knows it all. The device's context must be current.
  [[nodiscard]] Findings launch(const AttentionProblem& problem, const AttentionBuffers& buffers,
                                LaunchQueue& queue) const;

 private:
  Findings findings_{};  ///< Without addresses.
  Tiling tiling_{};
  int block_units_, workers_;
  int group_size_ = 1, splits_ = 1, seen_tiles_ = 0;  ///< As in SeenParams.
  unsigned seen_blocks_ = 0;
  std::optional<Function> list_, find_seen_, join_seen_;
  std::optional<MaskSummarizer> summarizer_;
  Room room_;
};

}  // namespace foveal::cuda
