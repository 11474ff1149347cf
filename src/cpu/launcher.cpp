#include "cpu/launcher.hpp"

#include <algorithm>

#include "core/features.hpp"
#include "cpu/call.hpp"
#include "cpu/waves.hpp"

namespace foveal::cpu {
namespace {

class CpuLauncher final : public Launcher {
 public:
  CpuLauncher(const AttentionProblem& problem, const Routines& routines, Shapes shapes)
      : problem_(problem),
        routines_(routines),
        schedule_(problem, call_of(problem), routines.geometry, /*ordered=*/false, shapes,
                  layout_) {}

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const AttentionBuffers& buffers, void* /*stream*/) const override {
    const Call call = call_of(problem_, buffers);
    const Heads heads(sequences_of(problem_, buffers.extras), call);
    schedule_.run(call, heads, buffers.workspace, [&](const Wave& wave) {
      wave.pack(routines_.packing);
      problem_.whole_heads ? attend_by_heads(wave) : attend(wave);
    });
  }

 private:
  void attend_by_heads(const Wave& wave) const {
    const i64 heads = wave.number_items([](const Geometry&) { return i64{1}; });
    parallel_for(wave.threads(), heads, [&](i64 item, int thread) {
      const WaveHead& head = wave.owner_of(item);
      for (i64 panel = 0; panel < head.geometry.panels; panel += kMaxBlockPanels) {
        const i64 panels = std::min<i64>(kMaxBlockPanels, head.geometry.panels - panel);
        routines_.attend(wave.task(head, thread), panel, static_cast<int>(panels));
      }
    });
  }

  void attend(const Wave& wave) const {
    const int threads = wave.threads();
    i64 block_panels = kMaxBlockPanels;
    const auto count_blocks = [&](const Geometry& geometry) {
      return blocks_of(geometry, block_panels);
    };
    i64 blocks = wave.number_items(count_blocks);
    while (threads > 1 && block_panels > 1 && blocks < kBlocksPerThread * threads) {
      block_panels /= 2;
      blocks = wave.number_items(count_blocks);
    }
    // The last block of each thread goes a panel at a time, so that all finish together.
    const i64 split_blocks = threads > 1 ? std::min<i64>(threads, blocks) : 0;
    const i64 whole_blocks = blocks - split_blocks;
    parallel_for(threads, whole_blocks + split_blocks * block_panels, [&](i64 item, int thread) {
      const bool whole = item < whole_blocks;
      const i64 piece = whole ? 0 : item - whole_blocks;
      const i64 block = whole ? item : whole_blocks + piece / block_panels;
      const WaveHead& head = wave.owner_of(block);
      // Last queries first: under a causal mask they take longest.
      const i64 place = count_blocks(head.geometry) - 1 - (block - head.first_item);
      const i64 panel = place * block_panels + piece % block_panels;
      const i64 panels = std::min(whole ? block_panels : 1, head.geometry.panels - panel);
      if (panels > 0) routines_.attend(wave.task(head, thread), panel, static_cast<int>(panels));
    });
  }

  AttentionProblem problem_;
  Routines routines_;
  WorkspaceLayout layout_;
  WaveSchedule schedule_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const AttentionProblem& problem, const Routines& routines) {
  return std::make_unique<CpuLauncher>(problem, routines, Shapes::as_given);
}

size_t workspace_bound(const AttentionProblem& largest, const Routines& routines) {
  return CpuLauncher(largest, routines, Shapes::up_to_given).workspace_bytes();
}

}  // namespace foveal::cpu
