// The kernels that gain from AMX. It is compiled as part of AVX-512's.
#include "cpu/tiled/stages.hpp"

#include "cpu/amx/products.hpp"

namespace foveal::cpu::amx {
namespace {

using avx512::FloatScores;
using avx512::IntegerValues;
using avx512::kBackwardStages;
using avx512::kStages;
using Int8Scores = avx512::Int8Scores<ScoreProduct>;

struct Int8Codes : avx512::Int8Codes {
  using Product = WeightProduct;
};

}  // namespace

constinit const RoutineSet kTileRoutines{
    .fast = &kStages<Int8Scores, IntegerValues<Int8Codes>>,
    .balanced = &kStages<Int8Scores, IntegerValues<avx512::Int16Codes>>,
    .exact_bfloat16 = &kStages<FloatScores<BFloat16Product>, avx512::FloatValues<BFloat16Product>>,
    .backward_bfloat16 = {.exact = &kBackwardStages<FloatScores<BFloat16Product>, BFloat16Product>,
                          .balanced = &kBackwardStages<Int8Scores, BFloat16Product>},
};

}  // namespace foveal::cpu::amx
