// How the heads of a call, in either pass, are divided among threads.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/workspace.hpp"
#include "cpu/heads.hpp"
#include "cpu/threads.hpp"

namespace foveal::cpu {

/// With this many items each, threads finish within a few percent of each other. Fewer blocks are
/// needed than heads, because the last ones are split up.
inline constexpr i64 kHeadsPerThread = 10;
inline constexpr i64 kBlocksPerThread = 5;

[[nodiscard]] inline i64 blocks_of(const Geometry& geometry, i64 block_panels = kMaxBlockPanels) {
  return ceil_div(geometry.panels, block_panels);
}

/// A head's place in a wave.
struct WaveHead {
  Head head;
  Geometry geometry;
  std::byte* packed;
  i64 first_item;  ///< Of the stage that is running.
};

/// Some heads that go through every stage together.
class Wave {
 public:
  Wave(const Call& call, std::span<WaveHead> heads, int threads, std::byte* scratch)
      : call_(call), heads_(heads), threads_(threads), scratch_(scratch) {}

  [[nodiscard]] int threads() const { return threads_; }

  void pack(const Packing& stages) const {
    if (heads_[0].geometry.needs_statistics && number_tiles() > 0) {
      for_each_tile(stages.survey);
      parallel_for(threads_, std::ssize(heads_),
                   [&](i64 i, int thread) { stages.summarise(task(heads_[i], thread)); });
    }
    for_each_tile(stages.pack);
  }

  void for_each_tile(void (*routine)(const HeadTask&, int tile)) const {
    parallel_for(threads_, number_tiles(), [&](i64 item, int thread) {
      const WaveHead& head = owner_of(item);
      routine(task(head, thread), static_cast<int>(item - head.first_item));
    });
  }

  /// Counts a stage's items through all heads, and returns their number.
  template <class ItemsOf>
  [[nodiscard]] i64 number_items(const ItemsOf& items_of) const {
    i64 items = 0;
    for (WaveHead& head : heads_) {
      head.first_item = items;
      items += items_of(head.geometry);
    }
    return items;
  }

  [[nodiscard]] const WaveHead& owner_of(i64 item) const {
    return *(std::ranges::upper_bound(heads_, item, {}, &WaveHead::first_item) - 1);
  }

  [[nodiscard]] HeadTask task(const WaveHead& head, int thread) const {
    return {call_, head.head, head.packed, scratch_ + thread * head.geometry.scratch_bytes};
  }

 private:
  [[nodiscard]] i64 number_tiles() const {
    return number_items([](const Geometry& geometry) { return geometry.key_tiles; });
  }

  const Call& call_;
  std::span<WaveHead> heads_;
  int threads_;
  std::byte* scratch_;
};

/// Whether a workspace is laid out for one problem, or for it and every smaller one.
enum class Shapes { as_given, up_to_given };

/// Many heads go to one thread each, which keeps a head in one core's cache and needs no barrier.
/// Fewer are taken in waves, with all threads on each stage of a wave. The workspace is laid out
/// for heads as long as the tensors allow, and divided among the real ones when they are known.
class WaveSchedule {
 public:
  using GeometryOf = Geometry (*)(const Call&, const Head&);

  /// Heads that are `ordered` never go to a thread each.
  WaveSchedule(const AttentionProblem& problem, const Call& call, GeometryOf geometry_of,
               bool ordered, Shapes shapes, WorkspaceLayout& layout);

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] const Geometry& longest() const { return longest_; }

  /// Calls run_wave(wave) until every head has been in one. Only waves of one thread run at once.
  template <class RunWave>
  void run(const Call& call, const Heads& heads, void* workspace, const RunWave& run_wave) const {
    std::byte* packed = packed_.in(workspace);
    std::byte* scratch = scratch_.in(workspace);
    if (const auto slot_bytes = bytes_for_a_head_per_thread(call, heads)) {
      parallel_for(threads_, heads.size(), [&](i64 index, int thread) {
        WaveHead head = place(call, heads, index, packed + thread * *slot_bytes);
        run_wave(Wave(call, {&head, 1}, 1, scratch + thread * longest_.scratch_bytes));
      });
      return;
    }
    for (i64 first = 0; first < heads.size();) {
      const std::span<WaveHead> wave = next_wave(call, heads, first, workspace);
      run_wave(Wave(call, wave, threads_, scratch));
      first += std::ssize(wave);
    }
  }

 private:
  [[nodiscard]] WaveHead place(const Call& call, const Heads& heads, i64 index,
                               std::byte* packed) const;
  [[nodiscard]] std::span<WaveHead> next_wave(const Call& call, const Heads& heads, i64 first,
                                              void* workspace) const;
  /// Nothing if the heads are too few or too unequal for that, or too large.
  [[nodiscard]] std::optional<size_t> bytes_for_a_head_per_thread(const Call& call,
                                                                  const Heads& heads) const;

  GeometryOf geometry_of_;
  Geometry longest_;
  int threads_;
  bool ordered_;
  i64 wave_heads_ = 1;
  size_t packed_bytes_ = 0;
  WorkspaceLayout::Part<std::byte> packed_, scratch_;
  WorkspaceLayout::Part<WaveHead> wave_;
};

}  // namespace foveal::cpu
