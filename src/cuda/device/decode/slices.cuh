// A slice of K or V: its way into shared memory, and from there to the left side of a product.
//
// One load of matrices takes 32 bytes of each key, whatever they encode. So the channels reach the
// tensor cores in an order that depends on the format, and Q and the output follow that order.
#pragma once

#include "cuda/device/cache/codes.cuh"
#include "cuda/device/decode/config.hpp"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda::decode {

template <SliceLayout Layout, DType Element>
class Slice {
 public:
  /// The products that cover all channels, 16 at a time.
  static constexpr int kSteps = Layout.padded_dim() / 16;

  FOVEAL_DEVICE explicit Slice(u8* memory) : memory_(memory) {}

  /// The slice's keys outside [begin, end) are not read, and become zeros. The whole warp calls
  /// this.
  FOVEAL_DEVICE void request(const StoredTokens& tokens, KeyPlace place, int head, int begin,
                             int end) const {
    const auto copy = [&]<int Unit, int Bytes, int Used>(const ElementView& view, auto offset_of) {
      constexpr u32 kUnits = Used / Unit;
      const u8* first = view.at(place.item, head, place.token, 0);
      const int stride = int(view.stride_bytes[2]);
      FOVEAL_UNROLL
      for (u32 i = 0; i < kSliceKeys * kUnits; i += 32) {
        // Spelled out, so that the compiler sees what the copies of a lane have in common.
        const int key = 32 % kUnits == 0 ? i / kUnits + lane() / kUnits : (i + lane()) / kUnits;
        const int byte = (32 % kUnits == 0 ? lane() : i + lane()) % kUnits * Unit;
        if (i + 32 > kSliceKeys * kUnits && key >= kSliceKeys) continue;
        const bool wanted = key >= begin && key < end && (Bytes == Used || byte < Bytes);
        ptx::copy_chunk<Unit>(ptx::shared_address(memory_) + offset_of(key, byte),
                              first + i64(key) * stride + byte, wanted ? Unit : 0);
      }
    };
    copy.template operator()<kFormat.unit_bytes, kFormat.bytes_of(Layout.dim), Layout.used_bytes()>(
        tokens.codes, paneled<kSliceKeys, Layout.row_bytes()>);
    if constexpr (kFormat.groups > 0) {
      copy.template operator()<4, 4 * kFormat.groups, 4 * kFormat.groups>(tokens.coefficients,
                                                                          coefficient_offset);
    }
  }

  /// Of K: the first of the lane's two channels in pair 2 * step or 2 * step + 1 of a row of Q.
  static FOVEAL_DEVICE int key_channel(int pair) {
    return pair / kPairs * kChunkChannels + lane() % 4 * kPerWord + pair % kPairs * 2;
  }

  /// Calls use(step, matrices), with keys as rows.
  template <class Use>
  FOVEAL_DEVICE void for_each_key_step(Use use) const {
    FOVEAL_UNROLL
    for (int load = 0; load < kSteps / kPairs; ++load) {
      const auto words = ptx::load_matrices(address(lane() % 16, 32 * load + lane() / 16 * 16));
      const auto pair = [&](int half, int index) {
        const u32 word = words[index / kPairs * 2 + half];
        if constexpr (kFormat.is_wide()) {
          return word;
        } else {
          const auto map =
              map_of(lane() / 4 + 8 * half, 2 * load + index / kPairs, lane() % 4 * kPerWord);
          return ptx::pack_pair<Element>(map(word, index % kPairs * 2),
                                         map(word, index % kPairs * 2 + 1));
        }
      };
      FOVEAL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        use(load * kPairs + i,
            Vector<u32, 4>{pair(0, 2 * i), pair(1, 2 * i), pair(0, 2 * i + 1), pair(1, 2 * i + 1)});
      }
    }
  }

  /// Of V: the channel of the lane's upper row of a step's product, 2 * step, or of its lower row.
  static FOVEAL_DEVICE int value_channel(int row) {
    return row / kPairs * kChunkChannels + lane() / 4 * kPairs + row % kPairs;
  }

  /// Calls use(step, matrices), with channels as rows.
  template <class Use>
  FOVEAL_DEVICE void for_each_value_step(Use use) const {
    FOVEAL_UNROLL
    for (int load = 0; load < kSteps / kPairs; ++load) {
      const auto words =
          ptx::load_transposed_matrices(address(lane() % 16, 32 * load + lane() / 16 * 16));
      // Each half of a word has the same channels, of one of two neighbouring keys.
      const auto pair = [&](int half, int index) {
        const u32 word = words[index / kPairs * 2 + half];
        if constexpr (kFormat.is_wide()) {
          return word;
        } else {
          const auto number = [&](int odd) {
            const auto map = map_of(lane() % 4 * 2 + odd + 8 * half, 2 * load + index / kPairs,
                                    lane() / 4 * kPairs);
            return map(word, odd * kPairs + index % kPairs);
          };
          return ptx::pack_pair<Element>(number(0), number(1));
        }
      };
      FOVEAL_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        use(load * kPairs + i,
            Vector<u32, 4>{pair(0, 2 * i), pair(0, 2 * i + 1), pair(1, 2 * i), pair(1, 2 * i + 1)});
      }
    }
  }

 private:
  static constexpr StoredFormat kFormat = Layout.format;
  static constexpr int kPerWord = kFormat.word_channels();
  static constexpr int kPairs = kPerWord / 2;
  static constexpr int kChunkChannels = 4 * kPerWord;  ///< In 16 bytes.

  static FOVEAL_DEVICE u32 lane() { return threadIdx.x % 32; }

  static FOVEAL_DEVICE int coefficient_offset(int key, int byte) {
    return kSliceKeys * Layout.row_bytes() + 4 * kFormat.groups * key + byte;
  }

  FOVEAL_DEVICE u32 address(int key, int byte) const {
    return ptx::shared_address(memory_) + paneled<kSliceKeys, Layout.row_bytes()>(key, byte);
  }

  /// For a channel within a chunk. Padding takes the last group's.
  FOVEAL_DEVICE CodeMap<kFormat> map_of(int key, int chunk, u32 channel) const {
    if constexpr (kFormat.groups == 0) {
      return CodeMap<kFormat>(0);
    } else {
      constexpr u32 kSize = Layout.dim / kFormat.groups;
      const u32 group =
          (chunk * kChunkChannels + (kSize % kChunkChannels == 0 ? 0 : channel)) / kSize;
      const int byte = 4 * smaller<u32>(group, kFormat.groups - 1);
      return CodeMap<kFormat>(load<u32>(memory_ + coefficient_offset(key, byte)));
    }
  }

  u8* memory_;
};

}  // namespace foveal::cuda::decode
