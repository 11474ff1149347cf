// Dense rows of floats: from and to rows of any type and stride, and from and to strips.
#pragma once

#include <cstring>

#include "common/stored_tokens.hpp"
#include "cpu/tiled/vectors.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// Dense rows are padded with zeros to a multiple of this, which every kLanes divides.
inline constexpr int kChannelPadding = 16;

FOVEAL_INLINE constexpr int padded(int dim) { return round_up(dim, kChannelPadding); }

/// Strips a multiple of 4 KiB apart would make a load from one wait for a store to another.
FOVEAL_INLINE constexpr int spaced_strip_floats(int vectors) {
  return (padded(vectors) + 1) * kLanes;
}

/// Between the strips of a tile's scores.
inline constexpr int kScoreStride = spaced_strip_floats(kTileKeys);

inline constexpr int kRowsAhead = 16;

/// Rows lie far apart when heads are nested inside tokens, and the processor does not foresee that.
FOVEAL_INLINE void prefetch_row(const std::byte* row, i64 stride_bytes, int dim) {
  if (stride_bytes > i64{sizeof(float)}) return;
  for (i64 byte = 0; byte < dim * stride_bytes; byte += kLineBytes) prefetch(row + byte);
}

template <DType kType>
struct Element {
  static constexpr bool kHalf = kType == DType::float16 || kType == DType::bfloat16;
  static constexpr int kBytes = kType == DType::float32 ? 4 : kHalf ? 2 : 1;

  /// The float16 that a byte stands for; for E4M3, one 256 times smaller. A boolean is read as a
  /// mask's term: 0 or -inf.
  static FOVEAL_INLINE u16 widen(u16 code) {
    if constexpr (kType == DType::boolean) return code == 0 ? 0xFC00 : 0;
    if constexpr (kType == DType::float8_e5m2) return static_cast<u16>(code << 8);
    return (code & 0x7F) == 0x7F ? 0x7E00 : static_cast<u16>((code + (code & 0x80)) << 7);
  }

  static FOVEAL_INLINE Floats read(const std::byte* from) {
    if constexpr (kType == DType::float16) return load_float16(from);
    if constexpr (kType == DType::bfloat16) return load_bfloat16(from);
    return load(reinterpret_cast<const float*>(from));
  }

  static FOVEAL_INLINE void write(std::byte* to, Floats x) {
    if constexpr (kType == DType::float16) store_float16(to, x);
    if constexpr (kType == DType::bfloat16) store_bfloat16(to, x);
    if constexpr (kType == DType::float32) store(reinterpret_cast<float*>(to), x);
  }

  /// Many bytes are widened at a time, in a loop that compilers vectorise.
  FOVEAL_NOINLINE static void read_bytes(const std::byte* row, i64 stride_bytes, int dim,
                                         float* dense) {
    constexpr int kRun = 128;
    const Floats factor = splat(kType == DType::float8_e4m3fn ? 256 : 1);
    for (int first = 0; first < dim; first += kRun) {
      const int count = smaller(kRun, dim - first);
      const auto* codes = reinterpret_cast<const u8*>(row + first * stride_bytes);
      u16 halves[kRun];
      if (stride_bytes == 1) {
        for (int i = 0; i < count; ++i) halves[i] = widen(codes[i]);
      } else {
        for (int i = 0; i < count; ++i) halves[i] = widen(codes[i * stride_bytes]);
      }
      for (int i = count; i < padded(count); ++i) halves[i] = 0;
      for (int i = 0; i < count; i += kChannelPadding) {
        for (int d = i; d < i + kChannelPadding; d += kLanes) {
          store(dense + first + d, load_float16(halves + d) * factor);
        }
      }
    }
  }

  /// Fills dense[padded(dim)].
  static void read_row(const std::byte* row, i64 stride_bytes, int dim, float* dense) {
    if constexpr (kBytes == 1) return read_bytes(row, stride_bytes, dim, dense);
    const int in_place = stride_bytes == kBytes ? dim - dim % kLanes : 0;
    for (int d = 0; d < in_place; d += kLanes) store(dense + d, read(row + d * kBytes));
    for (int d = in_place; d < padded(dim); d += kLanes) {
      alignas(float) std::byte gathered[kLanes * kBytes]{};
      for (int i = 0; i < smaller(kLanes, dim - d); ++i) {
        std::memcpy(gathered + i * kBytes, row + (d + i) * stride_bytes, kBytes);
      }
      store(dense + d, read(gathered));
    }
  }

