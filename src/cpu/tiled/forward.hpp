// Forward attention: the stages of cpu/routines.hpp, for any pair of policies.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tiled/block.hpp"
#include "cpu/tiled/dropout.hpp"
#include "cpu/tiled/rows.hpp"
#include "cpu/tiled/scores.hpp"
#include "cpu/tiled/softmax.hpp"
#include "cpu/tiled/terms.hpp"
#include "cpu/tiled/values.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// One thread's view of one head. Scores and outputs are held transposed, a query to a lane.
template <class Scores, class Values>
class Forward {
 public:
  explicit Forward(const HeadTask& task)
      : call_(task.call),
        head_(task.head),
        mask_(head_.sequence.mask),
        packed_(task.packed),
        scratch_(task.scratch),
        seen_(call_, head_, packed_),
        scores_(call_, mask_.keys, packed_),
        values_(call_, mask_.keys, packed_),
        key_strips_(packed_.take(i64{ceil_div(mask_.keys, kLanes)} * scores_.key_strip_floats())),
        value_tiles_(packed_.take(i64{key_tiles()} * values_.layout().floats())),
        staging_{scratch_.take(kLanes * padded(larger(call_.dim, call_.value_dim))),
                 scratch_.take(kLanes * padded(call_.dim))},
        tile_scores_(scratch_.take(kPanelStrips * kScoreStride)),
        queries_(scratch_.take(kBlockStrips * scores_.query_strip_floats())),
        outputs_(scratch_.take(kBlockStrips * output_floats())),
        softmax_(scratch_.template take<Softmax>(kBlockStrips)),
        terms_(call_, head_, kBlockStrips, scratch_),
        dropout_(call_, head_, kBlockStrips, scratch_) {}

  [[nodiscard]] Geometry geometry() const {
    return {.needs_statistics = kCentred,
            .key_tiles = key_tiles(),
            .panels = ceil_div<i64>(QueryRows::total(call_, head_), kPanelRows),
            .packed_bytes = packed_.used_bytes(),
            .scratch_bytes = scratch_.used_bytes()};
  }

  void survey(int tile) const {
    if constexpr (kCentred) {
      seen_.find(tile);
      scores_.statistics().survey(TokenLoader::keys(call_, head_, seen_), tile, staging_.dense);
      values_.statistics().survey(TokenLoader::values(call_, head_, seen_), tile, staging_.dense);
    }
  }

  void summarise() const {
    if constexpr (kCentred) {
      scores_.summarise(TokenLoader::keys(call_, head_, seen_), staging_);
      values_.statistics().summarise_values(TokenLoader::values(call_, head_, seen_));
    }
  }

  void pack(int tile) const {
    if constexpr (!kCentred) seen_.find(tile);
    if (seen_.count(tile) == 0) return;
    const int first = tile * kTileKeys;
    const int count = smaller(kTileKeys, mask_.keys - first);
    const TokenLoader keys = TokenLoader::keys(call_, head_, seen_);
    for (int key = first; key < first + count; key += kLanes) {
      scores_.pack_keys(keys, key, staging_, packed_key(key));
    }
    values_.pack(TokenLoader::values(call_, head_, seen_), first, count, staging_.dense,
                 value_tile(tile));
  }

  /// Reads all its queries before it writes any output, so the two may share memory.
  void attend(i64 first_panel, int panels) const {
    const Block<kPanelStrips> block(call_, head_, first_panel, panels);
    for (int strip = 0; strip < block.strips(); ++strip) {
      block.rows(strip + 1).prefetch_queries_and_outputs();
      start_strip(strip, block.rows(strip));
    }

    // Tiles outermost, so that all panels share each while it is in cache.
    for (int tile = block.first_tile(); tile < block.end_tile(); ++tile) {
      if (seen_.count(tile) == 0) continue;  // It was not packed.
      NextTile next =
          tile + 1 < block.end_tile() ? next_tile(tile + 1, block.passes()) : NextTile{};
      for (const Pass& pass : block) {
        if (pass.strips == kPanelStrips) {
          visit<kPanelStrips>(pass, tile, next);
        } else {
          visit<1>(pass, tile, next);
        }
      }
    }

    for (int strip = 0; strip < block.strips(); ++strip) finish_strip(strip, block.rows(strip));
  }

 private:
  static constexpr bool kCentred = Centred<Scores>;
  static constexpr int kPanelStrips = smaller(Scores::Product::kStrips, Values::Product::kStrips);
  static constexpr int kPanelRows = kPanelStrips * kLanes;
  static constexpr int kBlockStrips = kMaxBlockPanels * kPanelStrips;
  static constexpr int kKeyRows = Scores::Product::kRows;
  static_assert(kKeyRows % 4 == 0 && kLanes % kKeyRows == 0, "weigh() takes four keys at a time");

  /// Fetched during the passes over the tile before it: a long head does not fit a core's cache.
  struct NextTile {
    Prefetcher keys, values;
  };

  [[nodiscard]] int key_tiles() const { return ceil_div(mask_.keys, kTileKeys); }
  [[nodiscard]] int output_floats() const { return spaced_strip_floats(call_.value_dim); }

  [[nodiscard]] FOVEAL_INLINE float* packed_key(int key) const {
    return key_strips_ + i64{key / kLanes} * scores_.key_strip_floats() + key % kLanes;
  }
  [[nodiscard]] float* value_tile(int tile) const {
    return value_tiles_ + i64{tile} * values_.layout().floats();
  }

  [[nodiscard]] NextTile next_tile(int tile, int passes) const {
    const int strips = ceil_div(smaller(kTileKeys, mask_.keys - tile * kTileKeys), kLanes);
    return {{packed_key(tile * kTileKeys), strips * scores_.key_strip_floats(),
             passes * (kTileKeys / kKeyRows)},
            {value_tile(tile), values_.layout().floats(),
             passes * ceil_div(call_.value_dim, Values::Product::kRows)}};
  }

