// Backward attention: the stages of BackwardRoutines. core/backward_kernel.hpp has the formulas.
#pragma once

#include "cpu/threads.hpp"
#include "cpu/tiled/block.hpp"
#include "cpu/tiled/dot_products.hpp"
#include "cpu/tiled/dropout.hpp"
#include "cpu/tiled/key_sums.hpp"
#include "cpu/tiled/saved_rows.hpp"
#include "cpu/tiled/term_sums.hpp"
#include "cpu/turn.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// One thread's view of one head. dP = dO·V is computed as scores are, and dQ = dS·K as outputs.
/// `Scores` is the policy that made the log-sum-exp. The other four products are in FP32 or BF16.
template <class Scores, class Product>
class Backward {
 public:
  explicit Backward(const HeadTask& task)
      : call_(task.call),
        head_(task.head),
        keys_(head_.sequence.mask.keys),
        packed_(task.packed),
        scratch_(task.scratch),
        seen_(call_, head_, packed_),
        scores_(Scores(call_, keys_, packed_), keys_, packed_, scratch_),
        weight_gradients_(FloatScores<Product>(call_.value_dim, 1), keys_, packed_, scratch_),
        keys_as_values_(call_.dim, keys_),
        key_tiles_(packed_.take(i64{key_tiles()} * keys_as_values_.layout().floats())),
        key_sums_(call_.dim, keys_, packed_, scratch_),
        value_sums_(call_.value_dim, keys_, packed_, scratch_),
        staging_{scratch_.take(kLanes * padded(larger(call_.dim, call_.value_dim))),
                 scratch_.take(kLanes * padded(larger(call_.dim, call_.value_dim)))},
        cap_slopes_(scratch_.take(call_.terms.softcap > 0 ? kScoreStride : 0)),
        query_sums_(scratch_.take(kBlockStrips * query_sum_floats())),
        softmax_(scratch_.template take<Softmax>(kBlockStrips)),
        saved_(scratch_.template take<SavedRows>(kBlockStrips)),
        terms_(call_, head_, kBlockStrips, scratch_),
        dropout_(call_, head_, kBlockStrips, scratch_),
        mask_sums_(call_.gradients.mask, 1, head_, kBlockStrips, scratch_),
        bias_sums_(call_.gradients.bias, call_.terms.bias_before_scale ? call_.terms.scale : 1,
                   head_, kBlockStrips, scratch_) {}

  [[nodiscard]] Geometry geometry() const {
    return {.needs_statistics = Centred<Scores>,
            .key_tiles = key_tiles(),
            .panels = ceil_div<i64>(QueryRows::total(call_, head_), kPanelStrips * kLanes),
            .packed_bytes = packed_.used_bytes(),
            .scratch_bytes = scratch_.used_bytes()};
  }

  void survey(int tile) const {
    if constexpr (Centred<Scores>) {
      seen_.find(tile);
      scores_.policy().statistics().survey(TokenLoader::keys(call_, head_, seen_), tile,
                                           staging_.dense);
    }
  }

  void summarise() const {
    if constexpr (Centred<Scores>) {
      scores_.policy().summarise(TokenLoader::keys(call_, head_, seen_), staging_);
    }
  }

  void pack(int tile) const {
    if constexpr (!Centred<Scores>) seen_.find(tile);
    if (seen_.count(tile) == 0) return;
    const int first = tile * kTileKeys;
    const int count = smaller(kTileKeys, keys_ - first);
    const TokenLoader keys = TokenLoader::keys(call_, head_, seen_);
    scores_.pack_keys(keys, {first, count}, staging_);
    keys_as_values_.pack(keys, first, count, staging_.dense, key_tile(tile));
    weight_gradients_.pack_keys(TokenLoader::values(call_, head_, seen_), {first, count}, staging_);
    key_sums_.start_tile(tile);
    value_sums_.start_tile(tile);
  }

  void differentiate(i64 index, Turn& turn) const {
    const QueryBlock block(call_, head_, index * kMaxBlockPanels, kMaxBlockPanels);
    for (int strip = 0; strip < block.strips(); ++strip) {
      prefetch_rows(block.rows(strip + 1));
      start_strip(strip, block.rows(strip));
    }
    for (int strip = 0; keys_ > 0 && strip < block.strips(); ++strip) refine_levels(block, strip);
    for (int tile = block.first_tile(); tile < block.end_tile(); ++tile) {
      turn.pass(head_.sequence.first_key + tile * kTileKeys);
      if (seen_.count(tile) > 0) visit(block, tile, turn);
    }
    turn.pass(Turn::kAllKeys);
    for (int strip = 0; strip < block.strips(); ++strip) finish_strip(strip, block.rows(strip));
  }

