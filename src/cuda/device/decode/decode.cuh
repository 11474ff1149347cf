// Attention of a few queries, at the speed at which K and V can be read.
//
// A block takes one K/V head through one stretch of the line. The blocks of all heads of a stretch
// run side by side, so memory is read in order even where heads lie inside tokens.
#pragma once

#include "cuda/device/decode/warp_rows.cuh"

namespace foveal::cuda::decode {

template <DecodeConfig Config>
class Decode {
 public:
  static FOVEAL_DEVICE void run(const DecodeParams& params) {
    ptx::take_place_in_queue();
    if constexpr (Config.cache.paged)
      prefetch_table(known_places<Config.cache>(params.cache.places));
    const int stretch = int(blockIdx.x) / params.key_heads;
    const int key_head = int(blockIdx.x) % params.key_heads;
    Line<Config>(params, stretch).walk([&](const Segment& segment) {
      const Decode decode(params, segment, key_head);
      decode.attend();
      decode.join_warps(stretch);
    });
  }

 private:
  using Rows = WarpRows<Config>;
  static constexpr int kKeyWarps = kDecodeWarps / Config.row_warps;

  FOVEAL_DEVICE Decode(const DecodeParams& params, const Segment& segment, int key_head)
      : params_(params),
        segment_(segment),
        places_(known_places<Config.cache>(params.cache.places)),
        key_head_(key_head),
        row_(places_.row_of(segment.seam.block.sequence, segment.seam.block.batch)),
        end_key_(min(segment.end_key, segment.sequence.first_key + segment.sequence.mask.keys)) {}

  static FOVEAL_DEVICE int warp() { return threadIdx.x / 32; }
  static FOVEAL_DEVICE u8* shared() { return &dynamic_shared<u8, Config.shared_bytes()>(); }
  static FOVEAL_DEVICE typename Rows::Keys keys(int stage, int slice) {
    return typename Rows::Keys(shared() + (stage * kDecodeWarps + slice) * Config.keys().bytes());
  }
  static FOVEAL_DEVICE typename Rows::Values values(int stage, int slice) {
    return typename Rows::Values(shared() + Config.stages * kDecodeWarps * Config.keys().bytes() +
                                 (stage * kDecodeWarps + slice) * Config.values().bytes());
  }

  /// With rows for only one warp, each warp multiplies the slice that it copied, at its own pace.
  static FOVEAL_DEVICE void meet() {
    if constexpr (Config.row_warps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  /// The grid asks for the table's first rows and columns at once, so that they arrive together
  /// with the lengths. A short call waits for each instruction here, so there is no division.
  static FOVEAL_DEVICE void prefetch_table(const KeyPlaces& places) {
    const int row = threadIdx.x, column = blockIdx.x * (32 / bytes_of(Config.cache.table));
    if (row < places.rows && column < places.columns)
      ptx::prefetch(places.table.at(0, 0, row, column));
  }

  /// The table's entry for the slice of the tile that this warp copies.
  FOVEAL_DEVICE i64 look_up(int tile_key) const {
    const int key = tile_key + warp() * kSliceKeys;
    return Config.cache.paged && key < end_key_ ? places_.entry_of(row_, key) : 0;
  }

  FOVEAL_DEVICE void request(int tile_key, int stage, i64 entry) const {
    if (const int key = tile_key + warp() * kSliceKeys; key < end_key_) {
      const KeyPlace place = Config.cache.paged ? places_.in_page(entry, key) : KeyPlace{row_, key};
      const int begin = segment_.sequence.first_key - key, end = end_key_ - key;
      keys(stage, warp()).request(params_.cache.keys, place, key_head_, begin, end);
      values(stage, warp()).request(params_.cache.values, place, key_head_, begin, end);
    }
    ptx::close_batch();
  }

  /// Leaves each warp's results in shared memory.
  FOVEAL_DEVICE void attend() const {
    const auto key_of = [&](int stage) { return segment_.begin_key + stage * kDecodeTileKeys; };
    const i64 entries = look_up(key_of(threadIdx.x % 32 % Config.stages));  // All in one wait.
#pragma unroll 1
    for (int stage = 0; stage < Config.stages; ++stage)
      request(key_of(stage), stage,
              Config.cache.paged ? __shfl_sync(kAllLanes, entries, stage) : 0);
    const int first_row = warp() % Config.row_warps * Config.warp_rows();
    Rows rows(params_, segment_, key_head_, first_row);

#pragma unroll 1
    for (int key = segment_.begin_key, stage = 0; key < end_key_; key += kDecodeTileKeys) {
      const int later_key = key + Config.stages * kDecodeTileKeys;
      const i64 entry = look_up(later_key);
      ptx::await_batches<Config.stages - 1>();
      meet();
#pragma unroll 1
      for (int slice = warp() / Config.row_warps; slice < kDecodeWarps; slice += kKeyWarps) {
        const int first_key = key + slice * kSliceKeys;
        if (first_key >= end_key_ || first_row >= segment_.seam.block.rows) break;
        rows.attend(keys(stage, slice), values(stage, slice), first_key);
      }
      meet();
      request(later_key, stage, entry);
      stage = stage == Config.stages - 1 ? 0 : stage + 1;
    }
    __syncthreads();
    rows.write_results(results_of(warp() * Config.warp_rows()));
  }

  static FOVEAL_DEVICE float* results_of(int row) {
    return reinterpret_cast<float*>(shared()) + row * Config.result_floats();
  }

  FOVEAL_DEVICE void join_warps(int stretch) const {
    const Results<Config> results{params_, segment_.seam, key_head_};
    __syncthreads();
#pragma unroll 1
    for (int element = threadIdx.x; element < results.elements(); element += kDecodeThreads) {
      const auto part_of = [&](int key_warp) {
        return Part::read(results_of(key_warp * Config.block_rows() + results.row_of(element)),
                          Config.values().padded_dim(), results.channel_of(element));
      };
      Part part = part_of(0);
      FOVEAL_UNROLL
      for (int i = 1; i < kKeyWarps; ++i) part.join(part_of(i));
      if (segment_.seam.parts == 1) {
        results.finish(element, part);
      } else {
        part.write(results.part_row(stretch - segment_.seam.first_stretch, element),
                   Config.value_dim, results.channel_of(element));
      }
    }
    __syncthreads();
  }

  const DecodeParams& params_;
  const Segment& segment_;
  const KeyPlaces places_;
  int key_head_;
  int row_;  ///< Of the cache.
  int end_key_;
};

}  // namespace foveal::cuda::decode
