// The backward pass by warps.
//
// A block keeps one tile of K and V, and streams tiles of Q and dO past it. Each warp sums dK and
// dV for 16 of the keys. Their parts of dS meet in shared memory, for the tile's dQ.
#pragma once

#include "cuda/device/mma/backward_tiles.cuh"
#include "cuda/device/tiled/backward/key_codes.cuh"
#include "cuda/device/tiled/backward/key_sums.cuh"
#include "cuda/device/tiled/backward/score_gradient.cuh"
#include "cuda/device/tiled/backward/slots.cuh"

namespace foveal::cuda::mma {

template <BackwardConfig Config>
class Backward {
 public:
  static FOVEAL_DEVICE void run(const BackwardParams& params) {
    Shared& shared = dynamic_shared<Shared, Config.shared_bytes()>();
    ptx::await_earlier_launches();
    if (threadIdx.x < 32) shared.job.find(params);
    __syncthreads();
    if (shared.job.exists) Backward(params, shared).sum();
  }

 private:
  using Shared = BackwardTiles<Config>;
  using Gradient = ScoreGradient<Config>;
  using Operands = typename Gradient::Operands;
  static constexpr ForwardConfig kCall = Config.call;
  static constexpr DType kElement = Config.element();
  static constexpr int kQueries = Config.tile_queries();
  using Keys = Tile<kTileKeys, Config.row_bytes(kCall.key_dim)>;
  using Values = Tile<kTileKeys, Config.row_bytes(kCall.value_dim)>;
  using Queries = Tile<kQueries, Config.row_bytes(kCall.key_dim)>;
  using OutputGradients = Tile<kQueries, Config.row_bytes(kCall.value_dim)>;
  using ScoreGradients = Tile<kTileKeys, 2 * kQueries>;

  FOVEAL_DEVICE Backward(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared), key_codes_(params.quantized_keys, shared.job) {}

  static FOVEAL_DEVICE int warp() { return thread_index() / 32; }

  /// With a second stage, the next tile travels all the while. Otherwise it does as soon as this
  /// one's Q and dO are spent.
  FOVEAL_DEVICE void sum() {
    constexpr bool kAhead = Config.stages > 1;
    TileWalk<Config> walk(params_, shared_.job);
    bool more = walk.advance();
    const auto request = [&](int stage) {
      if (more) shared_.request_queries(params_, walk.tile(), stage);
    };
    const auto receive = [] {
      ptx::await_chunks();
      __syncthreads();
    };
    if (more) shared_.request_keys(params_);
    request(0);
    if constexpr (kAhead) receive();
#pragma unroll 1
    for (int stage = 0; more; stage = Config.stages - 1 - stage) {
      const QueryTile tile = walk.tile();
      more = walk.advance();
      if constexpr (!kAhead) receive();
      if constexpr (kAhead) request(1 - stage);
      const Operands operands = find_operands(tile, stage);
      // What had the place of dS is spent: the last tile's, or dO.
      if constexpr (Config.one_buffer || (kAhead && Config.sums_keys)) __syncthreads();
      if constexpr (Config.sums_keys) store_score_gradients(operands.gradients);
      if constexpr (Config.sums_values) {
        multiply_queries<kCall.value_dim>(value_sums_, operands.weights,
                                          OutputGradients(shared_.output_gradients[stage]));
      }
      if constexpr (Config.sums_keys) {
        multiply_queries<kCall.key_dim>(key_sums_, operands.gradients,
                                        Queries(shared_.queries[stage]));
      }
      if constexpr (kAhead) ptx::await_chunks();
      __syncthreads();
      if constexpr (!kAhead && !Config.one_buffer) request(0);
      if constexpr (Config.sums_keys) add_query_gradient(tile);
      if constexpr (Config.one_buffer) __syncthreads(), request(0);
    }
    write_key_sums<Config>(params_, shared_.job, key_sums_, value_sums_, score_amax_);
  }

  /// Q·K and dO·V, and from them the weights and dS.
  FOVEAL_DEVICE Operands find_operands(QueryTile tile, int stage) {
    const Gradient gradient(params_, shared_.job, tile, shared_.row_terms[stage]);
    Select<kCall.int8_scores, int, float> raw[Gradient::kCount] = {};
    if constexpr (kCall.int8_scores) {
      multiply_channels<DType::int8, kCall.key_dim>(
          raw, Tile<kQueries, kCall.tile_dim()>(shared_.query_codes[stage]),
          [&](int byte) { return matrices_at(key_codes_.words(), byte); });
    } else {
      const Keys keys(shared_.keys);
      multiply_channels<kElement, 2 * kCall.key_dim>(
          raw, Queries(shared_.queries[stage]),
          [&](int byte) { return keys.as_left(16 * warp(), byte); });
    }
    float products[Gradient::kCount], changes[Gradient::kCount] = {};
    if constexpr (Config.sums_keys) {
      const Values values(shared_.values);
      multiply_channels<kElement, 2 * kCall.value_dim>(
          changes, OutputGradients(shared_.output_gradients[stage]), [&](int byte) {
            return Config.values_on_chip ? values.as_left(16 * warp(), byte) : fetch_values(byte);
          });
    }
    gradient.begin(raw, products);
    return gradient.finish(products, changes, score_amax_);
  }

