// The backward pass on Hopper.
//
// A block keeps one tile of K and V, and a producer streams tiles of Q and dO past it. Each of two
// consumers sums dK and dV for 64 of the keys. dQ needs both halves of dS, so those meet in shared
// memory, and its product comes a tile later: that lets the consumers run out of step.
#pragma once

#include "cuda/device/hopper/backward/score_gradient.cuh"
#include "cuda/device/hopper/backward/slots.cuh"
#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/hopper/ring.cuh"
#include "cuda/device/ptx/wgmma.cuh"

namespace foveal::cuda {

template <BackwardConfig Config>
class HopperBackward {
 public:
  static FOVEAL_DEVICE void run(const BackwardParams& params) {
    static_assert(sizeof(Shared) <= Config.shared_bytes());
    extern __shared__ __align__(1024) u8 shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    ptx::await_earlier_launches();
    if (threadIdx.x < 32) shared.job.find(params, place(params));
    if (threadIdx.x == 32) shared.initialize();
    ptx::fence_async_proxy();
    __syncthreads();
    if (!shared.job.exists) return;

    const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
    if (warpgroup == kBackwardConsumers) {
      ptx::shrink_registers<kProducerRegisters>();
      if (uniform(threadIdx.x % kWarpgroupThreads / 32) == 0) produce(params, shared);
    } else {
      ptx::grow_registers<(504 - kProducerRegisters) / kBackwardConsumers>();
      HopperBackward(params, shared, warpgroup).consume();
    }
  }

 private:
  using Gradient = ScoreGradient<Config>;
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr DType kElement = kCall.input;
  static constexpr int kProducerRegisters = Config.packed || kCall.with_seen ? 40 : 24;
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kQueryPanelBytes = kQueries * kPanelRowBytes;
  static constexpr int kKeyBytes = 2 * kTileKeys * kCall.tile_dim();
  static constexpr int kQueryBytes = 2 * kQueryTileElements;
  static constexpr int kRowTermBytes = 2 * kQueries * sizeof(float);
  static constexpr int kKeySums = padded_value_dim(kCall.key_dim) / 2;
  static constexpr int kValueSums = padded_value_dim(kCall.value_dim) / 2;

  struct alignas(1024) Shared {
    u8 keys[1][kKeyBytes], values[1][kKeyBytes];
    u8 queries[Config.stages()][kQueryBytes], output_gradients[Config.stages()][kQueryBytes];
    u8 score_gradients[kScoreBuffers][2 * kTileKeys * kQueries];  // [panel][key][64 queries]
    float row_terms[Config.stages()][2 * kQueries];
    KeyJob<Config> job;
    Ring<Config.stages(), kBackwardConsumerThreads> ring;
    u64 keys_ready, scores_ready[kScoreBuffers];
    u64 landed;  // For tiles that the producer must clean first.

    FOVEAL_DEVICE void initialize() {
      ring.initialize();
      ptx::barrier_init(ptx::shared_address(&keys_ready), 1);
      ptx::barrier_init(ptx::shared_address(&landed), 1);
      for (u64& ready : scores_ready)
        ptx::barrier_init(ptx::shared_address(&ready), kBackwardConsumerThreads);
    }
  };

  /// A deterministic block waits for blocks of earlier places, which must therefore have started.
  static FOVEAL_DEVICE int place(const BackwardParams& params) {
    if constexpr (!Config.deterministic) return blockIdx.x;
    u32* ticket = params.slots.turns + params.slots.count * (kBackwardConsumerThreads / 32);
    return uniform(threadIdx.x == 0 ? atomicAdd(ticket, 1) : 0);
  }

  static FOVEAL_DEVICE void produce(const BackwardParams& params, Shared& shared) {
    const KeyJob<Config>& job = shared.job;
    u32 landed_parity = 0;
    // A weight of 0 would not hide the NaN of an unseen key or of another sequence's query.
    const auto load = [&](u32 ready, int bytes, bool unclean, auto copy, auto clean) {
      const u32 landed = ptx::shared_address(&shared.landed);
      if (lane_index() == 0) {
        ptx::barrier_expect(unclean ? landed : ready, bytes);
        copy(unclean ? landed : ready);
      }
      if (!unclean) return;
      ptx::barrier_wait(landed, landed_parity);
      landed_parity ^= 1;
      clean();
      ptx::fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) ptx::barrier_arrive(ready);
    };

    load(
        ptx::shared_address(&shared.keys_ready), 2 * kKeyBytes, kCall.scouted() && !job.seen.all(),
        [&](u32 barrier) {
          const TokenPlace place{job.batch, job.key_head, job.first_key};
          copy_panels<kTileKeys>(shared.keys[0], params.key_map, place, barrier);
          copy_panels<kTileKeys>(shared.values[0], params.value_map, place, barrier);
        },
        [&] {
          const auto is_seen = [&](int key) { return job.seen.has(key); };
          keep_tokens<kTileKeys>(shared.keys[0], is_seen);
          keep_tokens<kTileKeys>(shared.values[0], is_seen);
        });

