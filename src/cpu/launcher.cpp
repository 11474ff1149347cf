#include "cpu/launcher.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "core/workspace.hpp"
#include "cpu/threads.hpp"

namespace foveal::cpu {
namespace {

/// Packed heads take no more workspace than this, unless a single head does.
constexpr size_t kPackedBudgetBytes = size_t{64} << 20;

/// With this many items each, threads finish within a few percent of each other. Fewer blocks are
/// needed than heads, because the last ones are split up.
constexpr i64 kHeadsPerThread = 10;
constexpr i64 kBlocksPerThread = 5;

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
          .dim = static_cast<int>(problem.query.dim()),
          .value_dim = static_cast<int>(problem.value.dim()),
          .kv_heads = problem.key.heads(),
          .group = problem.query.heads() / problem.key.heads(),
          .mask = mask_of(problem),
          .scale = scale_of(problem),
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

/// Many K/V heads go to one thread each, which keeps a head in one core's cache and needs no
/// barrier. Fewer are taken in waves, with all threads on each stage of a wave.
class CpuLauncher final : public Launcher {
 public:
  CpuLauncher(const AttentionProblem& problem, const Routines& routines)
      : routines_(routines),
        call_(call_of(problem)),
        geometry_(routines.geometry(call_)),
        heads_(problem.key.batch() * problem.key.heads()),
        threads_(threads_for(problem)) {
    const auto affordable_heads = static_cast<i64>(
        std::max<size_t>(1, kPackedBudgetBytes / std::max<size_t>(1, geometry_.packed_bytes)));
    head_per_thread_ =
        threads_ == 1 || (heads_ >= kHeadsPerThread * threads_ && affordable_heads >= threads_);
    if (!head_per_thread_) {
      // Twice the least, since every wave ends with idle threads.
      const i64 wanted_blocks = kBlocksPerThread * threads_;
      const i64 wanted_heads = ceil_div(2 * wanted_blocks, blocks());
      const i64 waves = std::max(heads_ / wanted_heads, ceil_div(heads_, affordable_heads));
      wave_heads_ = ceil_div(heads_, waves);
      while (block_panels_ > 1 && wave_heads_ * blocks() < wanted_blocks) block_panels_ /= 2;
    }
    const auto slots = static_cast<size_t>(head_per_thread_ ? threads_ : wave_heads_);
    packed_offset_ = layout_.reserve(slots * geometry_.packed_bytes);
    scratch_offset_ = layout_.reserve(static_cast<size_t>(threads_) * geometry_.scratch_bytes);
  }

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const AttentionBuffers& buffers, void* /*stream*/) const override {
    Call call = call_;
    call.query = static_cast<const std::byte*>(buffers.query);
    call.key = static_cast<const std::byte*>(buffers.key);
    call.value = static_cast<const std::byte*>(buffers.value);
    call.output = static_cast<std::byte*>(buffers.output);
    call.lse = buffers.lse;
    auto* packed = WorkspaceLayout::at<std::byte>(buffers.workspace, packed_offset_);
    auto* scratch = WorkspaceLayout::at<std::byte>(buffers.workspace, scratch_offset_);

    if (head_per_thread_) {
      parallel_for(threads_, heads_, [&](i64 head, int thread) {
        run_wave({call, head, packed + thread * geometry_.packed_bytes,
                  scratch + thread * geometry_.scratch_bytes},
                 1, 1);
      });
      return;
    }
    for (i64 head = 0; head < heads_; head += wave_heads_) {
      run_wave({call, head, packed, scratch}, std::min(wave_heads_, heads_ - head), threads_);
    }
  }

 private:
  [[nodiscard]] i64 blocks() const { return ceil_div<i64>(geometry_.panels, block_panels_); }

  /// Takes `heads` heads, from `first` on, through every stage.
  void run_wave(const HeadTask& first, i64 heads, int threads) const {
    const auto task = [&](i64 slot, int thread) {
      return HeadTask{first.call, first.head + slot, first.packed + slot * geometry_.packed_bytes,
                      first.scratch + thread * geometry_.scratch_bytes};
    };
    const int tiles = geometry_.key_tiles;
    const auto for_each_tile = [&](auto routine) {
      parallel_for(threads, heads * tiles, [&](i64 item, int thread) {
        routine(task(item / tiles, thread), static_cast<int>(item % tiles));
      });
    };
    if (geometry_.needs_statistics && tiles > 0) {
      for_each_tile(routines_.survey);
      parallel_for(threads, heads,
                   [&](i64 slot, int thread) { routines_.summarise(task(slot, thread)); });
    }
    for_each_tile(routines_.pack);

    // The last block of each thread goes a panel at a time, so that all finish together.
    const i64 split_blocks = threads > 1 ? std::min<i64>(threads, heads * blocks()) : 0;
    const i64 whole_blocks = heads * blocks() - split_blocks;
    parallel_for(threads, whole_blocks + split_blocks * block_panels_, [&](i64 item, int thread) {
      const bool whole = item < whole_blocks;
      const i64 piece = whole ? 0 : item - whole_blocks;
      const i64 block = whole ? item : whole_blocks + piece / block_panels_;
      // Last queries first: under a causal mask they take longest.
      const i64 panel = (blocks() - 1 - block % blocks()) * block_panels_ + piece % block_panels_;
      const i64 panels = std::min<i64>(whole ? block_panels_ : 1, geometry_.panels - panel);
      if (panels <= 0) return;
      routines_.attend(task(block / blocks(), thread), panel, static_cast<int>(panels));
    });
  }

  Routines routines_;
  Call call_;
  Geometry geometry_;
  i64 heads_;
  int threads_;
  bool head_per_thread_ = false;
  i64 wave_heads_ = 1;
  int block_panels_ = kMaxBlockPanels;
  WorkspaceLayout layout_;
  size_t packed_offset_ = 0;
  size_t scratch_offset_ = 0;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const AttentionProblem& problem, const Routines& routines) {
  return std::make_unique<CpuLauncher>(problem, routines);
}

}  // namespace foveal::cpu
