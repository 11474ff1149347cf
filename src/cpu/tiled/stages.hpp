// Turns a kernel's class into the stages that cpu/routines.hpp describes.
#pragma once

#include "cpu/tiled/backward.hpp"
#include "cpu/tiled/forward.hpp"

namespace foveal::cpu::FOVEAL_ISA {

template <class Kernel>
Geometry geometry_of(const Call& call, const Head& head) {
  return Kernel({call, head, nullptr, nullptr}).geometry();
}

template <class Kernel>
inline constexpr Packing kPacking{
    .survey = [](const HeadTask& task, int tile) { Kernel(task).survey(tile); },
    .summarise = [](const HeadTask& task) { Kernel(task).summarise(); },
    .pack = [](const HeadTask& task, int tile) { Kernel(task).pack(tile); },
};

template <class Scores, class Values, class Kernel = Forward<Scores, Values>>
inline constexpr Routines kStages{
    .geometry = geometry_of<Kernel>,
    .packing = kPacking<Kernel>,
    .attend =
        [](const HeadTask& task, i64 first, int count) {
          [[maybe_unused]] const ScopeOf<typename Scores::Product> scope;
          Kernel(task).attend(first, count);
        },
};

template <class Scores, class Product, class Kernel = Backward<Scores, Product>>
inline constexpr BackwardRoutines kBackwardStages{
    .geometry = geometry_of<Kernel>,
    .packing = kPacking<Kernel>,
    .differentiate =
        [](const HeadTask& task, i64 block, Turn& turn) {
          [[maybe_unused]] const ScopeOf<Product> scope;
          Kernel(task).differentiate(block, turn);
        },
    .finish = [](const HeadTask& task, int tile) { Kernel(task).finish(tile); },
};

}  // namespace foveal::cpu::FOVEAL_ISA
