// cpu/amx/instructions.hpp in AVX-512, for processors without AMX. It traps where AMX would.
#pragma once

#include "cpu/amx/types.hpp"
#include "cpu/simd/avx512.hpp"

namespace foveal::cpu::amx {

inline thread_local TileConfig current_config{};
inline thread_local float tiles[8][16][16];

inline auto& tile(int index) {
  if (current_config.palette != 1 || current_config.rows[index] != 16) __builtin_trap();
  return tiles[index];
}

inline void load_config(const TileConfig& config) { current_config = config; }
inline void store_config(TileConfig& config) { config = current_config; }

template <int kTile>
void zero_tile() {
  __builtin_memset(tile(kTile), 0, sizeof(tiles[0]));
}

template <int kTile>
__attribute__((noinline)) void load_tile(const float* from, i64 stride_bytes) {
  for (int row = 0; row < 16; ++row)
    __builtin_memcpy(tile(kTile)[row], from + row * stride_bytes / 4, 64);
}

template <int kTile>
void store_tile(float (&to)[256]) {
  __builtin_memcpy(to, tile(kTile), sizeof(to));
}

template <Terms kTerms>
__m512 add_word(__m512 sum, __m512 row, __m512 strip) {
  using avx512::as;
  if (kTerms == Terms::bfloat16) return avx512::BFloat16Product::step(sum, strip, row);
  auto total = as<avx512::Integers>(sum);
  for (int shift = 0; shift < 32; shift += 8) {
    const auto signed_byte = [&](__m512 word) {
      return as<avx512::Integers>(as<avx512::Words>(word) << shift) >> 24;
    };
    total += signed_byte(row) * (signed_byte(strip) & (kTerms == Terms::both_signed ? -1 : 255));
  }
  return as<__m512>(total);
}

template <Terms kTerms, int kSums, int kRows, int kStrips>
__attribute__((noinline)) void multiply_tiles() {
  auto &sums = tile(kSums), &rows = tile(kRows), &strips = tile(kStrips);
  for (int i = 0; i < 16; ++i) {
    __m512 sum = avx512::load(sums[i]);
    for (int k = 0; k < 16; ++k)
      sum = add_word<kTerms>(sum, avx512::splat(rows[i][k]), avx512::load(strips[k]));
    avx512::store(sums[i], sum);
  }
}

}  // namespace foveal::cpu::amx
