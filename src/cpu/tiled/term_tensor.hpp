// Reads a mask or a bias: of any type and strides, broadcast or in blocks.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tiled/dense.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// Up to kTileKeys keys, counted within their sequence.
struct KeyRange {
  int first, count;
};

/// What some elements of a mask or a bias do.
struct Cover {
  bool shows;   ///< Not all of them hide their key.
  bool alters;  ///< Not all of them leave their score as it is.
};

/// The part of the tensor that one sequence reads. An absent tensor shows all and alters nothing.
class TermTensor {
 public:
  using Row = const std::byte*;

  static TermTensor mask(const ScoreTerms& terms, const Sequence& sequence) {
    return {terms.mask, terms.mask_block_queries, terms.mask_block_keys, sequence};
  }
  static TermTensor bias(const ScoreTerms& terms, const Sequence& sequence) {
    constexpr Divisor kOne(1);
    return {terms.bias, kOne, kOne, sequence};
  }

  [[nodiscard]] bool present() const { return view_.present; }
  [[nodiscard]] bool varies_by_head() const { return view_.stride_bytes[1] != 0; }

  [[nodiscard]] Row row(i64 head, int query) const {
    const int block = (sequence_.first_query + query) / block_queries_;
    return reinterpret_cast<Row>(view_.at(sequence_.batch, head, block, 0));
  }

  /// The first query that has the same row. It may be negative.
  [[nodiscard]] int first_alike(int query) const {
    if (view_.stride_bytes[2] == 0) return 0;
    return query - (sequence_.first_query + query) % block_queries_;
  }

  /// Stops at the first rows that both show and alter.
  [[nodiscard]] FOVEAL_INLINE Cover cover(const Row* rows, int row_count, KeyRange keys) const {
    if (!present()) return {true, false};
    if (view_.dtype == DType::boolean) return scan<u8>(rows, row_count, keys, 0);
    if (view_.dtype == DType::float32) return scan<u32>(rows, row_count, keys, 0xFF800000);
    return scan<u16>(rows, row_count, keys, view_.dtype == DType::float16 ? 0xFC00 : 0xFF80);
  }

  /// Fills dense[padded(keys.count)] with what is added to the scores; -inf hides a key.
  FOVEAL_NOINLINE void read(Row row, KeyRange keys, float* dense) const {
    const int first = sequence_.first_key + keys.first;
    if (block_keys_.value() == 1 && stride_bytes() != 0) {
      // The rows of a block are too many streams for the processor to follow.
      if (keys.first + 2 * kTileKeys <= sequence_.mask.keys) {
        prefetch_row(row + (first + kTileKeys) * stride_bytes(), stride_bytes(), kTileKeys);
      }
      return read_elements(row, {first, keys.count}, dense);
    }
    const KeyRange blocks = elements_of(keys);
    float terms[kTileKeys];
    read_elements(row, blocks, terms);
    for (int block = 0, key = 0; block < blocks.count; ++block) {
      const int end = block + 1 < blocks.count
                          ? (blocks.first + block + 1) * block_keys_.value() - first
                          : padded(keys.count);
      for (; key < end; ++key) dense[key] = terms[block];
    }
  }

  /// Fills a strip of padded(keys.count) vectors from kLanes rows. `dense` is scratch of that size.
  FOVEAL_NOINLINE void read_strip(const Row* rows, KeyRange keys, float* dense,
                                  float* strip) const {
    const int width = padded(keys.count);
    bool alike = true;
    for (int i = 1; i < kLanes; ++i) alike &= rows[i] == rows[0];
    for (int i = 0; i < (alike ? 1 : kLanes); ++i) read(rows[i], keys, dense + i * width);
    if (!alike) return rows_to_strip(dense, width, strip);
    for (int key = 0; key < width; ++key) store(strip, key, splat(dense[key]));
  }

 private:
  TermTensor(const ElementView& view, Divisor block_queries, Divisor block_keys,
             const Sequence& sequence)
      : view_(view), sequence_(sequence), block_queries_(block_queries), block_keys_(block_keys) {}

  [[nodiscard]] i64 stride_bytes() const { return view_.stride_bytes[3]; }

  /// The elements of a row that cover the keys.
  [[nodiscard]] KeyRange elements_of(KeyRange keys) const {
    if (stride_bytes() == 0) return {0, 1};
    const int key = sequence_.first_key + keys.first;
    return {key / block_keys_, (key + keys.count - 1) / block_keys_ - key / block_keys_ + 1};
  }

  FOVEAL_NOINLINE void read_elements(Row row, KeyRange elements, float* dense) const {
    with_element(view_.dtype, [&](auto element) {
      element.read_row(row + elements.first * stride_bytes(), stride_bytes(), elements.count,
                       dense);
    });
  }

  /// Looks at bits alone, so a dead or untouched tile costs no conversion.
  template <class Bits>
  FOVEAL_NOINLINE Cover scan(const Row* rows, int row_count, KeyRange keys, Bits hidden) const {
    const KeyRange elements = elements_of(keys);
    Bits shows = 0;
    Bits alters = 0;
    const auto scan_row = [&](Row row, i64 stride) FOVEAL_INLINE_LAMBDA {
      for (int i = 0; i < elements.count; ++i) {
        Bits bits;
        std::memcpy(&bits, row + (i64{elements.first} + i) * stride, sizeof(bits));
        shows |= bits ^ hidden;
        alters |= sizeof(Bits) == 1 ? static_cast<Bits>(bits == 0) : bits;
      }
    };
    for (int i = 0; i < row_count && (shows == 0 || alters == 0); ++i) {
      if (i > 0 && rows[i] == rows[i - 1]) continue;
      if (stride_bytes() == sizeof(Bits)) {
        scan_row(rows[i], sizeof(Bits));
      } else {
        scan_row(rows[i], stride_bytes());
      }
    }
    return {shows != 0, alters != 0};
  }

  const ElementView& view_;
  const Sequence& sequence_;
  Divisor block_queries_, block_keys_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
