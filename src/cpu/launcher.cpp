#include "cpu/launcher.hpp"

#include <algorithm>
#include <span>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "core/workspace.hpp"
#include "cpu/heads.hpp"
#include "cpu/threads.hpp"

namespace foveal::cpu {
namespace {

/// Packed heads take no more workspace than this, unless a single head does.
constexpr size_t kPackedBudgetBytes = size_t{64} << 20;

/// With this many items each, threads finish within a few percent of each other. Fewer blocks are
/// needed than heads, because the last ones are split up.
constexpr i64 kHeadsPerThread = 10;
constexpr i64 kBlocksPerThread = 5;

/// Sequences may turn out short, and then a wave has room for many.
constexpr i64 kRaggedWaveHeadsPerThread = 64;

/// Below this many multiply-adds, waking other threads costs more than it saves.
constexpr double kParallelWork = 1 << 20;

ByteStrides byte_strides(const TensorDesc& tensor) {
  // The stride of an axis of one element is arbitrary, and may not survive being multiplied.
  const auto along = [&](size_t axis) -> i64 {
    return (tensor.shape[axis] > 1 ? tensor.strides[axis] : 1) * size_of(tensor.dtype);
  };
  return {along(0), along(1), along(2), along(3)};
}

Call call_of(const AttentionProblem& problem) {
  return {.dtype = problem.query.dtype,
          .output_dtype = problem.output.dtype,
          .dim = static_cast<int>(problem.query.dim()),
          .value_dim = static_cast<int>(problem.value.dim()),
          .kv_heads = problem.key.heads(),
          .group = problem.query.heads() / problem.key.heads(),
          .queries = static_cast<int>(problem.query.tokens()),
          .scale = scale_of(problem),
          .terms = score_terms_of(problem),
          .query_strides = byte_strides(problem.query),
          .key_strides = byte_strides(problem.key),
          .value_strides = byte_strides(problem.value),
          .output_strides = byte_strides(problem.output)};
}

int threads_for(const AttentionProblem& problem) {
  // A head costs at least a vector's worth of queries and of keys.
  const auto padded = [](int64_t tokens) { return static_cast<double>(tokens + 16); };
  const double work = static_cast<double>(problem.query.batch() * problem.query.heads()) *
                      padded(problem.query.tokens()) * padded(problem.key.tokens()) *
                      static_cast<double>(problem.query.dim() + problem.value.dim());
  return work < kParallelWork ? 1 : usable_threads(problem.cpu_threads);
}

/// A head's place in a wave.
struct WaveHead {
  Head head;
  Geometry geometry;
  std::byte* packed;
  i64 first_item;  ///< Of the stage that is running.
};

/// Takes some heads through every stage together.
class Wave {
 public:
  Wave(const Routines& routines, const Call& call, std::span<WaveHead> heads, int threads,
       std::byte* scratch)
      : routines_(routines), call_(call), heads_(heads), threads_(threads), scratch_(scratch) {}

  void run() const {
    const i64 tiles = number_items([](const Geometry& geometry) { return geometry.key_tiles; });
    const auto for_each_tile = [&](auto routine) {
      parallel_for(threads_, tiles, [&](i64 item, int thread) {
        const WaveHead& head = owner_of(item);
        routine(task(head, thread), static_cast<int>(item - head.first_item));
      });
    };
    if (heads_[0].geometry.needs_statistics && tiles > 0) {
      for_each_tile(routines_.survey);
      parallel_for(threads_, std::ssize(heads_),
                   [&](i64 i, int thread) { routines_.summarise(task(heads_[i], thread)); });
    }
    for_each_tile(routines_.pack);
    attend();
  }