  void pack_queries(const QueryRows& rows, float* packed, Softmax& softmax) const {
    if constexpr (kCentred) {
      if (call_.stored_query.present) {
        return scores_.pack_staged_queries(rows, staging_, packed, softmax);
      }
    }
    rows.read_queries(staging_.dense);
    scores_.pack_queries(staging_, packed, softmax);
  }

  void start_strip(int strip, const QueryRows& rows) const {
    clear(outputs_ + strip * output_floats(), output_floats());
    if (mask_.keys == 0) {  // There are no statistics.
      for (int row = 0; row < kLanes; ++row) softmax_[strip].start_row(row, 1);
      return;
    }
    pack_queries(rows, queries_ + strip * scores_.query_strip_floats(), softmax_[strip]);
    terms_.start_strip(strip, rows, softmax_[strip]);
    dropout_.start_strip(strip, rows);
  }

  template <int kStrips>
  void visit(const Pass& pass, int tile, NextTile& next) const {
    StripCuts cuts[kStrips];
    if (!pass.classify(terms_, tile, cuts)) return;

    const KeyRange keys = pass.keys(tile);
    const int count = round_up(keys.count, kKeyRows);
    Floats tile_max[kStrips];
    score<kStrips>(pass.first_strip, tile, count, tile_max, next.keys);

    Blend blends[kStrips];
    for (int i = 0; i < kStrips; ++i) {
      const int strip = pass.first_strip + i;
      float* scores = tile_scores_ + i * kScoreStride;
      terms_.apply(strip, keys, cuts[i], {scores, count, tile_max[i]});
      if (dropout_.present()) {
        weigh(strip, tile, count, scores, tile_max[i], blends[i],
              dropout_.draw(strip, {keys.first, count}));
      } else {
        weigh(strip, tile, count, scores, tile_max[i], blends[i], KeepAll{});
      }
      finish_as_strip<typename Values::Product>(scores, count / Values::Product::kGroup);
    }
    accumulate<kStrips>(pass.first_strip, tile, count, blends, next.values);
  }

  template <int kStrips>
  FOVEAL_NOINLINE void score(int first_strip, int tile, int count, Floats* tile_max,
                             Prefetcher& ahead) const {
    const float* queries = queries_ + first_strip * scores_.query_strip_floats();
    const typename Scores::template Scorer<kStrips> score_keys(scores_, queries, tile);
    for (int strip = 0; strip < kStrips; ++strip) tile_max[strip] = splat(-kInfinity);
    for (int key = 0; key < count; key += kKeyRows) {
      ahead.advance();
      float* scores = tile_scores_ + key * kLanes;
      Floats largest[kStrips];
      score_keys(packed_key(tile * kTileKeys + key),
                 [&](int row, int strip, Floats score) FOVEAL_INLINE_LAMBDA {
                   store(scores + strip * kScoreStride, row, score);
                   largest[strip] = max(score, row == 0 ? tile_max[strip] : largest[strip]);
                   if (row == kKeyRows - 1) tile_max[strip] = largest[strip];
                 });
    }
  }

  template <class Kept>
  FOVEAL_NOINLINE void weigh(int strip, int tile, int count, float* scores, const Floats& tile_max,
                             Blend& blend, Kept kept) const {
    const float* values = value_tile(tile);
    blend = softmax_[strip].template update<typename Values::Exp2>(
        tile_max, [&](auto weight_of) FOVEAL_INLINE_LAMBDA {
          return values_.weigh(values, scores, count, weight_of, kept);
        });
  }

  template <int kStrips>
  FOVEAL_NOINLINE void accumulate(int first_strip, int tile, int count, const Blend* blends,
                                  Prefetcher& ahead) const {
    using Product = typename Values::Product;
    const float* values = value_tile(tile);
    const int stride = output_floats();
    for (int channel = 0; channel < call_.value_dim; channel += Product::kRows) {
      ahead.advance();
      float* outputs = outputs_ + first_strip * stride + channel * kLanes;
      multiply<Product, kStrips, Start::zero, Values::kRunSteps>(
          {values + values_.layout().offset(channel)}, {tile_scores_, kScoreStride},
          count / Product::kGroup, [&](int row, int strip, Floats product) FOVEAL_INLINE_LAMBDA {
            float* output = outputs + strip * stride + row * kLanes;
            store(output,
                  multiply_add(product, blends[strip].add, load(output) * blends[strip].keep));
          });
    }
  }

  void finish_strip(int strip, const QueryRows& rows) const {
    const int width = padded(call_.value_dim);
    strip_to_rows(outputs_ + strip * output_floats(), width, staging_.dense);
    if (mask_.keys > 0) values_.restore(staging_.dense, rows.count(), softmax_[strip]);
    terms_.finish_strip(rows, softmax_[strip], staging_.dense);
    rows.write_outputs(staging_.dense);
  }

  const Call& call_;
  const Head& head_;
  Mask mask_;
  Arena packed_;
  Arena scratch_;
  SeenKeys seen_;
  Scores scores_;
  Values values_;
  float* key_strips_;
  float* value_tiles_;
  Staging staging_;
  float* tile_scores_;  ///< [kPanelStrips] strips of a tile's scores, and then of its weights.
  float* queries_;      ///< [kBlockStrips] packed strips.
  float* outputs_;      ///< [kBlockStrips] strips along V's channels.
  Softmax* softmax_;    ///< [kBlockStrips]
  BlockTerms terms_;
  BlockDropout dropout_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
