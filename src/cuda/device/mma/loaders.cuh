// A step of K or V, on its way to shared memory. All threads call fetch(), do other work, and call
// land() before the barrier after which the tile is read. Where no copy can go straight to shared
// memory, it waits in registers meanwhile. After the last step they call fetch_nothing(), or else
// the compiler keeps those registers through the whole loop.
#pragma once

#include "cuda/device/cache/codes.cuh"
#include "cuda/device/mma/halves.cuh"
#include "cuda/device/mma/tile.cuh"
#include "cuda/device/mma/walk.cuh"

namespace foveal::cuda::mma {

enum class Operand { keys, values };

/// From the caller's tensor or cache, to 16 bits.
template <ForwardConfig Config, Operand Which>
class TokenLoader {
  static constexpr bool kOfValues = Which == Operand::values;
  static constexpr bool kHalved = kOfValues ? Config.half_values : Config.half_scores;
  static constexpr int kDim = kOfValues ? Config.value_dim : Config.key_dim;
  using Own = Chunks<Config.step_keys, kDim, Config.threads(), kOfValues && kHalved>;

 public:
  /// With half sums, the magnitudes of V are below 2^kTopExponent.
  static constexpr int kTopExponent = kOfValues && Config.half_sums ? 3 : kHalfTopExponent;
  /// A key that is hidden from a row must not set the scale of those that it sees. So in an exact
  /// call, keys that are far smaller than the step's largest wait for a later *layer* of the step.
  static constexpr bool kLayered = kOfValues && kHalved && !Config.int8_scores;
  using View = Tile<Config.step_keys, Own::kRowBytes>;
  /// What undoes the halving: of each key of K, or of each eight channels of V. It is negative if
  /// those have another layer.
  using Factors = Vector<float, !kHalved ? 1 : kOfValues ? Own::kPerToken : Config.step_keys>;

  struct Shared {
    Factors factors;
    TokenPlace first;  ///< Of the job's keys. Its batch is a row of the cache.
    const u8* start;   ///< The same, without pages.

    FOVEAL_DEVICE void locate(const ForwardParams& params, ScoutedJob job) {
      first = place_of(params, job, 0);
      first.batch = places(params).row_of(job.index(), first.batch);
      start = stored(params).codes.at(first.batch, first.head, first.token, 0);
    }
  };

  FOVEAL_DEVICE TokenLoader(const ForwardParams& params, ScoutedJob job, u8* tile, Shared& shared)
      : params_(params), job_(job), tile_(tile), shared_(shared) {}

  FOVEAL_DEVICE View view() const { return View(tile_); }
  FOVEAL_DEVICE const Factors& factors() const { return shared_.factors; }

  /// Keys that no query sees become zeros, since a weight of 0 would not hide their NaN.
  FOVEAL_DEVICE void fetch(Stop<Config> stop) {
    ceiling_ = infinity();
    if constexpr (!Config.with_seen) {
      const int count = job_.band().keys - stop.index * Config.step_keys;
      fetch_those(stop, [&](int token) { return token < count; });
    } else if (stop.has_unseen_keys()) {
      const KeyBits& seen = params_.seen.bits[job_.record->first_seen + stop.tile()];
      fetch_those(stop, [&](int token) { return seen.has(stop.first_in_tile() + token); });
    } else {
      fetch_those(stop, [](int) { return true; });
    }
  }

  FOVEAL_DEVICE void fetch_nothing() {
    FOVEAL_UNROLL
    for (auto& chunk : held_) chunk = {};
  }

  FOVEAL_DEVICE void land() {
    const Own own;
    if constexpr (kDirect) ptx::await_chunks();
    if constexpr (kHalved && kOfValues) {
      halve_by_channels(own);
    } else if constexpr (kHalved) {
      halve_by_tokens(own);
    } else if constexpr (!kDirect) {
      FOVEAL_UNROLL
      for (int i = 0; i < Own::kCount; ++i) put(own, i, numbers(own, i));
    }
  }

  /// In place of the last one. This has its own barriers.
  FOVEAL_DEVICE void load_next_layer(Stop<Config> stop) {
    const float ceiling = ceiling_;
    fetch(stop);
    ceiling_ = ceiling;
    __syncthreads();
    land();
    __syncthreads();
  }

 private:
  static constexpr StoredFormat kFormat = kOfValues ? Config.cache.values : Config.cache.keys;
  static constexpr bool kDirect = kSm >= 80 && kFormat.is_wide();
  using Numbers = Channels<Config.element(), 8>;

  static FOVEAL_DEVICE KeyPlaces places(const ForwardParams& params) {
    return known_places<Config.cache>(params.cache.places);
  }
  static FOVEAL_DEVICE const StoredTokens& stored(const ForwardParams& params) {
    return kOfValues ? params.cache.values : params.cache.keys;
  }

  template <class IsSeen>
  FOVEAL_DEVICE void fetch_those(Stop<Config> stop, IsSeen is_wanted) {
    const Own own;
    const StoredTokens& tokens = stored(params_);
    const TokenPlace first = shared_.first;
    const int passed = stop.index * Config.step_keys;
    const i64 stride_bytes = tokens.codes.stride_bytes[2];
    const u8* start = shared_.start + u32(passed + own.token(0)) * stride_bytes;
    FOVEAL_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      const bool wanted = own.has_numbers() && is_wanted(own.token(i));
      const KeyPlace place = places(params_).at(first.batch, first.token + passed + own.token(i));
      if constexpr (kDirect) {
        const u8* token = Config.cache.paged
                              ? tokens.codes.at(place.item, first.head, place.token, 0)
                              : start + i * Own::kTokenStep * stride_bytes;
        if (own.is_stored()) {
          ptx::copy_chunk(ptx::shared_address(tile_) + own.offset(i), token + 2 * own.channel(),
                          wanted ? 16 : 0);
        }
      } else {
        held_[i] = {};
        if (wanted) held_[i].fetch(tokens, place, first.head, own.channel());
      }
    }
  }

