// Changing a cache: one block keeps the books, and then a second launch moves the tokens.
#pragma once

#include "cuda/device/cache/append_params.hpp"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda {

struct BlockTeam {
  static constexpr int kSize = kCacheThreads;

  static FOVEAL_DEVICE void sync() { __syncthreads(); }
  static FOVEAL_DEVICE void set(int& shared, int to) { atomicExch(&shared, to); }
  static FOVEAL_DEVICE int add(int& shared, int more) { return atomicAdd(&shared, more); }
};

template <class Pass>
FOVEAL_DEVICE void keep_books(const Pass& pass) {
  __shared__ cache::Tally tally;
  ptx::take_place_in_queue();
  if (threadIdx.x == 0) tally = {};
  __syncthreads();
  cache::keep_books<BlockTeam>(pass, tally, threadIdx.x);
}

/// Neighbours in a warp.
struct GroupLanes {
  int index, count;

  FOVEAL_DEVICE float largest(float x) const {
    const u32 members = kAllLanes >> (32 - count) << (threadIdx.x % 32 - index);
    for (int bit = 1; bit < count; bit *= 2) x = fmaxf(x, __shfl_xor_sync(members, x, bit));
    return x;
  }
};

template <cache::Role Role>
FOVEAL_DEVICE void move_role(const AppendParams& params, cache::TokenTypes types) {
  const int lanes_log2 = params.lanes_log2[int(Role)], lanes = 1 << lanes_log2;
  const int item = (blockIdx.x - params.first_block[int(Role)]) * (kCacheThreads >> lanes_log2) +
                   (threadIdx.x >> lanes_log2);
  if (item >= params.pass.transfers[int(Role)].items) return;
  cache::TokenMover<Role>(params.pass, types, item)
      .move(GroupLanes{int(threadIdx.x) & (lanes - 1), lanes});
}

template <AppendConfig Config>
FOVEAL_DEVICE void move_tokens(const AppendParams& params) {
  using enum cache::Role;
  ptx::await_earlier_launches();
  if (blockIdx.x >= params.first_block[int(value)]) {
    move_role<value>(params, {Config.source, Config.tables, Config.values});
  } else if (blockIdx.x >= params.first_block[int(key)]) {
    move_role<key>(params, {Config.source, Config.tables, Config.keys});
  } else {
    move_role<query>(params, {Config.source, Config.tables, Config.source});
  }
}

}  // namespace foveal::cuda
