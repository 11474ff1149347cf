#pragma once

#include "common/sequence_table.hpp"
#include "cuda/device/base.cuh"

namespace foveal::cuda {

/// The entry that has unit number `number` of a line with one head, or table.count if none has.
/// The whole warp calls this, with one number.
template <bool Ragged>
FOVEAL_DEVICE int find_sequence(const SequenceTable& table, Unit unit, int number) {
  if constexpr (!Ragged) return number / table.alike_sizes[unit];
  int first = 0;
  for (int entries = table.count + 1; entries > 1;) {
    const int step = ceil_div(entries, 32);
    const int probe = threadIdx.x % 32 * step;
    const bool reached = probe < entries && table.entries[first + probe].before[unit] <= number;
    const int skipped = (__popc(__ballot_sync(kAllLanes, reached)) - 1) * step;
    first += skipped;
    entries = min(step, entries - skipped);
  }
  return first;
}

}  // namespace foveal::cuda
