// A warp's query rows, and their attention to one slice after another.
//
// Rows are few, so both products are taken transposed: the 16 rows of a tensor-core product are
// keys or channels, and its 8 columns are query rows. A lane has two columns of each strip.
#pragma once

#include "cuda/device/decode/line.cuh"
#include "cuda/device/decode/parts.cuh"
#include "cuda/device/decode/slices.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/single_score.cuh"

namespace foveal::cuda::decode {

template <DecodeConfig Config>
class WarpRows {
 public:
  using Keys = Slice<Config.keys(), Config.element()>;
  using Values = Slice<Config.values(), Config.element()>;

  /// `first_row` is counted within the segment's block. Those past its end see nothing.
  FOVEAL_DEVICE WarpRows(const DecodeParams& params, const Segment& segment, int key_head,
                         int first_row)
      : terms_(known_terms(params.terms)) {
    const RowBlock& block = segment.seam.block;
    // Float16 cannot overflow a product, and has no exponents to spare.
    const float early = Config.element() == DType::bfloat16 ? early_scale(terms_) : 1;
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config.strips; ++strip) {
      const int own = first_row + strip * kStripRows + lane() / 4;
      read_query(RowPlace(params, block, key_head, own).in(params.query, block), own < block.rows,
                 early, queries_[strip]);
      FOVEAL_UNROLL
      for (int column = 0; column < 2; ++column) {
        const int index = first_row + row_in_warp(strip, column);
        const RowPlace place(params, block, key_head, index);
        Row& row = rows_[strip][column];
        row = {ScoreRow::outside(), {block.batch, place.head, block.first_query + place.query}};
        if (index >= block.rows || block.sequence < 0) continue;
        row.scores = ScoreRow::of(terms_, segment.sequence.reach_of(block.sequence, place.query),
                                  place.head, key_head);
        if constexpr (Config.element() != DType::bfloat16) row.scores.factor *= early_scale(terms_);
      }
    }
  }

