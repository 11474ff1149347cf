#pragma once

#include "cuda/device/hopper/ring.cuh"
#include "cuda/device/hopper/turns.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
using Cursor = RingCursor<Config.stages>;

/// Lives in shared memory.
template <ForwardConfig Config>
struct Rings {
  Ring<Config.stages, Config.consumer_threads(), !Config.int8_scores && !Config.scouted()> keys;
  Ring<Config.stages, Config.consumer_threads(), true> values;
};

/// A consumer's end of the two rings.
template <ForwardConfig Config>
class Feed {
 public:
  /// Whether each operand is awaited during the product before its own, where that takes no time.
  /// A single stage cannot be filled so early.
  static constexpr bool kWaitsAhead = Config.stages > 1;

  const Turns<Config> turns;

  FOVEAL_DEVICE Feed(Rings<Config>& rings, int consumer) : turns(consumer), rings_(rings) {}

  FOVEAL_DEVICE u32 key_stage() const { return keys_.stage(); }
  FOVEAL_DEVICE u32 value_stage() const { return values().stage(); }
  FOVEAL_DEVICE void await_keys() const { rings_.keys.wait(keys_); }
  FOVEAL_DEVICE void await_values() const { rings_.values.wait(values()); }
  FOVEAL_DEVICE void release_keys() const { rings_.keys.release(keys_); }

  /// Between two tiles a consumer calls look_ahead(), release_values() and catch_up(). One of them
  /// awaits the next stage of K's ring, so the producer must fill one after the last tile too.
  FOVEAL_DEVICE void look_ahead() const {
    if constexpr (kWaitsAhead) rings_.keys.wait(keys_.next());
  }
  FOVEAL_DEVICE void catch_up() const {
    if constexpr (!kWaitsAhead) await_keys();
  }

  /// Ends a tile.
  FOVEAL_DEVICE void release_values() {
    rings_.values.release(values());
    keys_.advance();
    values_.advance();
  }

  /// These two are for keys that have arrived. The first is for a tile that only other consumers
  /// need.
  FOVEAL_DEVICE void pass_over() {
    release_keys();
    await_values();
    look_ahead();
    release_values();
    turns.await();
    turns.pass_on();
  }
  FOVEAL_DEVICE void pass_over_notice() {
    release_keys();
    keys_.advance();
  }

 private:
  /// Only the scout sends notices, which take a stage of K's ring and none of V's.
  FOVEAL_DEVICE Cursor<Config> values() const { return Config.scouted() ? values_ : keys_; }

  Rings<Config>& rings_;
  Cursor<Config> keys_, values_;
};

}  // namespace foveal::cuda
