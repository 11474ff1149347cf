#include "cpu/waves.hpp"

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"

namespace foveal::cpu {
namespace {

/// Packed heads take no more workspace than this, unless a single head does.
constexpr size_t kPackedBudgetBytes = size_t{64} << 20;

/// Sequences may turn out short, and then a wave has room for many.
constexpr i64 kRaggedWaveHeadsPerThread = 64;

/// Below this many multiply-adds, waking other threads costs more than it saves.
constexpr double kParallelWork = 1 << 20;

int threads_for(const AttentionProblem& problem) {
  // A head costs at least a vector's worth of queries and of keys.
  const auto padded = [](int64_t tokens) { return static_cast<double>(tokens + 16); };
  const double work = static_cast<double>(problem.query.batch() * problem.query.heads()) *
                      padded(problem.query.tokens()) * padded(row_keys(problem)) *
                      static_cast<double>(problem.query.dim() + channels_of(problem.value));
  return work < kParallelWork ? 1 : usable_threads(problem.cpu_threads);
}

Head longest_head(const AttentionProblem& problem, const Call& call, Shapes shapes) {
  Sequences sequences = sequences_of(problem);
  if (shapes == Shapes::up_to_given) {
    sequences.band.left = sequences.band.right = Band::kUnbounded;
  } else if (!sequences.ragged()) {
    return Heads(sequences, call)[0];
  }
  const int longest_lead = call.stored_key.present ? StoredHead::kTileKeys - 1 : 0;
  return with_lead({0, 0, sequences.of_lengths(sequences.queries, sequences.keys)}, longest_lead);
}

/// The heads that are packed at once: at most 4 * kBlocksPerThread for each thread, and no more
/// than the budget allows or the call has, but always one.
i64 slots_for(i64 heads, const Geometry& longest, int threads, bool ordered) {
  const auto affordable_heads = static_cast<i64>(
      std::max<size_t>(1, kPackedBudgetBytes / std::max<size_t>(1, longest.packed_bytes)));
  if (threads == 1 ||
      (!ordered && heads >= kHeadsPerThread * threads && affordable_heads >= threads))
    return threads;
  // Twice the least, since every wave ends with idle threads.
  const i64 wanted_heads =
      ceil_div(2 * kBlocksPerThread * threads, std::max<i64>(1, blocks_of(longest)));
  const i64 waves = std::max({i64{1}, heads / wanted_heads, ceil_div(heads, affordable_heads)});
  return std::max<i64>(1, ceil_div(heads, waves));
}

}  // namespace

WaveSchedule::WaveSchedule(const AttentionProblem& problem, const Call& call,
                           GeometryOf geometry_of, bool ordered, Shapes shapes,
                           WorkspaceLayout& layout)
    : geometry_of_(geometry_of),
      longest_(geometry_of(call, longest_head(problem, call, shapes))),
      threads_(threads_for(problem)),
      ordered_(ordered) {
  const i64 heads = sequence_count(problem) * call.kv_heads;
  const size_t head_bytes = longest_.packed_bytes;
  i64 slots = 1;
  if (shapes == Shapes::as_given) {
    slots = slots_for(heads, longest_, threads_, ordered);
  } else if (threads_ > 1) {
    slots = std::clamp<i64>(heads, 1, 4 * kBlocksPerThread * threads_);
  }
  const bool ragged = sequences_of(problem).ragged();
  wave_heads_ = ragged ? std::max(slots, kRaggedWaveHeadsPerThread * threads_) : slots;
  packed_bytes_ = std::min<size_t>(slots * head_bytes, std::max(head_bytes, kPackedBudgetBytes));
  packed_ = layout.reserve_for<std::byte>(packed_bytes_);
  scratch_ = layout.reserve_for<std::byte>(static_cast<size_t>(threads_) * longest_.scratch_bytes);
  wave_ = layout.reserve_for<WaveHead>(static_cast<size_t>(wave_heads_));
}

WaveHead WaveSchedule::place(const Call& call, const Heads& heads, i64 index,
                             std::byte* packed) const {
  const Head head = heads[index];
  return {head, heads.ragged() ? geometry_of_(call, head) : longest_, packed, 0};
}

std::span<WaveHead> WaveSchedule::next_wave(const Call& call, const Heads& heads, i64 first,
                                            void* workspace) const {
  WaveHead* wave = wave_.in(workspace);
  i64 count = 0;
  for (size_t used_bytes = 0; count < std::min(wave_heads_, heads.size() - first); ++count) {
    wave[count] = place(call, heads, first + count, packed_.in(workspace) + used_bytes);
    used_bytes += wave[count].geometry.packed_bytes;
    if (used_bytes > packed_bytes_) break;  // Never the first: there is room for the longest.
  }
  return {wave, static_cast<size_t>(count)};
}

std::optional<size_t> WaveSchedule::bytes_for_a_head_per_thread(const Call& call,
                                                                const Heads& heads) const {
  if (threads_ == 1) return packed_bytes_;
  if (ordered_) return std::nullopt;
  size_t bytes = longest_.packed_bytes;
  auto work_in_largest_heads = static_cast<double>(heads.size());
  if (heads.ragged()) {
    bytes = 0;
    double total = 0;
    double largest = 1;
    for (i64 index = 0; index < heads.size(); index += call.kv_heads) {
      const Geometry geometry = geometry_of_(call, heads[index]);
      const double work = static_cast<double>(geometry.panels + 1) * (geometry.key_tiles + 1);
      bytes = std::max(bytes, geometry.packed_bytes);
      largest = std::max(largest, work);
      total += work;
    }
    work_in_largest_heads = static_cast<double>(call.kv_heads) * total / largest;
  }
  const bool balanced = work_in_largest_heads >= static_cast<double>(kHeadsPerThread * threads_);
  return balanced && bytes * threads_ <= packed_bytes_ ? std::optional(bytes) : std::nullopt;
}

}  // namespace foveal::cpu