  void finish(int tile) const {
    const Gradients& to = call_.gradients;
    key_sums_.write(tile, seen_, head_, key_factor(), to.dtype, to.key, to.key_strides);
    value_sums_.write(tile, seen_, head_, value_factor(), to.dtype, to.value, to.value_strides);
  }

 private:
  static constexpr int kPanelStrips = Product::kStrips;
  static constexpr int kBlockStrips = kMaxBlockPanels * kPanelStrips;
  static constexpr int kKeyRows = Product::kRows;
  static_assert(Scores::Product::kRows == kKeyRows, "all products pad a tile's keys alike");
  using QueryBlock = Block<kPanelStrips>;
  using Sums = KeySums<Product, kBlockStrips>;

  /// Fetched while a tile's scores are computed.
  struct Ahead {
    Prefetcher key_sums, value_sums;
  };

  [[nodiscard]] int key_tiles() const { return ceil_div(keys_, kTileKeys); }
  [[nodiscard]] int query_sum_floats() const { return spaced_strip_floats(call_.dim); }
  [[nodiscard]] float* key_tile(int tile) const {
    return key_tiles_ + i64{tile} * keys_as_values_.layout().floats();
  }

  // The factors that are left out of the sums.
  [[nodiscard]] float query_scale(i64 head) const {
    return of_head(call_.terms.query_scale, head_.sequence_index, head, 1);
  }
  [[nodiscard]] float key_factor() const {
    return static_cast<float>(
        call_.scale * of_head(call_.terms.key_scale, head_.sequence_index, head_.kv_head, 1));
  }
  [[nodiscard]] float value_factor() const {
    return call_.dropout.gain *
           of_head(call_.terms.value_scale, head_.sequence_index, head_.kv_head, 1);
  }

  FOVEAL_INLINE void prefetch_rows(const QueryRows& rows) const {
    const Gradients& gradients = call_.gradients;
    rows.prefetch_queries_and_outputs();
    rows.prefetch(gradients.output, gradients.output_strides, call_.value_dim);
    rows.prefetch(gradients.query, gradients.query_strides, call_.dim);
  }

  void start_output_gradients(int strip, const QueryRows& rows) const {
    const Gradients& gradients = call_.gradients;
    rows.read(gradients.output_dtype, gradients.output, gradients.output_strides, call_.value_dim,
              staging_.dense);
    saved_[strip].clear_blind(staging_.dense, padded(call_.value_dim));
    value_sums_.set_rows(strip, staging_.dense);
    weight_gradients_.pack_rows(strip, staging_);
    rows.read(call_.output_dtype, call_.output, call_.output_strides, call_.value_dim,
              staging_.dense);
    saved_[strip].set_row_terms(gradients, rows, weight_gradients_.times_own_rows(strip, staging_));
  }

  [[nodiscard]] float sink_of(const QueryRows& rows, int row) const {
    return of_head(call_.terms.sinks, head_.sequence_index, rows.head(row), -kInfinity);
  }

  void set_sink_weight(int strip, const QueryRows& rows, int row, double weight) const {
    call_.gradients.sink_terms[rows.index(row)] = saved_[strip].sink_term(row, weight);
  }

  void start_strip(int strip, const QueryRows& rows) const {
    clear(query_sums_ + strip * query_sum_floats(), query_sum_floats());
    saved_[strip].read_lse(call_, rows);
    start_output_gradients(strip, rows);
    for (int row = 0; call_.gradients.sink_terms != nullptr && row < rows.count(); ++row)
      set_sink_weight(strip, rows, row, saved_[strip].weight_of(row, sink_of(rows, row)));
    if (keys_ == 0) return;

    const int width = padded(call_.dim);
    rows.read_queries(staging_.dense);
    saved_[strip].clear_blind(staging_.dense, width);
    scores_.pack_queries(strip, staging_, softmax_[strip]);
    for (int row = 0; call_.terms.query_scale.present && row < rows.count(); ++row) {
      scale(staging_.dense + row * width, width, query_scale(rows.head(row)));
    }
    key_sums_.set_rows(strip, staging_.dense);

    terms_.start_strip(strip, rows, softmax_[strip]);
    dropout_.start_strip(strip, rows);
    saved_[strip].start(softmax_[strip]);
  }

