// Attention of a few queries, which is bound by reading K and V. Where cpu/routines.hpp has tiles
// to pack, this has pieces of a head's keys to attend to; its last stage joins their results.
#pragma once

#include "cpu/tiled/block.hpp"
#include "cpu/tiled/few_rows.hpp"
#include "cpu/tiled/scores.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// One thread's view of one head. A panel is one strip.
class Decode {
 public:
  explicit Decode(const HeadTask& task)
      : call_(task.call),
        head_(task.head),
        width_(padded(call_.dim)),
        value_width_(padded(call_.value_dim)),
        tiles_(ceil_div(head_.sequence.mask.keys, kTileKeys)),
        strips_(ceil_div<i64>(QueryRows::total(call_, head_), kLanes)),
        packed_(task.packed),
        scratch_(task.scratch),
        seen_(call_, head_, packed_),
        softmax_(packed_.take<Softmax>(results())),
        outputs_(packed_.take(results() * kLanes * value_width_)),
        staging_{scratch_.take(kRunKeys * larger(width_, value_width_)),
                 scratch_.take(kLanes * width_)},
        queries_(scratch_.take((kMaxBlockPanels + 1) * kLanes * width_)),
        scores_(scratch_.take(kMaxBlockPanels * kScoreStride)),
        terms_(call_, head_, kMaxBlockPanels, scratch_) {}

  [[nodiscard]] Geometry geometry() const {
    return {.needs_statistics = false,
            .key_tiles = pieces(),
            .panels = strips_,
            .packed_bytes = packed_.used_bytes(),
            .scratch_bytes = scratch_.used_bytes()};
  }

  void attend_piece(int piece) const {
    const auto edge = [&](int i) { return static_cast<int>(i64{tiles_} * i / pieces()); };
    for (int tile = edge(piece); tile < edge(piece + 1); ++tile) seen_.find(tile);
    for (i64 first = 0; first < strips_; first += kMaxBlockPanels) {
      const Block<1> block(call_, head_, first, kMaxBlockPanels);
      const i64 result = piece * strips_ + first;
      int rows[kMaxBlockPanels];
      for (int strip = 0; strip < block.strips(); ++strip)
        rows[strip] = start_strip(strip, block.rows(strip), result + strip);
      for (int tile = edge(piece); tile < edge(piece + 1); ++tile) {
        if (seen_.count(tile) > 0) visit(block, rows, tile, result);
      }
    }
  }

  /// Every query has been read by now, so the output may be Q itself.
  void join_pieces(i64 first_strip, int strips) const {
    for (i64 strip = first_strip; strip < first_strip + strips; ++strip) {
      const QueryRows rows(call_, head_, strip * kLanes);
      if (pieces() == 0) {
        for (int row = 0; row < kLanes; ++row) softmax_[strip].start_row(row, 1);
      }
      for (int piece = 1; piece < pieces(); ++piece) {
        const i64 other = piece * strips_ + strip;
        const Blend blend = softmax_[strip].join(softmax_[other]);
        for (int row = 0; row < rows.count(); ++row) {
          float* own = output(strip, row);
          for (int d = 0; d < value_width_; d += kLanes) {
            store(own + d, multiply_add(load(output(other, row) + d), splat(blend.add[row]),
                                        load(own + d) * splat(blend.keep[row])));
          }
        }
      }
      terms_.finish_strip(rows, softmax_[strip], output(strip, 0));
      rows.write_outputs(output(strip, 0));
    }
  }

 private:
  static constexpr int kPieceTiles = 4;
  static constexpr i64 kMaxPieces = 64;
  /// Of all pieces of a head, unless one piece has more.
  static constexpr i64 kMaxResultStrips = 256;

  /// They follow from the head alone, so that no result depends on the threads or the batch.
  [[nodiscard]] int pieces() const {
    return strips_ == 0 || tiles_ == 0 ? 0 : static_cast<int>(results() / strips_);
  }
  /// The strips for which there is room: never fewer for a longer head.
  [[nodiscard]] i64 results() const {
    const i64 wanted = smaller<i64>(kMaxPieces, ceil_div(tiles_, kPieceTiles));
    return larger(strips_, smaller(kMaxResultStrips, wanted * strips_));
  }

  [[nodiscard]] float* output(i64 result, int row) const {
    return outputs_ + (result * kLanes + row) * value_width_;
  }
  [[nodiscard]] float* query(int strip, int row) const {
    return queries_ + (strip * kLanes + row) * width_;
  }
  [[nodiscard]] float* scores(int strip, int key) const {
    return scores_ + strip * kScoreStride + key * kLanes;
  }

