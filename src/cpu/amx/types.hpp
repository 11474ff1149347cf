#pragma once

#include "common/portability.hpp"

namespace foveal::cpu::amx {

struct alignas(64) TileConfig {
  u8 palette;  ///< 0 releases the tiles.
  u8 reserved[15];
  u16 row_bytes[16];
  u8 rows[16];
};

/// Of the words of the rows and of the strips.
enum class Terms { bfloat16, both_signed, rows_signed };

}  // namespace foveal::cpu::amx
