// A new token's way into a cache: rotary embedding in FP32, then one rounding to the cache's type.
//
// `Lanes` are `count` threads that share one group of channels. Each has an `index`, and they can
// agree on a largest().
#pragma once

#include "common/cache_ledger.hpp"
#include "common/stored_tokens.hpp"

namespace foveal::cache {

/// Q, K or V, and where it goes. An item of work is one group of one head of one token.
struct Transfer {
  ElementView source;
  StoredTokens target;
  Divisor tokens, heads, groups;
  int items = 0;
};

enum class Role { query, key, value };

struct RotaryTables {
  ElementView cos, sin;  ///< [positions, pairs]
  int pairs = 0;
  bool interleaved = false;
};

struct TokenPass {
  ClaimPass books;
  RotaryTables rotary;
  bool queries_advance = true;
  Transfer transfers[3];  ///< By role.
};

/// The types of a pass, which a kernel may know as constants.
struct TokenTypes {
  DType source, tables, target;
  bool operator==(const TokenTypes&) const = default;
};

/// The coefficients of one group, and its codes.
class GroupCoder {
 public:
  /// A number that is not finite makes the whole group NaN.
  FOVEAL_INLINE GroupCoder(TokenTypes types, DType coefficients, float low, float high)
      : codes_(types.target) {
    const bool finite = is_finite(high);
    // Rounding must not carry a number out of its type's range.
    const float limit = types.source == DType::float16 ? 0x1.F8p15F : 0x1.F8p127F;
    low = larger(-limit, smaller(low, limit));
    high = larger(-limit, smaller(high, limit));
    if (codes_ == DType::int8) {
      shift_ = rounded(coefficients, low / 2 + high / 2);
      scale_ = larger(high - shift_, shift_ - low) / kInt8Max;
    } else if (codes_ == DType::int32) {
      shift_ = rounded(coefficients, low);
      scale_ = larger(high / 2 - shift_ / 2, 0.0F) / (kInt4Max / 2);
    } else {
      scale_ = larger(high, -low) / (codes_ == DType::float8_e4m3fn ? kE4m3Max : kE5m2Max);
    }
    // INT4's top code is always in use, so a scale that errs one way would bias every group.
    scale_ = rounded(coefficients, scale_, /*upwards=*/codes_ != DType::int32);
    if (!finite || !is_finite(scale_) || !is_finite(shift_)) scale_ = quiet_nan();
  }

  [[nodiscard]] FOVEAL_INLINE Coefficients coefficients() const { return {scale_, shift_}; }

  [[nodiscard]] FOVEAL_INLINE u32 code(float number) const {
    const float steps = scale_ > 0 ? (number - shift_) / scale_ : 0;
    if (codes_ == DType::float8_e4m3fn) return encode_float8<DType::float8_e4m3fn>(steps);
    if (codes_ == DType::float8_e5m2) return encode_float8<DType::float8_e5m2>(steps);
    const float inside = codes_ == DType::int8 ? larger(-kInt8Max, smaller(steps, kInt8Max))
                                               : larger(0.0F, smaller(steps, kInt4Max));
    return bits_of(inside + kIntegerRounder) & 0xFF;
  }

 private:
  static constexpr float kInt4Max = 15;

  /// `upwards` is for a number that is not negative.
  static FOVEAL_INLINE float rounded(DType dtype, float number, bool upwards = false) {
    const bool half = dtype == DType::float16;
    const auto value = [&](u32 code) {
      return half ? decode_float16(code) : float_from_bits(code << 16);
    };
    const u32 code = half ? encode_float16(number) : encode_bfloat16(number);
    return value(upwards && value(code) < number ? code + 1 : code);
  }

  DType codes_;
  float scale_ = 1, shift_ = 0;
};

template <Role kRole>
class TokenMover {
 public:
  FOVEAL_INLINE TokenMover(const TokenPass& pass, TokenTypes types, int item)
      : pass_(pass), transfer_(pass.transfers[int(kRole)]), types_(types) {
    const int row = item / transfer_.groups, token = row / transfer_.heads;
    const int batch = token / transfer_.tokens, own = token % transfer_.tokens;
    group_ = item % transfer_.groups;
    head_ = row % transfer_.heads;
    source_ = transfer_.source.at(batch, head_, own, 0);
    place_ = {batch, own};

    const Sequences& sequences = pass.books.sequences;
    if (sequences.count == 0) return;
    const auto index = int(sequences.index_of(batch, own));
    const Sequence sequence = sequences.at(index);
    const int step = own - sequence.first_query;
    const Claim claim = pass.books.claims[index];
    if (claim.first_key < 0 || step < 0 || step >= sequence.mask.queries) return;
    position_ = claim.first_key + (kRole != Role::query || pass.queries_advance ? step : 0);
    if constexpr (kRole != Role::query) place_ = place_in_cache(index, claim);
  }

