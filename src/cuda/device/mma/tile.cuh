// Tiles in shared memory, and a warp's products with them.
#pragma once

#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda::mma {

using Matrices = Vector<u32, 4>;

/// A tile that is paneled(). Each load takes 16 rows from a multiple of 8, and 32 bytes of each.
/// An object is for one product: what it works out would otherwise take registers in all loops.
template <int Rows, int RowBytes>
class Tile {
 public:
  FOVEAL_DEVICE explicit Tile(const u8* bytes)
      : start_(ptx::shared_address(bytes)), thread_(thread_index()) {}

  /// In an array of them.
  FOVEAL_DEVICE Tile later(int tiles) const {
    Tile tile = *this;
    tile.start_ += tiles * Rows * RowBytes;
    return tile;
  }

  /// The tile's rows are those of the result.
  FOVEAL_DEVICE Matrices as_left(int row, int byte) const {
    return ptx::load_matrices(address(down_first(), row, byte));
  }
  /// Its rows are the result's columns: two right operands.
  FOVEAL_DEVICE Matrices as_right(int row, int byte) const {
    return ptx::load_matrices(address(across_first(), row, byte));
  }
  /// In these two, the product sums over its rows.
  FOVEAL_DEVICE Matrices as_left_transposed(int row, int byte) const {
    return ptx::load_transposed_matrices(address(across_first(), row, byte));
  }
  FOVEAL_DEVICE Matrices as_right_transposed(int row, int byte) const {
    return ptx::load_transposed_matrices(address(down_first(), row, byte));
  }

 private:
  static constexpr u32 kWidth = smaller(RowBytes, kPanelRowBytes);

  FOVEAL_DEVICE u32 down_first() const {
    return swizzled<kWidth>(thread_ % 16, thread_ / 16 % 2 * 16);
  }
  FOVEAL_DEVICE u32 across_first() const {
    return swizzled<kWidth>(thread_ % 8 + thread_ / 16 % 2 * 8, thread_ / 8 % 2 * 16);
  }

  /// Spelled out, so that the compiler sees what the loads of a lane have in common.
  FOVEAL_DEVICE u32 address(u32 of_lane, u32 row, u32 byte) const {
    return start_ + (of_lane ^ byte % kWidth) + (byte / kWidth * Rows + row) * kWidth;
  }

  u32 start_, thread_;
};

struct ProductShape {
  DType type;
  int bytes;       ///< Of each row of the left operand. It is rounded up to 32.
  int columns;     ///< Of the result: a multiple of 16.
  int strips = 1;  ///< Of 16 rows, which share the right operand.
  /// Whether long sums of large products must lose no more on Turing than elsewhere. Its products
  /// are half as deep, and so would be truncated twice as often.
  bool precise = false;
  /// Of the right operand. Otherwise the assembler starts more than it has registers for.
  int loads_at_once = kSm < 80 ? 4 : 16;
};

template <ProductShape Shape, class Sum>
FOVEAL_DEVICE void add_product(Sum* sums, const Matrices& left, u32 top, u32 bottom) {
  if constexpr (Shape.precise && kSm < 80) {
    Sum product[4] = {};
    ptx::mma<Shape.type>(product, left, top, bottom);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += product[i];
  } else {
    ptx::mma<Shape.type>(sums, left, top, bottom);
  }
}

/// Adds to sums(strip, column), a fragment of eight columns, the product of left(strip, byte) and
/// right(column, byte). It asks for each of those once.
template <ProductShape Shape, class Sums, class Left, class Right>
FOVEAL_DEVICE void multiply(Sums sums, Left left, Right right) {
  FOVEAL_UNROLL
  for (int byte = 0; byte < Shape.bytes; byte += 32) {
    Matrices lefts[Shape.strips];
    FOVEAL_UNROLL
    for (int strip = 0; strip < Shape.strips; ++strip) lefts[strip] = left(strip, byte);
    FOVEAL_UNROLL
    for (int column = 0; column < Shape.columns; column += 16) {
      const Matrices rights = right(column, byte);
      if constexpr (Shape.columns > 16) {
        const int loads = byte / 32 * (Shape.columns / 16) + column / 16;
        if (loads % Shape.loads_at_once == 1) ptx::keep_order();
      }
      FOVEAL_UNROLL
      for (int strip = 0; strip < Shape.strips; ++strip) {
        add_product<Shape>(sums(strip, column), lefts[strip], rights[0], rights[1]);
        add_product<Shape>(sums(strip, column + 8), lefts[strip], rights[2], rights[3]);
      }
    }
  }
}

/// A left operand that is in registers already.
FOVEAL_DEVICE Matrices matrices_at(const u32* words, int byte) {
  words += byte / 8;
  return {words[0], words[1], words[2], words[3]};
}

/// How a block's threads share a Tile of 16-bit tokens: each has the same eight channels of several
/// tokens. Neighbouring lanes take the same token, or with `ByChannels` the same channels.
template <int Tokens, int Dim, int Threads, bool ByChannels = false>
struct Chunks {
  static constexpr int kRowBytes = round_up(2 * Dim, kPanelRowBytes);
  static constexpr u32 kPerToken = tile_dim_of(Dim, Dim) / 8;
  /// Of one warp, that take the same token.
  static constexpr u32 kLanes = ByChannels ? kPerToken / (Threads / 32) : kPerToken;
  static constexpr int kTokenStep = Threads / kPerToken;
  static constexpr int kCount = Tokens / kTokenStep;

  u32 thread = thread_index();

  FOVEAL_DEVICE int channel() const {
    return 8 * (thread % kLanes + (ByChannels ? thread / 32 * kLanes : 0));
  }
  FOVEAL_DEVICE int token(int i) const {
    return thread % (ByChannels ? 32 : Threads) / kLanes + i * kTokenStep;
  }

  FOVEAL_DEVICE bool has_numbers() const { return Dim == 8 * kPerToken || channel() < Dim; }
  /// A product takes 16 channels at a time, so the last eight may have to be zeros.
  FOVEAL_DEVICE bool is_stored() const {
    return round_up(Dim, 16) == 8 * kPerToken || channel() < round_up(Dim, 16);
  }

  FOVEAL_DEVICE int offset(int i) const {
    const int tokens = i * kTokenStep;
    return paneled<Tokens, kRowBytes>(token(0) + tokens % 8, 2 * channel()) +
           tokens / 8 * 8 * kPanelRowBytes;
  }
};

}  // namespace foveal::cuda::mma