  /// Runs the strip's softmax again, if some row needs that.
  FOVEAL_NOINLINE void refine_levels(const QueryBlock& block, int strip) const {
    bool coarse = false;
    for (int row = 0; row < kLanes; ++row) coarse |= saved_[strip].is_coarse(row);
    if (!coarse) return;

    Pass alone = block.pass_of(strip);
    alone.first_strip = strip;
    alone.strips = 1;
    for (int tile = alone.tiles.begin; tile < alone.tiles.end; ++tile) {
      StripCuts cuts{};
      if (seen_.count(tile) == 0 || !alone.classify(terms_, tile, &cuts)) continue;
      const int count = round_up(alone.keys(tile).count, kKeyRows);
      Prefetcher nothing;
      scores_.template compute<1>(strip, tile, count, nothing);
      Floats largest;
      const StripScores scores{scores_.results(0), count, largest};
      terms_.apply(strip, alone.keys(tile), cuts, scores);
      scores.transform([](int, Floats score) FOVEAL_INLINE_LAMBDA { return score; });
      softmax_[strip].template update<FineExp2>(largest, [&](auto weight_of) FOVEAL_INLINE_LAMBDA {
        Floats sum = zeros();
        for (int key = 0; key < count; ++key) sum = sum + weight_of(load(scores.scores, key));
        return TileWeights{sum, zeros()};
      });
    }
    const QueryRows rows = block.rows(strip);
    for (int row = 0; row < rows.count(); ++row) {
      if (!saved_[strip].is_coarse(row)) continue;
      const float sink = sink_of(rows, row);
      saved_[strip].set_level(row, softmax_[strip].level(row, sink));
      if (call_.gradients.sink_terms != nullptr && sink != -kInfinity)
        set_sink_weight(strip, rows, row, softmax_[strip].with_sink(row, sink).sink_weight);
    }
  }

  void visit(const QueryBlock& block, int tile, Turn& turn) const {
    const int calls = block.passes() * (kTileKeys / kKeyRows);
    Ahead ahead{key_sums_.prefetcher(tile, calls), value_sums_.prefetcher(tile, calls)};
    int counts[kBlockStrips]{};  // The keys for which each strip has gradients.
    int first_strip = kBlockStrips;
    int end_strip = 0;
    int count = 0;
    for (const Pass& pass : block) {
      StripCuts cuts[kPanelStrips];
      if (!pass.classify(terms_, tile, cuts)) continue;
      if (pass.strips == kPanelStrips) {
        visit<kPanelStrips>(pass, tile, cuts, ahead);
      } else {
        visit<1>(pass, tile, cuts, ahead);
      }
      first_strip = smaller(first_strip, pass.first_strip);
      end_strip = pass.first_strip + pass.strips;
      count = larger(count, pass.keys(tile).count);
      for (int i = pass.first_strip; i < end_strip; ++i) counts[i] = pass.keys(tile).count;
    }
    if (count == 0) return;

    const int padded_count = round_up(count, kKeyRows);
    for (int strip = first_strip; strip < end_strip; ++strip) {
      key_sums_.clear_factors(strip, counts[strip], padded_count);
      value_sums_.clear_factors(strip, counts[strip], padded_count);
    }
    const int first_key = tile * kTileKeys;
    turn.wait(mask_sums_.shared_by_keys() || bias_sums_.shared_by_keys()
                  ? Turn::kAllKeys
                  : head_.sequence.first_key + first_key + count);
    key_sums_.add(tile, padded_count, first_strip, end_strip);
    value_sums_.add(tile, padded_count, first_strip, end_strip);
    for (int strip = first_strip; strip < end_strip; ++strip) {
      if (counts[strip] == 0) continue;
      if (mask_sums_.wanted()) mask_sums_.add(strip, block.rows(strip), {first_key, counts[strip]});
      if (bias_sums_.wanted()) bias_sums_.add(strip, block.rows(strip), {first_key, counts[strip]});
    }
  }

  template <int kStrips>
  void visit(const Pass& pass, int tile, const StripCuts* cuts, Ahead& ahead) const {
    const KeyRange keys = pass.keys(tile);
    const int count = round_up(keys.count, kKeyRows);
    scores_.template compute<kStrips>(pass.first_strip, tile, count, ahead.key_sums);
    weight_gradients_.template compute<kStrips>(pass.first_strip, tile, count, ahead.value_sums);
    for (int i = 0; i < kStrips; ++i) {
      const int strip = pass.first_strip + i;
      float* cap_slopes = call_.terms.softcap > 0 && cuts[i].alive ? cap_slopes_ : nullptr;
      Floats largest;
      terms_.apply(strip, keys, cuts[i], {scores_.results(i), count, largest, cap_slopes});
      if (dropout_.present()) {
        weigh(strip, i, count, cap_slopes, dropout_.draw(strip, {keys.first, count}));
      } else {
        weigh(strip, i, count, cap_slopes, KeepAll{});
      }
      finish_as_strip<Product>(scores_.results(i), count / Product::kGroup);
    }
    add_to_queries<kStrips>(pass.first_strip, tile, count);
  }

