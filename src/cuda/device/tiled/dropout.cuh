// The hook between softmax and P·V.
#pragma once

#include "common/dropout.hpp"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// Calls keep(row, group, pair_bits) for each group of eight keys of a step, whose first key is the
/// first of a run. `pair_bits` has 16 ones for each of the thread's two keys that is kept.
template <ForwardConfig Config, class Keep>
FOVEAL_DEVICE void for_each_kept(const ForwardParams& params, Rows<Config> rows, int step,
                                 Keep keep) {
  const DropoutGenerator generator = params.dropout.generator();
  const int first_draw =
      DropoutGenerator::draw_of(rows.job.first_key() + step * Config.step_keys + first_column());
  const int query = rows.query(0);
  FOVEAL_UNROLL
  for (int run = 0; run < Config.step_keys / DropoutGenerator::kRunKeys; ++run) {
    if (run % 2 == 0) ptx::keep_order();
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto draw = generator.draw(rows.head(), query + 8 * row, first_draw + 4 * run);
      FOVEAL_UNROLL
      for (int word = 0; word < 4; ++word)
        keep(row, 4 * run + word, ptx::spread_signs(generator.kept_signs(draw.words[word])));
    }
  }
}

}  // namespace foveal::cuda
