// The launches round the main one: the row terms before it, and dQ's rounding after.
#pragma once

#include "cuda/device/codes.cuh"
#include "cuda/device/find_sequence.cuh"
#include "cuda/device/packed_rows.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/tiled/backward/sum_slot.cuh"

namespace foveal::cuda {

template <BackwardConfig Config>
struct Slot {
  i64 number;
  int head;            ///< Counted through the whole batch.
  int quantized_head;  ///< As a Job's.
  int first_query, end_query;
  bool exists;  ///< The host launches as many blocks as ragged sequences could need.

  FOVEAL_DEVICE explicit Slot(const SlotParams& params) {
    const Divisor heads = params.output.heads;
    const int own_head = int(blockIdx.x) % heads, block = int(blockIdx.x) / heads;
    const int entry = find_sequence<Config.call.ragged>(params.table, kBlocks, block);
    const TiledSequence& sequence = params.table.at<Config.call.ragged>(entry);
    const int tile = block - sequence.before[kBlocks];
    number = sequence.first(kBlocks, heads.value(), own_head) + tile;
    head = sequence.batch * heads.value() + own_head;
    quantized_head = entry * (heads.value() / params.group_size) + own_head / params.group_size;
    first_query = sequence.first_query + tile * Config.tile_queries();
    end_query = sequence.band.queries;
    exists = entry < params.table.count;
  }
};

/// Eight adjacent channels of a tensor of any type.
template <DType Type>
using Eight = Select<Type == DType::float32, Vector<float, 8>,
                     Select<bytes_of(Type) == 1, Float8s<Type, 8>, Channels<Type, 8>>>;

/// Fills a slot's arrays. Each row is a run of lanes, with eight channels to a lane.
template <BackwardConfig Config>
class SlotStart {
 public:
  static FOVEAL_DEVICE void run(const SlotParams& params) {
    ptx::take_place_in_queue();
    constexpr int kWarps = kBackwardConsumerThreads / 32;
    if (Config.deterministic && blockIdx.x == 0 && threadIdx.x == 0)
      params.slots.turns[params.slots.count * kWarps] = 0;
    const Slot<Config> slot(params);
    if (!slot.exists) return;
    if (Config.deterministic && threadIdx.x < kWarps)
      params.slots.turns[slot.number * kWarps + threadIdx.x] = 0;
    SlotStart(params, slot).fill();
  }

 private:
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kLanes = kCall.tile_dim() / 8;
  static constexpr int kRowsAtOnce = kBackwardConsumerThreads / kLanes;
  static constexpr int kPasses = kQueries / kRowsAtOnce;

  FOVEAL_DEVICE SlotStart(const SlotParams& params, const Slot<Config>& slot)
      : params_(params), slot_(slot) {}

  static FOVEAL_DEVICE int channel() { return threadIdx.x % kLanes * 8; }
  /// For FP8 sums, a thread's rows make one word of each transposed channel.
  static FOVEAL_DEVICE int first_position() { return threadIdx.x / kLanes * kPasses; }
  static FOVEAL_DEVICE int row_in(int pass) {
    const int position = first_position() + pass;
    if constexpr (Config.fp8_sums) return position / 16 * 16 + operand_key(position % 16);
    return threadIdx.x / kLanes + pass * kRowsAtOnce;
  }

  static FOVEAL_DEVICE float sum_over_row(float x) {
    return reduce_lanes<kLanes>(x, [](float a, float b) { return a + b; });
  }

  template <class Left, class Right>
  static FOVEAL_DEVICE float dot(const Left& left, const Right& right) {
    float sum = 0;
    FOVEAL_UNROLL
    for (int c = 0; c < 8; ++c) sum = fmaf(left[c], right[c], sum);
    return sum_over_row(sum);
  }

  /// Rows and channels past the end are zero.
  template <DType Type>
  FOVEAL_DEVICE Eight<Type> fetch(const TensorView& tensor, int dim, int row) const {
    const int query = slot_.first_query + row;
    if (query >= slot_.end_query || channel() >= dim) return {};
    return load<Eight<Type>>(tensor.head_start(slot_.head) + query * tensor.token_stride_bytes +
                             bytes_of(Type) * channel());
  }

  FOVEAL_DEVICE SumSlot<Config> sums() const { return {params_.slots, slot_.number}; }

  FOVEAL_DEVICE float& row_term(RowTerm kind, int row) const {
    return params_.slots.row_terms[(slot_.number * Config.row_terms() + kind) * kQueries + row];
  }

