// Words of 16-bit and FP8 codes.
#pragma once

#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

/// The first number goes into the lowest bits.
template <DType Type>
FOVEAL_DEVICE u32 encode_word(const float* x) {
  if constexpr (Type == DType::float32) {
    return bits_of(x[0]);
  } else if constexpr (bytes_of(Type) == 2) {
    return ptx::pack_pair<Type>(x[0], x[1]);
  } else {
    return ptx::pack_float8<Type>(x[0], x[1], x[2], x[3]);
  }
}

template <DType Type>
FOVEAL_DEVICE float decode_from(u32 word, int index) {
  if constexpr (Type == DType::float32) {
    return float_from_bits(word);
  } else if constexpr (bytes_of(Type) == 2) {
    return ptx::unpack_pair<Type>(word, index);
  } else {
    return ptx::unpack_pair<DType::float16>(ptx::unpack_float8<Type>(word >> index / 2 * 16),
                                            index % 2);
  }
}

/// Adjacent numbers of an FP8 tensor.
template <DType Type, int Count>
struct Float8s {
  Vector<u32, Count / 4> words;

  FOVEAL_DEVICE float operator[](int i) const { return decode_from<Type>(words[i / 4], i % 4); }
};

template <DType Type, int Count, class Numbers>
FOVEAL_DEVICE Channels<Type, Count> as_channels(const Numbers& numbers) {
  Channels<Type, Count> rounded;
  FOVEAL_UNROLL
  for (int i = 0; i < Count / 2; ++i)
    rounded.pairs[i] = ptx::pack_pair<Type>(numbers[2 * i], numbers[2 * i + 1]);
  return rounded;
}

/// Of four rows of four bytes.
FOVEAL_DEVICE Vector<u32, 4> transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
  const u32 low_ab = __byte_perm(a, b, 0x5140), high_ab = __byte_perm(a, b, 0x7362);
  const u32 low_cd = __byte_perm(c, d, 0x5140), high_cd = __byte_perm(c, d, 0x7362);
  return {__byte_perm(low_ab, low_cd, 0x5410), __byte_perm(low_ab, low_cd, 0x7632),
          __byte_perm(high_ab, high_cd, 0x5410), __byte_perm(high_ab, high_cd, 0x7632)};
}

/// Eight channels of four tokens, into a swizzled tile whose rows are channels.
template <int RowBytes, DType Type>
FOVEAL_DEVICE void store_transposed(u8* tile, int first_channel, int first_token,
                                    const Float8s<Type, 8>* tokens) {
  FOVEAL_UNROLL
  for (int word = 0; word < 2; ++word) {
    const auto channels = transpose_bytes(tokens[0].words[word], tokens[1].words[word],
                                          tokens[2].words[word], tokens[3].words[word]);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i)
      store(tile + swizzled<RowBytes>(first_channel + 4 * word + i, first_token), channels[i]);
  }
}

}  // namespace foveal::cuda