 private:
  void attend() const {
    i64 block_panels = kMaxBlockPanels;
    const auto blocks_of = [&](const Geometry& geometry) {
      return ceil_div(geometry.panels, block_panels);
    };
    i64 blocks = number_items(blocks_of);
    while (threads_ > 1 && block_panels > 1 && blocks < kBlocksPerThread * threads_) {
      block_panels /= 2;
      blocks = number_items(blocks_of);
    }
    // The last block of each thread goes a panel at a time, so that all finish together.
    const i64 split_blocks = threads_ > 1 ? std::min<i64>(threads_, blocks) : 0;
    const i64 whole_blocks = blocks - split_blocks;
    parallel_for(threads_, whole_blocks + split_blocks * block_panels, [&](i64 item, int thread) {
      const bool whole = item < whole_blocks;
      const i64 piece = whole ? 0 : item - whole_blocks;
      const i64 block = whole ? item : whole_blocks + piece / block_panels;
      const WaveHead& head = owner_of(block);
      // Last queries first: under a causal mask they take longest.
      const i64 place = blocks_of(head.geometry) - 1 - (block - head.first_item);
      const i64 panel = place * block_panels + piece % block_panels;
      const i64 panels = std::min(whole ? block_panels : 1, head.geometry.panels - panel);
      if (panels > 0) routines_.attend(task(head, thread), panel, static_cast<int>(panels));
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

  const Routines& routines_;
  const Call& call_;
  std::span<WaveHead> heads_;
  int threads_;
  std::byte* scratch_;
};

/// Many heads go to one thread each, which keeps a head in one core's cache and needs no barrier.
/// Fewer are taken in waves, with all threads on each stage of a wave. The workspace is laid out
/// for heads as long as the tensors allow, and divided among the real ones when they are known.
class CpuLauncher final : public Launcher {
 public:
  CpuLauncher(const AttentionProblem& problem, const Routines& routines)
      : problem_(problem),
        routines_(routines),
        call_(call_of(problem)),
        longest_(routines.geometry(call_, {0, 0, whole_sequence(problem)})),
        threads_(threads_for(problem)) {
    const i64 heads = sequence_count(problem) * call_.kv_heads;
    const auto affordable_heads = static_cast<i64>(
        std::max<size_t>(1, kPackedBudgetBytes / std::max<size_t>(1, longest_.packed_bytes)));
    i64 slots = threads_;
    if (threads_ > 1 && (heads < kHeadsPerThread * threads_ || affordable_heads < threads_)) {
      // Twice the least, since every wave ends with idle threads.
      const i64 wanted_heads = ceil_div(2 * kBlocksPerThread * threads_,
                                        ceil_div<i64>(longest_.panels, kMaxBlockPanels));
      const i64 waves = std::max({i64{1}, heads / wanted_heads, ceil_div(heads, affordable_heads)});
      slots = std::max<i64>(1, ceil_div(heads, waves));
    }
    const bool ragged = sequences_of(problem).ragged();
    wave_heads_ = ragged ? std::max(slots, kRaggedWaveHeadsPerThread * threads_) : slots;
    packed_bytes_ = static_cast<size_t>(slots) * longest_.packed_bytes;
    packed_offset_ = layout_.reserve(packed_bytes_);
    scratch_offset_ = layout_.reserve(static_cast<size_t>(threads_) * longest_.scratch_bytes);
    wave_offset_ = layout_.reserve(static_cast<size_t>(wave_heads_) * sizeof(WaveHead));
  }

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const AttentionBuffers& buffers, void* /*stream*/) const override {
    Call call = call_;
    call.terms = score_terms_of(problem_, buffers.extras);
    if (const auto& mask = problem_.extras.mask;
        mask && !mask->empty() && problem_.extras.mask_summary) {
      call.mask_summary = summary_of(*mask, problem_.mask_block);
      call.mask_summary.data = static_cast<u8*>(const_cast<void*>(buffers.extras.mask_summary));
    }
    call.query = static_cast<const std::byte*>(buffers.query);
    call.key = static_cast<const std::byte*>(buffers.key);
    call.value = static_cast<const std::byte*>(buffers.value);
    call.output = static_cast<std::byte*>(buffers.output);
    call.lse = buffers.lse;
    const Heads heads(sequences_of(problem_, buffers.extras), call.kv_heads);
    auto* packed = WorkspaceLayout::at<std::byte>(buffers.workspace, packed_offset_);
    auto* scratch = WorkspaceLayout::at<std::byte>(buffers.workspace, scratch_offset_);

    if (const auto slot_bytes = bytes_for_a_head_per_thread(heads)) {
      parallel_for(threads_, heads.size(), [&](i64 index, int thread) {
        WaveHead head = place(heads, index, packed + thread * *slot_bytes);
        Wave(routines_, call, {&head, 1}, 1, scratch + thread * longest_.scratch_bytes).run();
      });
      return;
    }
    auto* wave = WorkspaceLayout::at<WaveHead>(buffers.workspace, wave_offset_);
    for (i64 first = 0, count = 0; first < heads.size(); first += count) {
      size_t used_bytes = 0;
      for (count = 0; count < std::min(wave_heads_, heads.size() - first); ++count) {
        wave[count] = place(heads, first + count, packed + used_bytes);
        used_bytes += wave[count].geometry.packed_bytes;
        if (used_bytes > packed_bytes_) break;  // Never the first: there is room for the longest.
      }
      Wave(routines_, call, {wave, static_cast<size_t>(count)}, threads_, scratch).run();
    }
  }

 private:
  [[nodiscard]] WaveHead place(const Heads& heads, i64 index, std::byte* packed) const {
    const Head head = heads[index];
    return {head, heads.ragged() ? routines_.geometry(call_, head) : longest_, packed, 0};
  }

  /// Nothing if the heads are too few or too unequal for that, or too large.
  [[nodiscard]] std::optional<size_t> bytes_for_a_head_per_thread(const Heads& heads) const {
    if (threads_ == 1) return packed_bytes_;
    size_t bytes = longest_.packed_bytes;
    auto work_in_largest_heads = static_cast<double>(heads.size());
    if (heads.ragged()) {
      bytes = 0;
      double total = 0;
      double largest = 1;
      for (i64 index = 0; index < heads.size(); index += call_.kv_heads) {
        const Geometry geometry = routines_.geometry(call_, heads[index]);
        const double work = static_cast<double>(geometry.panels + 1) * (geometry.key_tiles + 1);
        bytes = std::max(bytes, geometry.packed_bytes);
        largest = std::max(largest, work);
        total += work;
      }
      work_in_largest_heads = static_cast<double>(call_.kv_heads) * total / largest;
    }
    const bool balanced = work_in_largest_heads >= static_cast<double>(kHeadsPerThread * threads_);
    return balanced && bytes * threads_ <= packed_bytes_ ? std::optional(bytes) : std::nullopt;
  }

  AttentionProblem problem_;
  Routines routines_;
  Call call_;
  Geometry longest_;
  int threads_;
  i64 wave_heads_ = 1;
  size_t packed_bytes_ = 0;
  WorkspaceLayout layout_;
  size_t packed_offset_ = 0;
  size_t scratch_offset_ = 0;
  size_t wave_offset_ = 0;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const AttentionProblem& problem, const Routines& routines) {
  return std::make_unique<CpuLauncher>(problem, routines);
}

}  // namespace foveal::cpu