  /// This warp's keys by the tile's queries.
  template <DType Type, int Bytes, class Sum, class Tokens, class Left>
  static FOVEAL_DEVICE void multiply_channels(Sum* sums, Tokens queries, Left left) {
    multiply<ProductShape{Type, Bytes, kQueries}>(
        [&](int, int query) { return sums + query / 2; }, [&](int, int byte) { return left(byte); },
        [&](int query, int byte) { return queries.as_right(query, byte); });
  }

  template <int Dim, class Tokens>
  static FOVEAL_DEVICE void multiply_queries(float* sums, const u32* left, Tokens queries) {
    multiply<ProductShape{kElement, 2 * kQueries, round_up(Dim, 16)}>(
        [&](int, int channel) { return sums + channel / 2; },
        [&](int, int byte) { return matrices_at(left, byte); },
        [&](int channel, int byte) { return queries.as_right_transposed(byte / 2, 2 * channel); });
  }

  FOVEAL_DEVICE Matrices fetch_values(int byte) const {
    Matrices pairs{};
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int key = 16 * warp() + lane_index() / 4 + i % 2 * 8;
      const int channel = byte / 2 + i / 2 * 8;
      if (channel >= kCall.value_dim || !shared_.job.seen.has(key)) continue;
      const u8* address = shared_.first_key_of(params_.value) +
                          key * params_.value.token_stride_bytes +
                          bytes_of(kCall.input) * (channel + first_column());
      if constexpr (kCall.fp8_scores) {
        pairs[i] = as_channels<kElement, 2>(Float8s<kCall.input, 4>{load<u16>(address)}).pairs[0];
      } else {
        pairs[i] = load<u32>(address);
      }
    }
    return pairs;
  }

  FOVEAL_DEVICE void store_score_gradients(const u32 (&pairs)[kQueries / 4]) const {
    const int key = key_of_row(0), byte = 2 * first_column();
    FOVEAL_UNROLL
    for (int i = 0; i < kQueries / 4; ++i) {
      store(shared_.score_gradients() + paneled<kTileKeys, 2 * kQueries>(key, i / 2 * 16 + byte) +
                i % 2 * 8 * smaller(2 * kQueries, kPanelRowBytes),
            pairs[i]);
    }
  }

  FOVEAL_DEVICE void add_query_gradient(QueryTile tile) const {
    const ScoreGradients gradients(shared_.score_gradients());
    const Keys keys(shared_.keys);
    const SumSlot<Config> slot{params_.slots, shared_.job.slot_of(tile)};
    const u32 thread = thread_index(), warp = thread / 32 % 8;
    float sums[2][16] = {};
    // A square takes the fewest loads. So two warps each find one half of the fragments that
    // finish_slot() expects of both. A wide head's are transposed, and are squares already.
    constexpr bool kWide = kQueries < 64;
    if constexpr (kWide) {
      const int channel = warp / 4 * 128 + warp % 4 * 16;
      if (channel < kCall.key_dim) {
        multiply_keys(sums, keys, gradients, 0, [&](int strip) {
          return min(channel + 64 * strip, round_up(kCall.key_dim, 16) - 16);
        });
      }
    } else {
      const int query = warp / 2 * 32 % kQueries;
      const int channel = 16 * warp / kQueries * 64 + warp % 2 * 32;
      if (kCall.key_dim > kCall.tile_dim() - 32 || channel < kCall.key_dim)
        multiply_keys(sums, gradients, keys, channel,
                      [&](int strip) { return query + 16 * strip; });
    }
    if constexpr (kSm / 10 == 10 && kCall.dropout) ptx::keep_order();  // Or the slot spills.
    slot.in_turn(shared_.job.turn_at(tile), true, [&] {
      FOVEAL_UNROLL
      for (int strip = 0; strip < 2; ++strip) {
        const u32 owner = kWide ? thread : (thread & ~32U) + 32 * strip;
        slot.add(owner, 16 * (kWide ? strip : warp % 2), sums[strip], slot.factors(owner), true);
      }
    });
  }

  /// Two strips of 16 columns of one tile by 32 columns of another, over all keys.
  template <class Left, class Right, class FirstLeft>
  static FOVEAL_DEVICE void multiply_keys(float (&sums)[2][16], Left left, Right right,
                                          int first_right, FirstLeft first_left) {
    multiply<ProductShape{kElement, 2 * kTileKeys, 32, 2}>(
        [&](int strip, int column) { return sums[strip] + column / 2; },
        [&](int strip, int byte) {
          return left.as_left_transposed(byte / 2, 2 * first_left(strip));
        },
        [&](int column, int byte) {
          return right.as_right_transposed(byte / 2, 2 * (first_right + column));
        });
  }

  const BackwardParams& params_;
  Shared& shared_;
  const KeyCodes<Config> key_codes_;
  float key_sums_[padded_value_dim(kCall.key_dim) / 2] = {};
  float value_sums_[padded_value_dim(kCall.value_dim) / 2] = {};
  float score_amax_ = 0;
};

}  // namespace foveal::cuda::mma