  FOVEAL_DEVICE void attend(const Keys& keys, const Values& values, int first_key) {
    float scores[Config.strips][4], odd_steps[Config.strips][4];  // Two chains wait half as long.
    FOVEAL_UNROLL
    for (int i = 0; i < 4 * Config.strips; ++i) scores[i / 4][i % 4] = odd_steps[i / 4][i % 4] = 0;
    keys.for_each_key_step([&](int step, const Vector<u32, 4>& matrices) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config.strips; ++strip) {
        ptx::mma<Config.element()>(step % 2 == 0 ? scores[strip] : odd_steps[strip], matrices,
                                   queries_[strip][2 * step], queries_[strip][2 * step + 1]);
      }
    });

    bool seen[2] = {}, rises = false;
    FOVEAL_UNROLL
    for (int i = 0; i < 4 * Config.strips; ++i) {
      const int strip = i / 4, half = i / 2 % 2;
      float& score = scores[strip][i % 4];
      const Score found = score_at(rows_[strip][i % 2], first_key + lane() / 4 + 8 * half,
                                   score + odd_steps[strip][i % 4]);
      score = found.seen ? found.value : -infinity();
      seen[half] |= found.seen;
      rises |= score > rows_[strip][i % 2].mass.top;
    }
    if (__any_sync(kAllLanes, rises)) raise_tops(scores);

    u32 weights[Config.strips][2];
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * Config.strips; ++i) {
      float pair[2];
      FOVEAL_UNROLL
      for (int column = 0; column < 2; ++column) {
        Mass& mass = rows_[i / 2][column].mass;
        pair[column] = weight_of(scores[i / 2][i % 2 * 2 + column], mass.top);
        mass.sum += pair[column];
      }
      weights[i / 2][i % 2] =
          ptx::transpose_matrix(ptx::pack_pair<Config.element()>(pair[0], pair[1]));
    }

    const u32 kept[2] = {kept_of(seen[0]), kept_of(seen[1])};
    values.for_each_value_step([&](int step, Vector<u32, 4> matrices) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) matrices[i] &= kept[i / 2];
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config.strips; ++strip)
        ptx::mma<Config.element()>(output_[strip][step], matrices, weights[strip][0],
                                   weights[strip][1]);
    });
  }

  /// To rows of Config.result_floats().
  FOVEAL_DEVICE void write_results(float* results) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * Config.strips; ++i) {
      const int strip = i / 2, column = i % 2;
      float* row = results + row_in_warp(strip, column) * Config.result_floats();
      FOVEAL_UNROLL
      for (int j = 0; j < 2 * Values::kSteps; ++j)
        row[Values::value_channel(j)] = output_[strip][j / 2][j % 2 * 2 + column];
      Mass mass = rows_[strip][column].mass;
      mass.sum = over_keys(mass.sum, [](float a, float b) { return a + b; });
      if (lane() < 4) store(row + Config.values().padded_dim(), mass);
    }
  }

 private:
  struct Row {
    ScoreRow scores;
    ScorePlace place;
    Mass mass;  ///< The sum is of this lane's keys.
  };

  static FOVEAL_DEVICE int lane() { return threadIdx.x % 32; }
  static FOVEAL_DEVICE int row_in_warp(int strip, int column) {
    return strip * kStripRows + lane() % 4 * 2 + column;
  }

  static FOVEAL_DEVICE ScoreTerms known_terms(ScoreTerms terms) {
    terms.mask.present = Config.mask;
    terms.bias.present = Config.bias;
    terms.alibi_slopes.present = Config.alibi;
    if constexpr (!Config.bias) terms.bias_before_scale = false;
    if constexpr (!Config.softcap) terms.softcap = 0;
    if constexpr (!Config.scaled) terms.query_scale.present = terms.key_scale.present = false;
    return terms;
  }

  /// Over the eight lanes that have the same rows.
  template <class Combine>
  static FOVEAL_DEVICE float over_keys(float x, Combine combine) {
    FOVEAL_UNROLL
    for (int lanes = 4; lanes < 32; lanes *= 2)
      x = combine(x, __shfl_xor_sync(kAllLanes, x, lanes));
    return x;
  }

  static FOVEAL_DEVICE void read_query(const u8* token, bool exists, float factor,
                                       u32 (&pairs)[2 * Keys::kSteps]) {
    constexpr int kCount = Config.cache.keys.word_channels();
    constexpr int kBytes = bytes_of(Config.input);
    FOVEAL_UNROLL
    for (int first = 0; first < 2 * Keys::kSteps; first += kCount / 2) {
      const int channel = Keys::key_channel(first);
      Channels<Config.element(), kCount> run{};
      if (exists && (Config.key_dim == 16 * Keys::kSteps || channel < Config.key_dim))
        run = load_channels<Config.input, kCount>(token + kBytes * channel);
      FOVEAL_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        pairs[first + i] =
            Config.element() == DType::bfloat16
                ? ptx::pack_pair<Config.element()>(run[2 * i] * factor, run[2 * i + 1] * factor)
                : run.pairs[i];
      }
    }
  }

  FOVEAL_DEVICE Score score_at(const Row& row, int key, float product) const {
    if constexpr (Config.with_terms()) {
      return score_of(terms_, row.scores, {row.place.batch, row.place.head, row.place.query, key},
                      product);
    } else {
      const QueryReach& reach = row.scores.reach;
      return {key >= reach.key_begin && key < reach.key_end, product * row.scores.factor};
    }
  }

  FOVEAL_DEVICE void raise_tops(const float (&scores)[Config.strips][4]) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * Config.strips; ++i) {
      const int strip = i / 2, column = i % 2;
      Mass& mass = rows_[strip][column].mass;
      const float own = fmaxf(mass.top, fmaxf(scores[strip][column], scores[strip][2 + column]));
      const float top = over_keys(own, [](float a, float b) { return fmaxf(a, b); });
      const float decay = weight_of(mass.top, top);
      mass = {top, mass.sum * decay};
      FOVEAL_UNROLL
      for (int j = 0; j < 2 * Values::kSteps; ++j)
        output_[strip][j / 2][j % 2 * 2 + column] *= decay;
    }
  }

  /// A weight of 0 would not hide a NaN in V. Of eight keys, this keeps those of the lane's pair
  /// that some row sees.
  static FOVEAL_DEVICE u32 kept_of(bool seen) {
    if constexpr (!Config.hides_keys()) return 0xFFFFFFFF;
    const u32 lanes = __ballot_sync(kAllLanes, seen) >> lane() % 4 * 8;
    return ((lanes & 0x0F) != 0 ? 0xFFFF : 0) | ((lanes & 0xF0) != 0 ? 0xFFFF0000 : 0);
  }

  const ScoreTerms terms_;
  u32 queries_[Config.strips][2 * Keys::kSteps];
  Row rows_[Config.strips][2];
  float output_[Config.strips][Values::kSteps][4] = {};
};

}  // namespace foveal::cuda::decode
