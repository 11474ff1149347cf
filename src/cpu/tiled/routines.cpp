// The kernels of one instruction set: a precision is a pair of policies.
#include "cpu/routines.hpp"

#include <type_traits>

#include "cpu/tiled/decode.hpp"
#include "cpu/tiled/stages.hpp"
#include "cpu/tiled/store.hpp"

namespace foveal::cpu::FOVEAL_ISA {
namespace {

/// Both passes take them from here, so that they cannot differ.
using BalancedScores = Int8Scores<FullInt8Product>;

constexpr Routines kDecodeStages{
    .geometry = geometry_of<Decode>,
    .packing = {.pack = [](const HeadTask& task, int piece) { Decode(task).attend_piece(piece); }},
    .attend = [](const HeadTask& task, i64 first,
                 int count) { Decode(task).join_pieces(first, count); },
};

template <class Product>
constexpr const Routines* exact_in() noexcept {
  if constexpr (std::is_void_v<Product>) {
    return nullptr;
  } else {
    return &kStages<FloatScores<Product>, FloatValues<Product>>;
  }
}

template <class Product>
constexpr BackwardSet backward_in() noexcept {
  if constexpr (std::is_void_v<Product>) {
    return {};
  } else {
    return {.exact = &kBackwardStages<FloatScores<Product>, Product>,
            .balanced = &kBackwardStages<BalancedScores, Product>};
  }
}

}  // namespace

constinit const RoutineSet kRoutines{
    .fast = &kStages<Int8Scores<Int8Product>, IntegerValues<Int8Codes>>,
    .balanced = &kStages<BalancedScores, IntegerValues<Int16Codes>>,
    .exact = exact_in<Float32Product>(),
    .exact_bfloat16 = exact_in<BFloat16Product>(),
    .decode = &kDecodeStages,
    .backward = backward_in<Float32Product>(),
    .backward_bfloat16 = backward_in<BFloat16Product>(),
    .staging = {.geometry = geometry_of<Store>, .packing = kPacking<Store>},
};

}  // namespace foveal::cpu::FOVEAL_ISA