  FOVEAL_DEVICE void fill() const {
    Eight<kCall.output> outputs[kPasses];
    Eight<Config.output_gradient> gradients[kPasses];
    Eight<kCall.input> queries[kPasses];
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = row_in(pass);
      outputs[pass] = fetch<kCall.output>(params_.output, kCall.value_dim, row);
      gradients[pass] =
          fetch<Config.output_gradient>(params_.output_gradient, kCall.value_dim, row);
      if constexpr (Config.with_codes())
        queries[pass] = fetch<kCall.input>(params_.query, kCall.key_dim, row);
    }
    sums().clear();
    if constexpr (Config.fp8_sums) {
      const i64 slot = slot_.number * Config.copy_bytes();
      const SlotArrays& slots = params_.slots;
      store_transposed<kQueries>(slots.copied_queries + slot, channel(), first_position(), queries);
      store_transposed<kQueries>(slots.copied_gradients + slot, channel(), first_position(),
                                 gradients);
    }

    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = row_in(pass);
      const bool writes = channel() == 8 * pass;
      // The row term must be of the very dO that meets V, or rows of dS would not sum to zero.
      const Eight<Config.element()> gradient = as_operand(gradients[pass], row);
      const float term = dot(outputs[pass], gradient);
      float size = 0;
      if constexpr (kCall.with_terms() || Config.short_sums) {
        FOVEAL_UNROLL
        for (int c = 0; c < 8; ++c) size += fabsf(gradient[c]);
        size = sum_over_row(size);
      }
      float shift = 0;
      if constexpr (kCall.int8_scores) shift = quantize(queries[pass], row, writes);
      if constexpr (kCall.fp8_scores) {
        store(codes_at(row), queries[pass]);
        store(codes_at(row) + kQueryTileElements, gradients[pass]);
        copy_wide(params_.slots.copied_queries, queries[pass], row);
      }
      if (writes) write_terms(row, term, shift, size);
    }
  }

  FOVEAL_DEVICE u8* codes_at(int row) const {
    return params_.slots.query_codes + slot_.number * Config.code_bytes() +
           paneled<kQueries, kCall.tile_dim()>(row, channel());
  }

  template <class Numbers>
  FOVEAL_DEVICE Eight<Config.element()> copy_wide(u8* slots, const Numbers& numbers,
                                                  int row) const {
    const auto wide = as_channels<Config.element(), 8>(numbers);
    if constexpr (!Config.fp8_sums) {
      store(slots + slot_.number * Config.copy_bytes() +
                paneled<kQueries, 2 * kCall.tile_dim()>(row, 2 * channel()),
            wide);
    }
    return wide;
  }

  FOVEAL_DEVICE Eight<Config.element()> as_operand(const Eight<Config.output_gradient>& gradient,
                                                   int row) const {
    if constexpr (Config.copies_gradient()) {
      return copy_wide(params_.slots.copied_gradients, gradient, row);
    } else {
      return gradient;
    }
  }

  /// As Int8Scores does. Returns what the loop's scores will lack, in natural units.
  FOVEAL_DEVICE float quantize(const Eight<kCall.input>& query, int row, bool writes) const {
    const ScoreScale scale = params_.scale;
    const auto mixed = Mixed<8>::of(query, {});
    const QueryQuantum quantum(reduce_lanes<kLanes>(mixed.reach(), ptx::max_or_nan), scale.sign,
                               scale.log2);
    store(codes_at(row), mixed.int8_codes(quantum.inverse));

    const EarlyScale early(scale.whole);
    auto mean = load<Vector<float, 8>>(params_.key_means +
                                       i64(slot_.quantized_head) * kCall.tile_dim() + channel());
    FOVEAL_UNROLL
    for (float& x : mean.items) x *= early.first;
    const float shift = dot(query, mean) * early.last;
    if (writes) row_term(kStepLog2, row) = quantum.step_log2;
    if (writes && kCall.softcap) row_term(kShiftLog2, row) = shift * kLog2E;
    return kCall.softcap ? 0 : shift;
  }

  /// A row that sees no key, or does not exist, gets a log-sum-exp of +inf, and so weights of 0.
  FOVEAL_DEVICE void write_terms(int row, float term, float shift, float gradient_size) const {
    const int query = slot_.first_query + row;
    float lse = -infinity(), of_lse = 0;
    if (query < slot_.end_query) {
      const i64 index = i64(slot_.head) * params_.queries + query;
      const Divisor heads = params_.output.heads;
      const ElementView& lse_gradient = params_.lse_gradient;
      lse = params_.lse[index];
      if (lse_gradient.present)
        term -= of_lse =
            load<float>(lse_gradient.at(0, slot_.head / heads, slot_.head % heads, query));
      if (lse == -infinity()) term = 0;
      constexpr float kCoarseLse = 0x1p14F;  // From here on, its rounding moves weights by 0.1%.
      const bool huge = is_finite(lse) && fabsf(lse) >= kCoarseLse;
      if (kCall.with_terms() && params_.coarse && huge && (gradient_size != 0 || term != 0))
        *params_.coarse = 1;
      if (params_.plain_row_terms) params_.plain_row_terms[index] = term;
    }
    row_term(kLseLog2, row) = lse == -infinity() ? infinity() : __fmul_rz(lse - shift, kLog2E);
    row_term(kGradientMean, row) = term;
    if constexpr (kCall.dropout) row_term(Config.lse_gradient_term(), row) = of_lse;
    if constexpr (Config.short_sums) {  // The weights of a row sum to at most 1.
      const HeadReach reach = params_.reaches[slot_.quantized_head];
      sums().set_bound(
          row, reach.keys * fmaf(params_.dropout_gain * gradient_size, reach.values, fabsf(term)));
    }
  }

  const SlotParams& params_;
  const Slot<Config>& slot_;
};

