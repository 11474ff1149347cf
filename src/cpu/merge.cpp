#include "cpu/merge.hpp"

#include <cmath>

#include "cpu/threads.hpp"

namespace foveal::cpu {
namespace {

struct Math {
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
};

}  // namespace

void merge(const MergeParams& params, int threads) {
  constexpr i64 kItemRows = 256;
  parallel_for(usable_threads(threads), ceil_div(params.rows, kItemRows), [&](i64 item, int) {
    const i64 end = smaller(params.rows, (item + 1) * kItemRows);
    for (i64 row = item * kItemRows; row < end; ++row) merge_row<Math>(params, row, 0, 1);
  });
}

}  // namespace foveal::cpu