  /// For FP8.
  static void write_codes(std::byte* row, i64 stride_bytes, int dim, const float* dense) {
    auto* codes = reinterpret_cast<u8*>(row);
    if (stride_bytes == 1) {
      for (int i = 0; i < dim; ++i) codes[i] = encode_float8<kType>(dense[i]);
    } else {
      for (int i = 0; i < dim; ++i) codes[i * stride_bytes] = encode_float8<kType>(dense[i]);
    }
  }

  static void write_row(std::byte* row, i64 stride_bytes, int dim, const float* dense) {
    if constexpr (kBytes == 1) return write_codes(row, stride_bytes, dim, dense);
    const int in_place = stride_bytes == kBytes ? dim - dim % kLanes : 0;
    for (int d = 0; d < in_place; d += kLanes) write(row + d * kBytes, load(dense + d));
    for (int d = in_place; d < dim; d += kLanes) {
      alignas(float) std::byte narrowed[kLanes * kBytes];
      write(narrowed, load(dense + d));
      for (int i = 0; i < smaller(kLanes, dim - d); ++i) {
        std::memcpy(row + (d + i) * stride_bytes, narrowed + i * kBytes, kBytes);
      }
    }
  }
};

/// For the types that an output may have.
template <class Use>
FOVEAL_INLINE void with_wide_element(DType dtype, Use use) {
  if (dtype == DType::float16) return use(Element<DType::float16>{});
  if (dtype == DType::bfloat16) return use(Element<DType::bfloat16>{});
  return use(Element<DType::float32>{});
}

template <class Use>
FOVEAL_INLINE void with_element(DType dtype, Use use) {
  if (dtype == DType::boolean) return use(Element<DType::boolean>{});
  if (dtype == DType::float8_e4m3fn) return use(Element<DType::float8_e4m3fn>{});
  if (dtype == DType::float8_e5m2) return use(Element<DType::float8_e5m2>{});
  return with_wide_element(dtype, use);
}

/// The codes that only a cache has: int8, or eight of 4 bits in an int32.
template <DType kType>
struct IntegerCodes {
  /// Fills dense[padded(dim)].
  static FOVEAL_INLINE void read_row(const std::byte* row, i64 stride_bytes, int dim,
                                     float* dense) {
    constexpr int kCodes = channels_per_element(kType);
    constexpr int kBytes = kType == DType::int8 ? 1 : 4;
    constexpr int kRunElements = kChannelPadding / kCodes;
    const auto widen = [&](const std::byte* run, int d) FOVEAL_INLINE_LAMBDA {
      FOVEAL_UNROLL
      for (int i = 0; i < kChannelPadding; i += kLanes)
        store(dense + d + i, kType == DType::int8 ? load_int8(run + i) : load_nibbles(run, i));
    };
    const int in_place = stride_bytes == kBytes ? dim - dim % kChannelPadding : 0;
    for (int d = 0; d < in_place; d += kChannelPadding) widen(row + d / kCodes * kBytes, d);
    for (int d = in_place; d < dim; d += kChannelPadding) {
      std::byte gathered[kRunElements * kBytes]{};
      for (int i = 0; i < smaller(kRunElements, (dim - d) / kCodes); ++i)
        std::memcpy(gathered + i * kBytes, row + (d / kCodes + i) * stride_bytes, kBytes);
      widen(gathered, d);
    }
  }
};

/// For the types that K and V may have.
template <class Use>
FOVEAL_INLINE void with_stored_element(DType dtype, Use use) {
  if (dtype == DType::int8) return use(IntegerCodes<DType::int8>{});
  if (dtype == DType::int32) return use(IntegerCodes<DType::int32>{});
  return with_element(dtype, use);
}

FOVEAL_INLINE void clear(float* dense, int floats) {
  for (int i = 0; i < floats; i += kLanes) store(dense + i, zeros());
}

FOVEAL_INLINE void scale(float* dense, int floats, float factor) {
  for (int i = 0; i < floats; i += kLanes) store(dense + i, load(dense + i) * splat(factor));
}

FOVEAL_INLINE void transpose_square(const float* from, int from_stride, float* to, int to_stride) {
  Floats square[kLanes];
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

/// From dense[kLanes][width] to a strip of `width` vectors, and back.
FOVEAL_NOINLINE inline void rows_to_strip(const float* dense, int width, float* strip) {
  for (int d = 0; d < width; d += kLanes) {
    transpose_square(dense + d, width, strip + d * kLanes, kLanes);
  }
}

FOVEAL_NOINLINE inline void strip_to_rows(const float* strip, int width, float* dense) {
  for (int d = 0; d < width; d += kLanes) {
    transpose_square(strip + d * kLanes, kLanes, dense + d, width);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