/// A consumer thread's fragment of dQ, whose rows are queries.
template <BackwardConfig Config>
FOVEAL_DEVICE void write_query_rows(const TensorView& gradient, const Slot<Config>& slot,
                                    const float (&elements)[32]) {
  PackedRows<Config.gradient, 32> rows;
  rows.pack(elements);
  constexpr int kDim = Config.call.key_dim;
  constexpr bool kSideBySide = Config.tile_queries() == 64;
  const bool second = threadIdx.x >= kWarpgroupThreads;
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int query = slot.first_query + (second && !kSideBySide ? 64 : 0) + row_in_warpgroup(row);
    u8* token = gradient.head_start(slot.head) + query * gradient.token_stride_bytes;
    const bool exists = query < slot.end_query;
    if (second && kSideBySide) {
      rows.template write<larger(kDim - 64, 0)>(row, token + 64 * bytes_of(Config.gradient), exists,
                                                false);
    } else {
      rows.template write<smaller(kDim, 64)>(row, token, exists, false);
    }
  }
}

/// The same for a wide head: two fragments whose rows are channels.
template <BackwardConfig Config>
FOVEAL_DEVICE void write_query_columns(const TensorView& gradient, const Slot<Config>& slot,
                                       const float (&elements)[32]) {
  u8* head = gradient.head_start(slot.head);
  FOVEAL_UNROLL
  for (int i = 0; i < 32; ++i) {
    const int channel =
        threadIdx.x / kWarpgroupThreads * 128 + i / 16 * 64 + row_in_warpgroup(row_of(i));
    const int query = slot.first_query + first_column() + column_of(i % 16);
    if (channel >= Config.call.key_dim || query >= slot.end_query) continue;
    u8* address = head + query * gradient.token_stride_bytes + channel * bytes_of(Config.gradient);
    if constexpr (Config.gradient == DType::float32) {
      store(address, elements[i]);
    } else {
      store(address, u16(ptx::pack_pair<Config.gradient>(elements[i], 0)));
    }
  }
}

template <BackwardConfig Config>
FOVEAL_DEVICE void finish_slot(const SlotParams& params) {
  ptx::take_place_in_queue();
  const Slot<Config> slot(params);
  if (!slot.exists) return;
  float elements[32];
  const float inputs_scale = Config.call.fp8_scores ? params.input_scales.of_products() : 1;
  SumSlot<Config>{params.slots, slot.number}.read(elements, params.scale.whole * inputs_scale);
  if constexpr (Config.fp8_sums) {
    const float inverse = 1 / InputScales::rounding(params.input_scales.score_gradients);
    scale_rows<32>(elements, {inverse, inverse});
  }
  if constexpr (Config.tile_queries() >= 64) {
    write_query_rows(params.query_gradient, slot, elements);
  } else {
    write_query_columns(params.query_gradient, slot, elements);
  }
}

FOVEAL_DEVICE void clear(const ClearParams& params) {
  ptx::take_place_in_queue();
  for (i64 chunk = i64(blockIdx.x) * kClearThreads + threadIdx.x; chunk < params.chunks;
       chunk += i64(gridDim.x) * kClearThreads) {
    const i64 token = chunk / params.row_chunks;
    u8* row = params.tensor.head_start(int(token / params.tokens)) +
              token % params.tokens * params.tensor.token_stride_bytes;
    if (params.words) {
      store(row + chunk % params.row_chunks * 4, 0U);
    } else {
      store(row + chunk % params.row_chunks * 16, Vector<u32, 4>{});
    }
  }
}

}  // namespace foveal::cuda
