// Where the keys and values of one head lie, and their way into dense rows.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tiled/dense.hpp"
#include "cpu/tiled/records.hpp"
#include "cpu/tiled/seen_keys.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// In bytes, into K, V or one of their gradients.
FOVEAL_INLINE i64 first_key_offset(const Head& head, const ByteStrides& strides) {
  return head.sequence.batch * strides.batch + head.kv_head * strides.head +
         head.sequence.first_key * strides.token;
}

/// The keys, or the values, of one head. All K/V addressing is here.
class TokenLoader {
 public:
  static TokenLoader keys(const Call& call, const Head& head, const SeenKeys& seen) {
    return {call, call.cache.keys, call.key_strides, call.stored_key, call.dim, head, seen};
  }
  static TokenLoader values(const Call& call, const Head& head, const SeenKeys& seen) {
    return {call, call.cache.values, call.value_strides, call.stored_value, call.value_dim, head,
            seen};
  }

  [[nodiscard]] int width() const { return padded(dim_); }
  [[nodiscard]] const SeenKeys& seen() const { return seen_; }

  /// If so, only the three functions after read() may be called.
  [[nodiscard]] bool staged() const { return stored_.present; }

  /// Fills dense[count][width()]. Tokens that no query sees are not read, and give zeros.
  FOVEAL_NOINLINE void read(int first, int count, float* dense) const {
    const int present = larger(0, smaller(count, keys_ - first));
    with_stored_element(tokens_.codes.dtype, [&](auto element) {
      for (int i = 0; i < present;) {
        const int run = smaller(present - i, kRunTokens - (first_key_ + first + i) % kRunTokens);
        read_run(element, first + i, run, dense + i * width());
        i += run;
      }
    });
    clear(dense + present * width(), (count - present) * width());
  }

  /// As read() of kLanes tokens, but of their codes.
  TokenFigures read_codes(int first, bool narrow, float* dense) const {
    const std::byte* records[kLanes]{};
    for (int i = 0; i < smaller(kLanes, keys_ - first); ++i) {
      if (seen_.has(first + i)) records[i] = row(place(first + i));
    }
    return read_records(stored_, narrow, records, dense);
  }

  /// These two fill floats[width()]. Tiles are counted within the sequence.
  void read_stored_row(int index, float* floats) const {
    std::memcpy(floats, row({row_, 0}) + stored_.row(index), width() * sizeof(float));
  }
  void read_tile_mean(int tile, float* floats) const {
    read_stored_row(StoredHead::kFirstTileRow + first_key_ / kTileKeys + tile, floats);
  }

 private:
  /// The tokens between two multiples of this lie in one page.
  static constexpr int kRunTokens = KeyPlaces::kLeastPageKeys;
  /// Translating the address of a scattered page takes longer than a run does.
  static constexpr int kRunsAhead = 3;

  TokenLoader(const Call& call, const StoredTokens& tokens, const ByteStrides& strides,
              const StoredHead& stored, int dim, const Head& head, const SeenKeys& seen)
      : places_(call.cache.places),
        tokens_(tokens),
        strides_(strides),
        stored_(stored),
        seen_(seen),
        kv_head_(head.kv_head),
        dim_(dim),
        elements_(dim / channels_per_element(tokens.codes.dtype)),
        first_key_(head.sequence.first_key),
        keys_(head.sequence.mask.keys),
        row_(places_.row_of(head.sequence_index, head.sequence.batch)) {}

  [[nodiscard]] FOVEAL_INLINE KeyPlace place(int token) const {
    return places_.at(row_, first_key_ + token);
  }

  [[nodiscard]] FOVEAL_INLINE const std::byte* row(KeyPlace place) const {
    return reinterpret_cast<const std::byte*>(tokens_.codes.data) +
           (place.item * strides_.batch + kv_head_ * strides_.head + place.token * strides_.token);
  }

  /// Each token asks for its like in the next run.
  template <class Stored>
  FOVEAL_INLINE void read_run(Stored element, int first, int count, float* dense) const {
    const int coming = smaller(count, keys_ - first - kRunTokens);
    const KeyPlace own = place(first), next = coming > 0 ? place(first + kRunTokens) : own;
    const std::byte *const rows = row(own), *const next_rows = row(next);
    const ByteStrides strides = strides_;
    if (const int far = first + kRunsAhead * kRunTokens; far < keys_) {
      prefetch(row(place(far)));
      prefetch(row(place(far)) + (smaller(count, keys_ - far) - 1) * strides.token);
    }
    const int dim = dim_, elements = elements_;
    for (int i = 0; i < count; ++i) {
      if (i < coming) prefetch_row(next_rows + i * strides.token, strides.element, elements);
      if (seen_.has(first + i)) {
        element.read_row(rows + i * strides.token, strides.element, dim, dense + i * padded(dim));
      } else {
        clear(dense + i * padded(dim), padded(dim));
      }
    }
    if (tokens_.coefficients.present) apply_coefficients(first, count, own, next, coming, dense);
  }

  FOVEAL_NOINLINE void apply_coefficients(int first, int count, KeyPlace own, KeyPlace next,
                                          int coming, float* dense) const {
    const ElementView view = tokens_.coefficients;
    const u8* const pairs = view.at(own.item, kv_head_, own.token, 0);
    const u8* const next_pairs = view.at(next.item, kv_head_, next.token, 0);
    const int dim = dim_, size = tokens_.group_channels.value();
    for (int i = 0; i < count; ++i) {
      if (i < coming) prefetch(next_pairs + i * view.stride_bytes[2]);
      if (!seen_.has(first + i)) continue;
      const u8* pair = pairs + i * view.stride_bytes[2];
      float* const numbers = dense + i * padded(dim);
      for (int channel = 0; channel < dim; pair += 2 * view.stride_bytes[3]) {
        const float scale = foveal::decode(view.dtype, pair);
        const float shift = foveal::decode(view.dtype, pair + view.stride_bytes[3]);
        const int end = channel + size;
        for (; channel + kLanes <= end; channel += kLanes)
          store(numbers + channel,
                multiply_add(load(numbers + channel), splat(scale), splat(shift)));
        for (; channel < end; ++channel) numbers[channel] = numbers[channel] * scale + shift;
      }
    }
  }

  const KeyPlaces& places_;
  const StoredTokens& tokens_;
  const ByteStrides& strides_;
  const StoredHead& stored_;
  const SeenKeys& seen_;
  i64 kv_head_;
  int dim_, elements_, first_key_, keys_, row_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