  FOVEAL_DEVICE Numbers numbers(Own own, int i) const {
    if constexpr (kDirect) {
      return own.is_stored() ? load<Numbers>(tile_ + own.offset(i)) : Numbers{};
    } else {
      return held_[i].template numbers<Config.element()>(0);
    }
  }

  template <class Chunk>
  FOVEAL_DEVICE void put(Own own, int i, const Chunk& chunk) const {
    if (own.is_stored()) store(tile_ + own.offset(i), chunk);
  }

  FOVEAL_DEVICE void halve_by_tokens(Own own) const {
    FOVEAL_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      const Numbers chunk = numbers(own, i);
      const HalfScale scale(largest_of_lanes<Own::kLanes>(finite_reach(0, chunk)), kTopExponent);
      put(own, i, in_halves(chunk, scale.factor));
      if (own.channel() == 0) shared_.factors[own.token(i)] = scale.inverse;
    }
  }

  FOVEAL_DEVICE void halve_by_channels(Own own) {
    const auto of_all_keys = [](float x) {
      FOVEAL_UNROLL
      for (int lanes = Own::kLanes; lanes < 32; lanes *= 2)
        x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, lanes));
      return x;
    };
    float reach = 0, reaches[Own::kCount];
    FOVEAL_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      reaches[i] = finite_reach(0, numbers(own, i));
      if (!kLayered || reaches[i] < ceiling_) reach = fmaxf(reach, reaches[i]);
    }
    reach = of_all_keys(reach);
    const HalfScale scale(reach, kTopExponent);
    if constexpr (kDirect) ptx::pin(reach);  // To read the chunks again takes fewer registers.
    const float floor = reach * 0x1p-12F;
    float below = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      // Zeros, infinities and NaN may be added more than once.
      const bool waits = kLayered && reaches[i] > 0 && reaches[i] < floor;
      const bool is_done = kLayered && reaches[i] >= ceiling_;
      if (waits) below = 1;
      put(own, i, in_halves(waits || is_done ? Numbers{} : numbers(own, i), scale.factor));
    }
    ceiling_ = floor;
    const bool has_more = kLayered && of_all_keys(below) > 0;
    if (own.token(0) == 0)
      shared_.factors[own.channel() / 8] = has_more ? -scale.inverse : scale.inverse;
  }

  const ForwardParams& params_;
  ScoutedJob job_;
  u8* tile_;
  Shared& shared_;
  float ceiling_;  // Keys that reach it were in an earlier layer.
  StoredChannels<kFormat, kDim, 8> held_[kDirect ? 1 : Own::kCount];
};

/// From the tiles of an 8-bit operand.
template <int Rows, int RowBytes, int Threads>
class CodeLoader {
 public:
  using View = Tile<Rows, RowBytes>;

  FOVEAL_DEVICE explicit CodeLoader(u8* tile) : tile_(tile) {}

  FOVEAL_DEVICE View view() const { return View(tile_); }

  /// source(row, byte) is where 16 bytes are. Its rows are `Pitch` bytes apart, and swizzled.
  template <int Pitch, class Source>
  FOVEAL_DEVICE void fetch(Source source) {
    const u8* first = source(first_row(thread_index()), first_byte(thread_index()));
    for_each_chunk([&](int i, u32 offset) {
      if constexpr (kDirect) {
        ptx::copy_chunk(ptx::shared_address(tile_) + offset, first + i * kRowStep * Pitch, 16);
      } else {
        held_[i] = load<Vector<u32, 4>>(first + i * kRowStep * Pitch);
      }
    });
  }

  FOVEAL_DEVICE void fetch_nothing() {
    FOVEAL_UNROLL
    for (auto& chunk : held_) chunk = {};
  }

  FOVEAL_DEVICE void land() const {
    if constexpr (kDirect) {
      ptx::await_chunks();
    } else {
      for_each_chunk([&](int i, u32 offset) { store(tile_ + offset, held_[i]); });
    }
  }

 private:
  static constexpr bool kDirect = kSm >= 80;
  static constexpr u32 kPerRow = RowBytes / 16;
  static constexpr int kRowStep = Threads / kPerRow;
  static constexpr int kCount = ceil_div(Rows, kRowStep);

  static_assert(kRowStep % 8 == 0, "a thread's chunks must all be swizzled alike");

  static FOVEAL_DEVICE u32 first_row(u32 thread) { return thread / kPerRow; }
  static FOVEAL_DEVICE u32 first_byte(u32 thread) { return thread % kPerRow * 16; }

  template <class Use>
  static FOVEAL_DEVICE void for_each_chunk(Use use) {
    const u32 thread = thread_index(), row = first_row(thread);
    const u32 offset = paneled<Rows, RowBytes>(row, first_byte(thread));
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((i + 1) * kRowStep <= Rows || row + i * kRowStep < Rows)
        use(i, offset + i * kRowStep * smaller(RowBytes, kPanelRowBytes));
    }
  }

  u8* tile_;
  Vector<u32, 4> held_[kDirect ? 1 : kCount];
};

}  // namespace foveal::cuda::mma