    RingCursor<Config.stages()> cursor;
    job.for_each_tile(params, [&](QueryTile tile) {
      const u32 stage = cursor.stage();
      const int queries = job.band.queries - job.first_query_of(tile);
      shared.ring.claim(cursor);
      load(
          shared.ring.filled(cursor), 2 * kQueryBytes + kRowTermBytes,
          Config.packed && queries < kQueries,
          [&](u32 barrier) {
            const TokenPlace place{job.batch, tile.head, job.first_query_of(tile)};
            copy_panels<kQueries>(shared.queries[stage], params.query_map, place, barrier);
            copy_panels<kQueries>(shared.output_gradients[stage], params.output_gradient_map, place,
                                  barrier);
            ptx::copy_bytes(ptx::shared_address(shared.row_terms[stage]),
                            params.slots.row_terms + i64(job.slot_of(tile)) * (2 * kQueries),
                            kRowTermBytes, barrier);
          },
          [&] {
            const auto is_own = [&](int query) { return query < queries; };
            keep_tokens<kQueries>(shared.queries[stage], is_own);
            keep_tokens<kQueries>(shared.output_gradients[stage], is_own);
          });
      cursor.advance();
    });
  }

  FOVEAL_DEVICE HopperBackward(const BackwardParams& params, Shared& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer) {}

  FOVEAL_DEVICE void consume() {
    ptx::barrier_wait(ptx::shared_address(&shared_.keys_ready), 0);
    shared_.job.for_each_tile(params_, [&](QueryTile tile) { visit(tile); });
    if (pending_slot_ >= 0) {
      float query_sums[32];
      await_scores();
      ptx::wgmma_begin();
      multiply_for_queries(query_sums);
      ptx::wgmma_finish();
      add_query_sums(query_sums);
    }
    write<kCall.key_dim>(params_.key_gradient, key_sums_, params_.terms.scale);
    write<kCall.value_dim>(params_.value_gradient, value_sums_, params_.dropout.gain);
  }

  FOVEAL_DEVICE void visit(QueryTile tile) {
    const u32 stage = cursor_.stage();
    float products[Gradient::kCount], changes[Gradient::kCount];
    const Gradient gradient(params_, shared_.job, tile, shared_.row_terms[stage]);
    shared_.ring.wait(cursor_);
    ptx::wgmma_begin();
    multiply_channels<kCall.key_dim>(products, shared_.keys, shared_.queries, stage);
    ptx::wgmma_commit();
    multiply_channels<kCall.value_dim>(changes, shared_.values, shared_.output_gradients, stage);
    ptx::wgmma_commit();
    ptx::wgmma_await<1>();
    ptx::pin(products);
    gradient.begin(products);
    ptx::pin(products);
    ptx::wgmma_await<0>();
    ptx::pin(changes);
    auto operands = gradient.finish(products, changes);

    // Having seen the last tile's dS, both consumers are done with the buffer that this one takes.
    await_scores();
    RingCursor<kScoreBuffers> next = scores_;
    next.advance();
    share_scores(operands.gradients, next.stage());

    // On the first tile, the product for dQ reads a buffer that holds nothing, and is dropped.
    float query_sums[32];
    ptx::pin(operands.weights);
    ptx::pin(operands.gradients);
    ptx::pin(key_sums_);
    ptx::pin(value_sums_);
    ptx::wgmma_begin();
    multiply_for_queries(query_sums);
    ptx::wgmma_commit();
    multiply_queries(value_sums_, operands.weights, shared_.output_gradients, stage);
    multiply_queries(key_sums_, operands.gradients, shared_.queries, stage);
    ptx::wgmma_commit();
    ptx::fence_async_proxy();
    ptx::barrier_arrive(ptx::shared_address(shared_.scores_ready + next.stage()));
    ptx::wgmma_await<1>();
    add_query_sums(query_sums);
    ptx::wgmma_await<0>();
    ptx::pin(operands.weights);
    ptx::pin(operands.gradients);
    ptx::pin(key_sums_);
    ptx::pin(value_sums_);
    shared_.ring.release(cursor_);

    cursor_.advance();
    scores_ = next;
    pending_slot_ = shared_.job.slot_of(tile);
    if constexpr (Config.deterministic) pending_turn_ = shared_.job.turn_at(tile);
  }

