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
      for (int i = 0; i < present; ++i) {
        if (const int ahead = first + i + kRowsAhead; ahead < keys_) prefetch_token(place(ahead));
        float* numbers = dense + i * width();
        if (seen_.has(first + i)) {
          const KeyPlace own = place(first + i);
          element.read_row(row(own), strides_.element, dim_, numbers);
          if (tokens_.coefficients.present) apply_coefficients(own, numbers);
        } else {
          clear(numbers, width());
        }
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

  FOVEAL_INLINE void prefetch_token(KeyPlace place) const {
    prefetch_row(row(place), strides_.element, elements_);
    if (tokens_.coefficients.present)
      prefetch(tokens_.coefficients.at(place.item, kv_head_, place.token, 0));
  }

  FOVEAL_INLINE void apply_coefficients(KeyPlace place, float* numbers) const {
    const int size = tokens_.group_channels.value();
    for (int group = 0, channel = 0; channel < dim_; ++group) {
      const Coefficients own = tokens_.of_group(place, kv_head_, group);
      const int end = channel + size;
      for (; channel + kLanes <= end; channel += kLanes) {
        store(numbers + channel,
              multiply_add(load(numbers + channel), splat(own.scale), splat(own.shift)));
      }
      for (; channel < end; ++channel) numbers[channel] = numbers[channel] * own.scale + own.shift;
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
