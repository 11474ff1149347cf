// A thread's fragment of a result, on its way out to global memory.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/copy.cuh"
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

  FOVEAL_DEVICE void clear(const bool (&rows)[2]) {
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) pairs_[i] = rows[i % 2] ? 0 : pairs_[i];
  }

  /// The first `rows` of the warp's 16, in 16 bits. They pass through `room`, RowBytes of each at a
  /// time, so that every store takes whole lines. It needs sm_90.
  template <int Channels, int RowBytes>
  FOVEAL_DEVICE void write_through(u8* room, u8* first_token, i64 stride_bytes, int rows) const {
    constexpr int kLanes = RowBytes / 16, kRowsAtOnce = 32 / kLanes, kStores = 16 / kRowsAtOnce;
    const u32 lane = lane_index();
    const int own_row = lane / kLanes, own_byte = lane % kLanes * 16;
    // A swizzle is linear in its bits, so each place is one operation from the first.
    const u32 into = swizzled<RowBytes>(lane % 16, lane / 16 * 16);
    const u32 from = swizzled<RowBytes>(own_row, own_byte);
    u8* targets[kStores];
    FOVEAL_UNROLL
    for (int i = 0; i < kStores; ++i) {
      targets[i] = i == 0 ? first_token + own_row * stride_bytes + own_byte
                          : targets[i - 1] + kRowsAtOnce * stride_bytes;
      ptx::pin_global(targets[i]);
    }
    FOVEAL_UNROLL
    for (int start = 0; start < 2 * Channels; start += RowBytes) {
      FOVEAL_UNROLL
      for (int byte = 0; byte < RowBytes && start + byte < 2 * Channels; byte += 32)
        ptx::store_matrices(ptx::shared_address(room) + (into ^ byte), pairs_ + (start + byte) / 8);
      __syncwarp();
      Vector<u32, 4> runs[kStores];
      FOVEAL_UNROLL
      for (int i = 0; i < kStores; ++i)
        runs[i] = load<Vector<u32, 4>>(room + (from ^ swizzled<RowBytes>(i * kRowsAtOnce, 0)));
      __syncwarp();
      const bool inside = start + RowBytes <= 2 * Channels || start + own_byte < 2 * Channels;
      FOVEAL_UNROLL
      for (int i = 0; i < kStores; ++i) {
        if (inside && i * kRowsAtOnce + own_row < rows) store(targets[i] + start, runs[i]);
      }
    }
  }

 private:
  static constexpr bool kSingle = Type == DType::float32;

  Select<kSingle, Vector<float, 2>, u32> pairs_[Count / 2];
};

}  // namespace foveal::cuda
