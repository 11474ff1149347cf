// The kernels of one instruction set: a precision is a pair of policies.
#include "cpu/routines.hpp"

#include <type_traits>

#include "cpu/tiled/backward.hpp"
#include "cpu/tiled/forward.hpp"

namespace foveal::cpu::FOVEAL_ISA {
namespace {

template <class Scores, class Values, class Kernel = Forward<Scores, Values>>
constexpr Routines kStages{
    .geometry = [](const Call& call,
                   const Head& head) { return Kernel({call, head, nullptr, nullptr}).geometry(); },
    .survey = [](const HeadTask& task, int chunk) { Kernel(task).survey(chunk); },
    .summarise = [](const HeadTask& task) { Kernel(task).summarise(); },
    .pack = [](const HeadTask& task, int tile) { Kernel(task).pack(tile); },
    .attend = [](const HeadTask& task, i64 first, int count) { Kernel(task).attend(first, count); },
};

template <class Product>
constexpr const Routines* exact_in() noexcept {
  if constexpr (std::is_void_v<Product>) {
    return nullptr;
  } else {
    return &kStages<FloatScores<Product>, FloatValues<Product>>;
  }
}

template <class Product, class Kernel = Backward<Product>>
constexpr BackwardRoutines kBackwardStages{
    .geometry = [](const Call& call,
                   const Head& head) { return Kernel({call, head, nullptr, nullptr}).geometry(); },
    .pack = [](const HeadTask& task, int tile) { Kernel(task).pack(tile); },
    .differentiate = [](const HeadTask& task, i64 block,
                        Turn& turn) { Kernel(task).differentiate(block, turn); },
    .finish = [](const HeadTask& task, int tile) { Kernel(task).finish(tile); },
};

template <class Product>
constexpr const BackwardRoutines* backward_in() noexcept {
  if constexpr (std::is_void_v<Product>) {
    return nullptr;
  } else {
    return &kBackwardStages<Product>;
  }
}

}  // namespace

constinit const RoutineSet kRoutines{
    .fast = &kStages<Int8Scores<Int8Product>, IntegerValues<Int8Codes>>,
    .balanced = &kStages<Int8Scores<FullInt8Product>, IntegerValues<Int16Codes>>,
    .exact = exact_in<Float32Product>(),
    .exact_bfloat16 = exact_in<BFloat16Product>(),
    .backward = backward_in<Float32Product>(),
    .backward_bfloat16 = backward_in<BFloat16Product>(),
};

}  // namespace foveal::cpu::FOVEAL_ISA
