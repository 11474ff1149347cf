// AMX's instructions, on eight tiles of 16 rows of 64 bytes. They are assembly because GCC's
// intrinsics do not tell the compiler that they touch memory.
#pragma once

#include "cpu/amx/types.hpp"

namespace foveal::cpu::amx {

FOVEAL_INLINE void load_config(const TileConfig& config) {
  asm volatile("ldtilecfg %0" : : "m"(config));
}

FOVEAL_INLINE void store_config(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }

template <int kTile>
FOVEAL_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FOVEAL_INLINE void load_tile(const float* from, i64 stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
FOVEAL_INLINE void store_tile(float (&to)[256]) {
  asm volatile("tilestored %%tmm%c3, (%1,%2,1)" : "=m"(to) : "r"(to), "r"(i64{64}), "i"(kTile));
}

/// sums[i][j] += the dot product of word k of rows[i] and word j of strips[k], over all k.
template <Terms kTerms, int kSums, int kRows, int kStrips>
FOVEAL_INLINE void multiply_tiles() {
#define FOVEAL_MULTIPLY(name) \
  asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kStrips))
  if constexpr (kTerms == Terms::bfloat16) FOVEAL_MULTIPLY("tdpbf16ps");
  if constexpr (kTerms == Terms::both_signed) FOVEAL_MULTIPLY("tdpbssd");
  if constexpr (kTerms == Terms::rows_signed) FOVEAL_MULTIPLY("tdpbsud");
#undef FOVEAL_MULTIPLY
}

}  // namespace foveal::cpu::amx
