// A thread's fragment of a result, on its way out to global memory.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/math.cuh"

namespace foveal::cuda {

template <DType Type, int Count>
class PackedRows {
 public:
  FOVEAL_DEVICE void pack(const float (&elements)[Count]) {
    FOVEAL_UNROLL
    for (int i = 0; i < Count; i += 2) {
      if constexpr (kSingle) {
        pairs_[i / 2] = {elements[i], elements[i + 1]};
      } else {
        pairs_[i / 2] = ptx::pack_pair<Type>(elements[i], elements[i + 1]);
      }
    }
  }

  /// The first `Channels` of a row, or zeros in their place. The whole warp calls this.
  template <int Channels>
  FOVEAL_DEVICE void write(int row, u8* token, bool exists, bool zeros) const {
    // In 16 bits, neighbouring lanes trade halves. So a quad fills a 32-byte sector with each
    // store.
    const u32 lane = lane_index();
    const bool odd = lane % 2 == 1;
    constexpr int kStores = ceil_div(Channels, kSingle ? 8 : 16);
    const auto inside = [&](int i) { return kSingle || 16 * i + 16 <= Channels || !odd; };
    token += kSingle ? lane % 4 * 8 : lane % 2 * 16 + lane % 4 / 2 * 8;
    FOVEAL_UNROLL
    for (int i = 0; i < kStores; ++i) {
      if constexpr (kSingle) {
        if (exists) store(token + 32 * i, pairs_[2 * i + row]);
      } else {
        const u32 left = pairs_[4 * i + row], right = pairs_[4 * i + row + 2];
        const u32 traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
        const Vector<u32, 2> channels{odd ? traded : left, odd ? right : traded};
        if (inside(i) && exists) store(token + 32 * i, channels);
      }
    }
    if (exists && zeros) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStores; ++i) {
        if (inside(i)) store(token + 32 * i, Vector<u32, 2>{});
      }
    }
  }

 private:
  static constexpr bool kSingle = Type == DType::float32;

  Select<kSingle, Vector<float, 2>, u32> pairs_[Count / 2];
};

}  // namespace foveal::cuda
