#pragma once

#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/tiled/params.hpp"

namespace foveal::cuda {

/// Where a block sets its output aside during a long row, 16 bytes to a slot. It is in shared
/// memory if there is room, and otherwise in the workspace, which the L2 cache then holds.
template <ForwardConfig Config>
struct Shelf {
  using Slot = Vector<u32, 4>;

  struct Shared {
    Slot slots[Config.shelf_on_chip ? Config.shelf_bytes() / sizeof(Slot) : 1];
  };

  Shared& shared;
  const ForwardParams& params;

  template <class T>
  FOVEAL_DEVICE T& at(int index, u32 thread) const {
    static_assert(sizeof(T) == sizeof(Slot));
    Slot* slots = shared.slots;
    if constexpr (!Config.shelf_on_chip) {
      slots = reinterpret_cast<Slot*>(params.shelves + block_index() * Config.shelf_bytes());
      __builtin_assume(__isGlobal(slots));
    }
    return reinterpret_cast<T*>(slots + thread)[index * Config.consumer_threads()];
  }

  /// For a loop over the slots, in which the assembler would start more loads from the workspace
  /// than it has registers for.
  static FOVEAL_DEVICE void pace(int index) {
    if (!Config.shelf_on_chip && index % 8 == 0) ptx::keep_order();
  }
};

}  // namespace foveal::cuda