  /// Returns its rows.
  int start_strip(int strip, const QueryRows& rows, i64 result) const {
    float* packed = query(kMaxBlockPanels, 0);
    clear(packed, kLanes * width_);
    rows.read_queries(staging_.dense);
    FloatScores<Float32Product>(call_.dim, call_.scale)
        .pack_queries(staging_, packed, softmax_[result]);
    strip_to_rows(packed, width_, query(strip, 0));
    terms_.start_strip(strip, rows, softmax_[result]);
    clear(output(result, 0), round_up(rows.count(), 4) * value_width_);
    clear(scores(strip, 0), kScoreStride);  // The spare lanes are never scored.
    return rows.count();
  }

  void visit(const Block<1>& block, const int* rows, int tile, i64 first_result) const {
    StripCuts cuts[kMaxBlockPanels];
    int counts[kMaxBlockPanels]{};
    int count = 0;
    for (const Pass& pass : block) {
      if (!pass.classify(terms_, tile, cuts + pass.first_strip)) continue;
      counts[pass.first_strip] = round_up(pass.keys(tile).count, kRunKeys);
      count = larger(count, counts[pass.first_strip]);
    }
    // Calls use<kRows>(strip, row, key) while the run of tokens from `key` on is in staging_.dense.
    const auto for_each_run = [&](const TokenLoader& tokens, auto use) {
      for (int key = 0; key < count; key += kRunKeys) {
        tokens.read(tile * kTileKeys + key, kRunKeys, staging_.dense);
        for (int strip = 0; strip < block.strips(); ++strip) {
          if (key >= counts[strip]) continue;
          for_each_row_group(rows[strip], [&]<int kRows>(int row) {
            use.template operator()<kRows>(strip, row, key);
          });
        }
      }
    };

    for_each_run(
        TokenLoader::keys(call_, head_, seen_), [&]<int kRows>(int strip, int row, int key) {
          score_rows<kRows>(query(strip, row), staging_.dense, width_, scores(strip, key) + row);
        });
    for (const Pass& pass : block) {
      const int strip = pass.first_strip;
      if (counts[strip] == 0) continue;
      Floats tile_max;
      const StripScores own{scores(strip, 0), counts[strip], tile_max};
      own.transform([](int, Floats score) FOVEAL_INLINE_LAMBDA { return score; });
      terms_.apply(strip, pass.keys(tile), cuts[strip], own);
      weigh(own, rows[strip], first_result + strip);
    }
    for_each_run(TokenLoader::values(call_, head_, seen_),
                 [&]<int kRows>(int strip, int row, int key) {
                   add_values<kRows>(scores(strip, key) + row, staging_.dense, value_width_,
                                     output(first_result + strip, row));
                 });
  }

  /// Replaces the scores by their shares of the weight so far, so that no sum exceeds the values.
  FOVEAL_NOINLINE void weigh(const StripScores& strip, int rows, i64 result) const {
    float* const weights = strip.scores;
    const Blend blend =
        softmax_[result].update<FineExp2>(strip.largest, [&](auto weight_of) FOVEAL_INLINE_LAMBDA {
          Floats sums[2]{zeros(), zeros()};
          for (int key = 0; key < strip.count; key += 2) {
            FOVEAL_UNROLL
            for (int i = 0; i < 2; ++i) {
              const Floats weight = weight_of(load(weights, key + i));
              store(weights, key + i, weight);
              sums[i] = sums[i] + weight;
            }
          }
          return TileWeights{sums[0] + sums[1], splat(1)};
        });
    for (int key = 0; key < strip.count; ++key) store(weights, key, load(weights, key) * blend.add);
    for (int row = 0; row < rows; ++row) scale(output(result, row), value_width_, blend.keep[row]);
  }

  const Call& call_;
  const Head& head_;
  int width_, value_width_, tiles_;
  i64 strips_;
  Arena packed_;
  Arena scratch_;
  SeenKeys seen_;
  Softmax* softmax_;  ///< [piece][strip]
  float* outputs_;    ///< Likewise, as dense rows.
  Staging staging_;
  float* queries_;  ///< The dense rows of a block, and one packed strip.
  float* scores_;   ///< [kMaxBlockPanels] strips of a tile's scores, and then of its weights.
  BlockTerms terms_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
