#include "cpu/backward_launcher.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/features.hpp"
#include "core/text.hpp"
#include "cpu/call.hpp"
#include "cpu/turn.hpp"
#include "cpu/waves.hpp"

namespace foveal::cpu {
namespace {

Call backward_call_of(const BackwardProblem& problem, const BackwardBuffers& buffers = {}) {
  Call call = call_of(problem.forward, buffers.forward);
  call.gradients = {.dtype = problem.query_gradient.dtype,
                    .output_dtype = problem.output_gradient.dtype,
                    .query_strides = byte_strides(problem.query_gradient),
                    .key_strides = byte_strides(problem.key_gradient),
                    .value_strides = byte_strides(problem.value_gradient),
                    .output_strides = byte_strides(problem.output_gradient),
                    .query = static_cast<std::byte*>(buffers.query_gradient),
                    .key = static_cast<std::byte*>(buffers.key_gradient),
                    .value = static_cast<std::byte*>(buffers.value_gradient),
                    .output = static_cast<const std::byte*>(buffers.output_gradient),
                    .lse = problem.optional.lse ? buffers.optional.lse : nullptr,
                    .mask = view_if_any(problem.optional.mask, buffers.optional.mask),
                    .bias = view_if_any(problem.optional.bias, buffers.optional.bias),
                    .score_amax = buffers.optional.score_amax,
                    .merged = problem.merged};
  return call;
}

/// Whether two heads may add to one element of the mask's or the bias's gradient.
bool heads_share_sums(const BackwardProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  const auto shared = [&](const std::optional<TensorDesc>& sums) {
    if (!sums) return false;
    const bool packed = forward.extras.query_offsets.has_value();
    return sums->batch() < forward.query.batch() || sums->heads() < forward.key.heads() ||
           (packed && sums->tokens() == 1 && sums->dim() == 1);
  };
  return shared(problem.optional.mask) || shared(problem.optional.bias);
}

void clear_sums(const std::optional<TensorDesc>& tensor, float* sums, int threads) {
  if (!tensor) return;
  constexpr i64 kRun = 1 << 16;
  const i64 count = tensor->batch() * tensor->heads() * tensor->tokens() * tensor->dim();
  parallel_for(threads, ceil_div(count, kRun), [&](i64 run, int /*thread*/) {
    std::fill_n(sums + run * kRun, std::min(kRun, count - run * kRun), 0.0F);
  });
}

void clear_keys(const Call& call, i64 batch, i64 kv_head, int begin, int end) {
  const Gradients& gradients = call.gradients;
  const int bytes = size_of(gradients.dtype);
  const auto clear = [&](std::byte* tensor, const ByteStrides& strides, int dim) {
    const int run = strides.element == bytes ? dim : 1;
    for (int key = begin; key < end; ++key) {
      std::byte* row =
          tensor + (batch * strides.batch + kv_head * strides.head + key * strides.token);
      for (int d = 0; d < dim; d += run)
        std::memset(row + d * strides.element, 0, static_cast<size_t>(run) * bytes);
    }
  };
  clear(gradients.key, gradients.key_strides, call.dim);
  clear(gradients.value, gradients.value_strides, call.value_dim);
}

/// The keys that lie before, between and after those of the sequences.
void clear_keys_out_of_reach(const Call& call, const Sequences& sequences, int threads) {
  if (!sequences.ragged() && sequences.at(0).mask.keys == sequences.keys) return;
  parallel_for(threads, call.kv_heads, [&](i64 kv_head, int /*thread*/) {
    int end = 0;
    for (i64 index = 0; index < sequences.count; ++index) {
      const Sequence sequence = sequences.at(index);
      clear_keys(call, sequence.batch, kv_head, sequences.packed() ? end : 0, sequence.first_key);
      end = sequence.first_key + sequence.mask.keys;
      if (!sequences.packed()) clear_keys(call, sequence.batch, kv_head, end, sequences.keys);
    }
    if (sequences.packed()) clear_keys(call, 0, kv_head, end, sequences.keys);
  });
}

void add_sink_gradients(const Call& call, const Sequences& sequences, const ElementView& sums) {
  const i64 heads = call.kv_heads * call.group;
  for (i64 index = 0; index < sequences.count; ++index) {
    const Sequence sequence = sequences.at(index);
    for (i64 head = 0; head < heads; ++head) {
      const float* terms = call.gradients.sink_terms +
                           ((sequence.batch * heads + head) * call.queries + sequence.first_query);
      const double sum = std::accumulate(terms, terms + sequence.mask.queries, 0.0);
      *reinterpret_cast<float*>(sums.at(0, 0, index, head)) += static_cast<float>(sum);
    }
  }
}

/// See kUnusableLse.
void check_merged_rows(const BackwardProblem& problem, const BackwardBuffers& buffers) {
  const TensorDesc& shape = problem.output_gradient;
  const ElementView gradient = element_view(shape, buffers.output_gradient);
  for (i64 row = 0; row < shape.batch() * shape.heads() * shape.tokens(); ++row) {
    const float lse = buffers.forward.lse[row];
    if (!is_unusable_lse(lse)) continue;
    const i64 query = row % shape.tokens(), head = row / shape.tokens() % shape.heads();
    const i64 batch = row / shape.tokens() / shape.heads();
    bool has_gradient = problem.optional.lse && buffers.optional.lse[row] != 0;
    for (i64 channel = 0; channel < shape.dim(); ++channel)
      has_gradient |= gradient.number(batch, head, query, channel) != 0;
    if (!has_gradient) continue;
    fail(ErrorCode::invalid_argument, "attention_backward: query ", query, " of head ", head,
         " of batch item ", batch, " has a log-sum-exp of ", lse,
         ", which is too coarse to give these keys' share of a merged result. Hide keys with a "
         "boolean mask or -inf, or give that row a gradient of 0.");
  }
}

class CpuBackwardLauncher final : public BackwardLauncher {
 public:
  CpuBackwardLauncher(const BackwardProblem& problem, const BackwardRoutines& routines,
                      Shapes shapes)
      : problem_(problem),
        routines_(routines),
        heads_share_sums_(heads_share_sums(problem)),
        schedule_(problem.forward, backward_call_of(problem), routines.geometry, heads_share_sums_,
                  shapes, layout_) {
    const TensorDesc& query = problem.forward.query;
    // Each packed sequence, and each run of spare queries, may end in a short block.
    const i64 blocks =
        query.batch() * blocks_of(schedule_.longest()) + sequence_count(problem.forward) + 2;
    progress_ = layout_.reserve_for<std::atomic<int>>(blocks * problem.forward.key.heads());
    if (problem.optional.sinks) {
      sink_terms_ = layout_.reserve_for<float>(query.batch() * query.heads() * query.tokens());
    }
  }

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const BackwardBuffers& buffers, void* /*stream*/) const override {
    if (problem_.merged) check_merged_rows(problem_, buffers);
    const auto& wanted = problem_.optional;
    Call call = backward_call_of(problem_, buffers);
    if (wanted.sinks) call.gradients.sink_terms = sink_terms_.in(buffers.workspace);
    const Sequences sequences = sequences_of(problem_.forward, buffers.forward.extras);

    clear_sums(wanted.mask, buffers.optional.mask, schedule_.threads());
    clear_sums(wanted.bias, buffers.optional.bias, schedule_.threads());
    clear_sums(wanted.sinks, buffers.optional.sinks, 1);
    clear_keys_out_of_reach(call, sequences, schedule_.threads());
    schedule_.run(call, Heads(sequences, call), buffers.workspace, [&](const Wave& wave) {
      wave.pack(routines_.packing);
      differentiate(wave, wave.threads() > 1 ? progress_.in(buffers.workspace) : nullptr);
      wave.for_each_tile(routines_.finish);
    });
    if (wanted.sinks) {
      add_sink_gradients(call, sequences, element_view(*wanted.sinks, buffers.optional.sinks));
    }
  }