  /// Turns the scores and dP of strip `place` of a pass into P and dS, in each layout that is read.
  /// Packed dS takes the scores' place.
  template <class Kept>
  FOVEAL_NOINLINE void weigh(int strip, int place, int count, const float* cap_slopes,
                             Kept kept) const {
    float* scores = scores_.results(place);
    const float* weight_gradients = weight_gradients_.results(place);
    float* key_factors = key_sums_.factors(strip);
    float* value_factors = value_sums_.factors(strip);
    float* of_mask = mask_sums_.strip(strip);
    float* of_late_bias = call_.terms.bias_before_scale ? nullptr : bias_sums_.strip(strip);
    float* of_early_bias = call_.terms.bias_before_scale ? bias_sums_.strip(strip) : nullptr;
    float* amax = call_.gradients.score_amax;
    const bool has_terms =
        cap_slopes != nullptr || mask_sums_.wanted() || bias_sums_.wanted() || amax != nullptr;
    Floats largest = zeros();
    const Floats unit = splat(value_factor());
    const Floats start = zeros() - saved_[strip].row_terms();
    const Floats certain = splat(certain_weight(call_.output_dtype));
    const Floats lse_gradients = saved_[strip].lse_gradients();
    const auto weight_of = saved_[strip].weigher();

    for (int word = 0; word < count / Product::kGroup; ++word) {
      Floats terms[Product::kGroup];
      FOVEAL_UNROLL
      for (int i = 0; i < Product::kGroup; ++i) {
        const int key = word * Product::kGroup + i;
        const Floats weight = weight_of(load(scores, key));
        Floats excess = multiply_add(kept(key, load(weight_gradients, key)), unit, start);
        if constexpr (Kept::kDrops) {  // The product with 0 keeps a NaN.
          excess = if_less(certain, weight, multiply_add(excess, zeros(), lse_gradients), excess);
        }
        Floats gradient = weight * excess;
        if (has_terms) {
          if (of_mask != nullptr) store(of_mask, key, gradient);
          if (of_late_bias != nullptr) store(of_late_bias, key, gradient);
          if (cap_slopes != nullptr) gradient = gradient * load(cap_slopes, key);
          if (of_early_bias != nullptr) store(of_early_bias, key, gradient);
          largest = max(abs(gradient), largest);
        }
        Product::store_lanes(value_factors + key * Sums::kKeyWords, kept(key, weight));
        Product::store_lanes(key_factors + key * Sums::kKeyWords, gradient);
        terms[i] = gradient;
      }
      store(scores, word, Product::pack(terms));
    }
    if (amax != nullptr) raise_shared(*amax, largest_lane(largest));
  }

  template <int kStrips>
  FOVEAL_NOINLINE void add_to_queries(int first_strip, int tile, int count) const {
    const float* keys = key_tile(tile);
    const int stride = query_sum_floats();
    for (int channel = 0; channel < call_.dim; channel += Product::kRows) {
      float* sums = query_sums_ + first_strip * stride + channel * kLanes;
      multiply<Product, kStrips, Start::zero, 0>(
          {keys + keys_as_values_.layout().offset(channel)}, {scores_.results(0), kScoreStride},
          count / Product::kGroup, [&](int row, int strip, Floats product) FOVEAL_INLINE_LAMBDA {
            float* sum = sums + strip * stride + row * kLanes;
            store(sum, multiply_add(product, FloatValues<Product>::unit(keys), load(sum)));
          });
    }
  }

  void finish_strip(int strip, const QueryRows& rows) const {
    const int width = padded(call_.dim);
    strip_to_rows(query_sums_ + strip * query_sum_floats(), width, staging_.dense);
    for (int row = 0; keys_ > 0 && row < rows.count(); ++row) {
      scale(staging_.dense + row * width, width, key_factor() * query_scale(rows.head(row)));
    }
    saved_[strip].clear_blind(staging_.dense, width);
    const Gradients& to = call_.gradients;
    rows.write(to.dtype, to.query, to.query_strides, call_.dim, staging_.dense);
  }

  const Call& call_;
  const Head& head_;
  int keys_;
  Arena packed_;
  Arena scratch_;
  SeenKeys seen_;
  DotProducts<Scores, kPanelStrips> scores_;
  DotProducts<FloatScores<Product>, kPanelStrips> weight_gradients_;
  FloatValues<Product> keys_as_values_;
  float* key_tiles_;
  Sums key_sums_, value_sums_;
  Staging staging_;
  float* cap_slopes_;
  float* query_sums_;  ///< [kBlockStrips] strips along Q's channels.
  Softmax* softmax_;   ///< [kBlockStrips]
  SavedRows* saved_;   ///< [kBlockStrips]
  BlockTerms terms_;
  BlockDropout dropout_;
  TermSums mask_sums_, bias_sums_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
