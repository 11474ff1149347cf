// The generator of common/dropout.hpp, with a query to a lane.
#pragma once

#include "common/dropout.hpp"
#include "cpu/tiled/rows.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// These two give x where dropout keeps the weight of a tile's key, and 0 elsewhere.
struct KeepAll {
  static constexpr bool kDrops = false;

  FOVEAL_INLINE Floats operator()(int /*key*/, Floats x) const { return x; }
};

struct KeepSome {
  static constexpr bool kDrops = true;
  const float* keeps;  ///< A strip of 1 or 0.

  FOVEAL_INLINE Floats operator()(int key, Floats x) const { return x * load(keeps, key); }
};

/// The dropout of one thread's block of queries.
class BlockDropout {
 public:
  BlockDropout(const Call& call, const Head& head, int strips, Arena& scratch)
      : dropout_(call.dropout),
        first_key_(head.sequence.first_key),
        strips_(scratch.take<Strip>(present() ? strips : 0)),
        keeps_(scratch.take(present() ? (kTileKeys + kRunKeys) * kLanes : 0)) {}

  [[nodiscard]] bool present() const { return dropout_.present(); }

  void start_strip(int strip, const QueryRows& rows) const {
    for (int lane = 0; present() && lane < kLanes; ++lane) {
      strips_[strip].head[lane] = static_cast<u32>(rows.head_in_batch(lane));
      strips_[strip].query[lane] = static_cast<u32>(rows.query_in_tensor(lane));
    }
  }

  /// The result holds until the next call.
  [[nodiscard]] FOVEAL_NOINLINE KeepSome draw(int strip, KeyRange keys) const {
    const DropoutGenerator generator = dropout_.generator();
    // Runs lie on the tensor's grid, and tiles on the sequence's.
    const int lead = (first_key_ + keys.first) % kRunKeys;
    const int first = first_key_ + keys.first - lead;
    for (int key = 0; key < lead + keys.count; key += kRunKeys) {
      draw_run(generator, strips_[strip], first + key, keeps_ + key * kLanes);
    }
    return {keeps_ + lead * kLanes};
  }

 private:
  static constexpr int kRunKeys = DropoutGenerator::kRunKeys;
  static constexpr int kRunDraws = 4;

  struct Strip {
    u32 head[kLanes], query[kLanes];
  };

  /// A round waits for the one before it, so the draws of a run advance together.
  static FOVEAL_INLINE void draw_run(const DropoutGenerator& generator, const Strip& strip,
                                     int first_key, float* keeps) {
    Words draws[kRunDraws][4];
    FOVEAL_UNROLL
    for (int i = 0; i < kRunDraws; ++i) {
      draws[i][0] = load_words(strip.query);
      draws[i][1] = splat_word(DropoutGenerator::draw_of(first_key) + i);
      draws[i][2] = load_words(strip.head);
      draws[i][3] = splat_word(generator.offset);
    }
    for (u32 round = 0; round < DropoutGenerator::kRounds; ++round) {
      const Words first = splat_word(generator.key[0] + round * DropoutGenerator::kKeySteps[0]);
      const Words second = splat_word(generator.key[1] + round * DropoutGenerator::kKeySteps[1]);
      FOVEAL_UNROLL
      for (auto& x : draws) {
        const Words carried[2]{x[1] ^ first, x[3] ^ second};
        Words high[2];
        multiply_wide(x[2], DropoutGenerator::kMultipliers[1], high[0], x[1]);
        multiply_wide(x[0], DropoutGenerator::kMultipliers[0], high[1], x[3]);
        x[0] = high[0] ^ carried[0];
        x[2] = high[1] ^ carried[1];
      }
    }
    const Floats threshold = splat(static_cast<float>(generator.threshold));
    FOVEAL_UNROLL
    for (int pair = 0; pair < kRunKeys / 2; ++pair) {
      const Words word = draws[pair % kRunDraws][pair / kRunDraws];
      store(keeps, 2 * pair, if_less(half_of(word, 0), threshold, zeros(), splat(1)));
      store(keeps, 2 * pair + 1, if_less(half_of(word, 1), threshold, zeros(), splat(1)));
    }
  }

  const Dropout& dropout_;
  int first_key_;
  Strip* strips_;
  float* keeps_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