  template <class Lanes>
  FOVEAL_INLINE void move(const Lanes& lanes) const {
    if (kRole != Role::query && position_ < 0) return;
    const StoredTokens& target = transfer_.target;
    u8* const row = target.codes.at(place_.item, head_, place_.token, 0);
    const i64 stride = target.codes.stride_bytes[3];
    const int size = target.group_channels.value(), begin = group_ * size, end = begin + size;
    if (types_.target == types_.source) {
      for (int c = begin + lanes.index; c < end; c += lanes.count)
        encode(types_.target, row + c * stride, position_ < 0 ? quiet_nan() : number(c));
      return;
    }

    float low = infinity(), high = -infinity();
    for (int c = begin + lanes.index; c < end; c += lanes.count) {
      const float x = number(c);
      low = smaller(low, x);
      high = larger(high, is_finite(x) ? x : infinity());
    }
    const DType coefficients = target.coefficients.dtype;
    const GroupCoder coder(types_, coefficients, -lanes.largest(-low), lanes.largest(high));
    if (lanes.index == 0) {
      const auto [scale, shift] = coder.coefficients();
      encode(coefficients, target.coefficients.at(place_.item, head_, place_.token, 2 * group_),
             scale);
      encode(coefficients, target.coefficients.at(place_.item, head_, place_.token, 2 * group_ + 1),
             shift);
    }
    if (types_.target != DType::int32) {
      for (int c = begin + lanes.index; c < end; c += lanes.count)
        row[c * stride] = u8(coder.code(number(c)));
      return;
    }
    for (int word = begin / kWordCodes + lanes.index; word < end / kWordCodes;
         word += lanes.count) {
      u32 codes = 0;
      for (int i = 0; i < kWordCodes; ++i)
        codes |= coder.code(number(word * kWordCodes + i)) << 4 * i;
      *reinterpret_cast<u32*>(row + word * stride) = codes;
    }
  }

 private:
  /// The table gains a new page here. No other item reads that entry.
  [[nodiscard]] FOVEAL_INLINE KeyPlace place_in_cache(int sequence, Claim claim) const {
    const Ledger& ledger = pass_.books.ledger;
    const KeyPlaces& places = ledger.places;
    const int row = places.row_of(sequence, sequence), column = position_ >> places.page_log2;
    const int gained = column - ledger.pages_for(claim.first_key);
    if (!places.table.present || gained < 0 || claim.first_page < 0)
      return places.at(row, position_);
    const KeyPlace place = places.in_page(ledger.page_at(claim.first_page + gained), position_);
    if (kRole == Role::key && place.token == 0 && head_ == 0 && group_ == 0)
      ledger.entry(row, column) = place.item;
    return place;
  }

  [[nodiscard]] FOVEAL_INLINE float number(int channel) const {
    const auto given = [&](int c) {
      return decode(types_.source, source_ + c * transfer_.source.stride_bytes[3]);
    };
    const RotaryTables& rotary = pass_.rotary;
    if (kRole == Role::value || channel >= 2 * rotary.pairs) return given(channel);
    const bool second = rotary.interleaved ? channel % 2 != 0 : channel >= rotary.pairs;
    const int pair = rotary.interleaved ? channel / 2 : channel - (second ? rotary.pairs : 0);
    const int apart = rotary.interleaved ? 1 : rotary.pairs;
    const float other = given(second ? channel - apart : channel + apart);
    return given(channel) * decode(types_.tables, rotary.cos.at(0, 0, position_, pair)) +
           (second ? other : -other) * decode(types_.tables, rotary.sin.at(0, 0, position_, pair));
  }

  const TokenPass& pass_;
  const Transfer& transfer_;
  TokenTypes types_;
  int group_, head_;
  const u8* source_;
  KeyPlace place_;
  int position_ = -1;  ///< Stays so for a token that was refused, or belongs to no sequence.
};

}  // namespace foveal::cache
