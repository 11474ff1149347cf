#pragma once

#include <atomic>

#include "common/portability.hpp"

namespace foveal::cpu {

/// Makes blocks of queries add to the sums of each key in one order, whichever threads run them.
/// Blocks must start in that order, and go through their keys upwards: then none waits for ever.
///
/// Nothing here is inline, because code for every instruction set calls it.
class Turn {
 public:
  static constexpr int kAllKeys = 0x7FFFFFFF;

  /// Block `own` follows the blocks from `first` on. `progress` starts as a 0 for each block, or is
  /// null if one thread runs them all.
  Turn(std::atomic<int>* progress, i64 first, i64 own);

  /// Returns once no earlier block will add to a key before `end_key`.
  void wait(int end_key);
  /// Promises that this block will not.
  void pass(int end_key) const;

 private:
  std::atomic<int>* progress_;
  i64 first_unfinished_, own_;
};

}  // namespace foveal::cpu