 private:
  void differentiate(const Wave& wave, std::atomic<int>* progress) const {
    const i64 blocks =
        wave.number_items([](const Geometry& geometry) { return blocks_of(geometry); });
    if (progress != nullptr) std::uninitialized_value_construct_n(progress, blocks);
    parallel_for(wave.threads(), blocks, [&](i64 item, int thread) {
      const WaveHead& head = wave.owner_of(item);
      Turn turn(progress, heads_share_sums_ ? 0 : head.first_item, item);
      // Last queries first: under a causal mask they take longest, and in a window they are ahead.
      const i64 block = blocks_of(head.geometry) - 1 - (item - head.first_item);
      routines_.differentiate(wave.task(head, thread), block, turn);
    });
  }

  BackwardProblem problem_;
  BackwardRoutines routines_;
  bool heads_share_sums_;
  WorkspaceLayout layout_;
  WaveSchedule schedule_;
  WorkspaceLayout::Part<std::atomic<int>> progress_;
  WorkspaceLayout::Part<float> sink_terms_;
};

}  // namespace

std::unique_ptr<BackwardLauncher> make_backward_launcher(const BackwardProblem& problem,
                                                         const BackwardRoutines& routines) {
  return std::make_unique<CpuBackwardLauncher>(problem, routines, Shapes::as_given);
}

size_t workspace_bound(const BackwardProblem& largest, const BackwardRoutines& routines) {
  return CpuBackwardLauncher(largest, routines, Shapes::up_to_given).workspace_bytes();
}

}  // namespace foveal::cpu