  /// This consumer's keys by the tile's queries.
  template <int Dim>
  FOVEAL_DEVICE void multiply_channels(float (&result)[Gradient::kCount],
                                       const u8 (*keys)[kKeyBytes],
                                       const u8 (*queries)[kQueryBytes], u32 stage) const {
    const auto left = ptx::Descriptor::of<kPanelRowBytes>(keys, unhoisted(0, stage)) +
                      consumer_ * kWarpgroupQueries * kPanelRowBytes;
    const auto right = ptx::Descriptor::of<kPanelRowBytes>(queries, stage);
    FOVEAL_UNROLL
    for (int byte = 0; byte < 2 * Dim; byte += 32) {
      const int panel = byte / kPanelRowBytes, within = byte % kPanelRowBytes;
      ptx::wgmma<kElement>(result, left + (panel * kPanelBytes + within),
                           right + (panel * kQueryPanelBytes + within), byte > 0);
    }
  }

  template <int Count>
  static FOVEAL_DEVICE void multiply_queries(float (&sums)[Count], const u32* left,
                                             const u8 (*tiles)[kQueryBytes], u32 stage) {
    const auto right = ptx::Descriptor::of<kPanelRowBytes>(tiles, stage, kQueryPanelBytes);
    FOVEAL_UNROLL
    for (int query = 0; query < kQueries; query += 16)
      ptx::wgmma_transposed<kElement, Count>(sums, left + query / 4,
                                             right + query * kPanelRowBytes);
  }

  /// The consumers divide dQ by channels, or by queries if the head is narrow.
  FOVEAL_DEVICE void multiply_for_queries(float (&sums)[32]) const {
    const int panel = consumer_ * kPanelBytes;
    const u32 buffer = scores_.stage();
    const auto left =
        ptx::Descriptor::of<kPanelRowBytes>(shared_.score_gradients, buffer, kPanelBytes) +
        (kQueries == 64 ? 0 : panel);
    const auto right =
        ptx::Descriptor::of<kPanelRowBytes>(shared_.keys, unhoisted(0, buffer), kPanelBytes) +
        (kQueries == 64 ? panel : 0);
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 16) {
      ptx::wgmma_both_transposed<kElement>(sums, left + key * kPanelRowBytes,
                                           right + key * kPanelRowBytes, key > 0);
    }
  }

  FOVEAL_DEVICE void await_scores() const {
    ptx::barrier_wait(ptx::shared_address(shared_.scores_ready + scores_.stage()),
                      scores_.lap_parity());
  }

  FOVEAL_DEVICE void share_scores(const u32 (&pairs)[Gradient::kCount / 2], u32 buffer) const {
    const u32 thread = thread_index();
    const u32 first = ptx::shared_address(shared_.score_gradients[buffer]);
    const int key = thread / 32 * 16 + thread % 16;
    FOVEAL_UNROLL
    for (int run = 0; run < kQueries / 16; ++run) {
      ptx::store_matrices(first + run / 4 * kPanelBytes +
                              swizzled<kPanelRowBytes>(key, run % 4 * 32 + thread % 32 / 16 * 16),
                          pairs + 4 * run);
    }
  }

  FOVEAL_DEVICE void add_query_sums(float (&sums)[32]) const {
    ptx::pin(sums);
    const bool wanted = pending_slot_ >= 0;
    Vector<float, 4>* totals = query_sums_of(params_.slots, pending_slot_);
    u32* turn = params_.slots.turns + i64(pending_slot_) * (kBackwardConsumerThreads / 32) +
                thread_index() / 32;
    if constexpr (Config.deterministic) ptx::await_value(turn, pending_turn_, wanted);
    FOVEAL_UNROLL
    for (int run = 0; run < 8; ++run)
      ptx::add_to(totals + run * kWarpgroupThreads, sums + 4 * run, wanted);
    if constexpr (Config.deterministic) {
      __syncwarp();
      ptx::publish(turn, pending_turn_ + 1, wanted && lane_index() == 0);
    }
  }

  template <int Dim, int Count>
  FOVEAL_DEVICE void write(const TensorView& tensor, float (&sums)[Count], float factor) const {
    const KeyJob<Config>& job = shared_.job;
    scale_rows<Count>(sums, {factor, factor});
    PackedRows<Config.gradient, Count> rows;
    rows.pack(sums);
    u8* head = tensor.head_start(job.batch * tensor.heads.value() + job.key_head);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int key = key_of_row(row);
      rows.template write<Dim>(row, head + (job.first_key + key) * tensor.token_stride_bytes,
                               key >= job.foreign_keys && key < job.band.keys, !job.seen.has(key));
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  int consumer_;
  RingCursor<Config.stages()> cursor_;
  /// The buffer of the last tile's dS, which is yet to be added to that tile's slot.
  RingCursor<kScoreBuffers> scores_ = RingCursor<kScoreBuffers>::before_first();
  int pending_slot_ = -1;
  u32 pending_turn_ = 0;
  float key_sums_[kKeySums] = {}, value_sums_[kValueSums] = {};
};

}  // namespace foveal::cuda
