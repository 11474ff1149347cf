// The products of AVX-512, with the same words, on AMX's tiles.
#pragma once

#include FOVEAL_AMX_HEADER

#include "cpu/tiled/multiply.hpp"

namespace foveal::cpu::amx {

using avx512::Floats;
using avx512::kLanes;

/// Shapes the tiles for as long as it lives. Libraries such as oneDNN remember the shapes that they
/// last gave a thread, so those are put back.
class TileScope {
 public:
  FOVEAL_INLINE TileScope() {
    static constexpr TileConfig kWholeTiles{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    store_config(before_);
    load_config(kWholeTiles);
  }
  FOVEAL_INLINE ~TileScope() { load_config(before_); }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;

 private:
  TileConfig before_{};
};

/// Tiles 0 to 2 hold sums, 3 to 5 strips, and 6 and 7 rows. Tiles are not renamed, so a load waits
/// for the last product that read its tile; three strips give each product the time to finish.
template <class VectorProduct, Terms kTerms>
struct TileProduct : VectorProduct {
  static constexpr int kRows = kLanes;
  static constexpr int kBlockSteps = kLanes;
  using Scope = TileScope;

  /// As cpu::multiply(), on whole blocks of steps unless the rows are dense.
  template <int kStrips, int kRowWords, class Use>
  static FOVEAL_INLINE void multiply(const float* rows, avx512::Strips strips, int steps, Use use) {
    static_assert(kStrips <= 3);
    constexpr int kAlong = kRowWords == 0 ? kBlockWords : kBlockSteps;
    constexpr int kApart = kRowWords == 0 ? kBlockSteps : kRowWords;
    each_strip<kStrips>([]<int kStrip>() FOVEAL_INLINE_LAMBDA { zero_tile<kStrip>(); });
    for (; steps >= 2 * kBlockSteps; steps -= 2 * kBlockSteps) {
      add_block<kStrips, 6>(rows, kApart, strips);
      add_block<kStrips, 7>(rows + kAlong, kApart, {strips.words + kBlockWords, strips.stride});
      rows += 2 * kAlong;
      strips.words += 2 * kBlockWords;
    }
    if (steps >= kBlockSteps) {
      add_block<kStrips, 6>(rows, kApart, strips);
      rows += kAlong;
      strips.words += kBlockWords;
    }
    if (kRowWords != 0 && steps % kBlockSteps != 0)
      add_part<kStrips>(rows, kApart, strips, steps % kBlockSteps);

    alignas(64) float sums[kStrips][kBlockWords];
    each_strip<kStrips>([&]<int kStrip>()
                            FOVEAL_INLINE_LAMBDA { store_tile<kStrip>(sums[kStrip]); });
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        const auto sum = VectorProduct::as_sum(avx512::load(sums[strip], row));
        use(row, strip, VectorProduct::to_floats(sum));
      }
    }
  }

 private:
  static constexpr int kBlockWords = kBlockSteps * kLanes;

  template <int kStrips, class Work>
  static FOVEAL_INLINE void each_strip(Work work) {
    work.template operator()<0>();
    if constexpr (kStrips > 1) work.template operator()<1>();
    if constexpr (kStrips > 2) work.template operator()<2>();
  }

  template <int kStrips, int kRowTile>
  static FOVEAL_INLINE void add_block(const float* rows, int apart, avx512::Strips strips) {
    load_tile<kRowTile>(rows, apart * i64{sizeof(float)});
    each_strip<kStrips>([&]<int kStrip>() FOVEAL_INLINE_LAMBDA {
      load_tile<3 + kStrip>(strips.words + kStrip * strips.stride, sizeof(Floats));
      multiply_tiles<kTerms, kStrip, kRowTile, 3 + kStrip>();
    });
  }

  /// What lies past the last step may be NaN, so both operands are copied.
  template <int kStrips>
  static FOVEAL_NOINLINE void add_part(const float* rows, int apart, avx512::Strips strips,
                                       int steps) {
    alignas(64) float copies[1 + kStrips][kBlockWords]{};
    for (int step = 0; step < steps; ++step) {
      for (int row = 0; row < kRows; ++row)
        __builtin_memcpy(&copies[0][row * kBlockSteps + step], rows + row * apart + step, 4);
      for (int strip = 0; strip < kStrips; ++strip)
        avx512::store(copies[1 + strip], step,
                      avx512::load(strips.words + strip * strips.stride, step));
    }
    add_block<kStrips, 7>(copies[0], kBlockSteps, {copies[1], kBlockWords});
  }
};

using BFloat16Product = TileProduct<avx512::BFloat16Product, Terms::bfloat16>;
using WeightProduct = TileProduct<avx512::Int8Product, Terms::rows_signed>;

/// Q's codes can stay signed, so no sum needs a start.
struct ScoreProduct : TileProduct<avx512::Int8Product, Terms::both_signed> {
  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return avx512::pack_signed<avx512::Int8Product>(terms);
  }
  static FOVEAL_INLINE Floats to_signed(Floats word) { return word; }
};

}  // namespace foveal::cpu::amx
