// Results over some of a row's keys: joining them, and writing the whole.
#pragma once

#include "cuda/device/decode/line.cuh"
#include "cuda/device/ptx/math.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda::decode {

/// Subtracting first keeps the exponent exact near the top, however large that is.
FOVEAL_DEVICE float weight_of(float score, float top) { return ptx::exp2((score - top) * kLog2E); }

/// A row's largest score, and the sum of its weights.
struct alignas(8) Mass {
  float top = -kFloatMax;  ///< Finite, so that a hidden score weighs 0, not NaN.
  float sum = 0;
};

/// Four channels of one row, not yet divided by the sum.
struct Part {
  Mass mass;
  Vector<float, 4> output{};

  /// A row of results has `channels` floats, then its mass.
  static FOVEAL_DEVICE Part read(const float* row, int channels, int channel) {
    return {load<Mass>(row + channels), load<Vector<float, 4>>(row + channel)};
  }
  FOVEAL_DEVICE void write(float* row, int channels, int channel) const {
    store(row + channel, output);
    if (channel == 0) store(row + channels, mass);
  }

  FOVEAL_DEVICE void join(const Part& other) {
    const float top = fmaxf(mass.top, other.mass.top);
    const float own = weight_of(mass.top, top), others = weight_of(other.mass.top, top);
    // Not fused, so that the order of the two makes no difference.
    const auto blend = [&](float a, float b) { return __fmul_rn(a, own) + __fmul_rn(b, others); };
    mass = {top, blend(mass.sum, other.mass.sum)};
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) output[i] = blend(output[i], other.output[i]);
  }

  FOVEAL_DEVICE Part of_lane(int flipped_bit) const {
    const auto swap = [&](float x) { return __shfl_xor_sync(kAllLanes, x, flipped_bit); };
    return {{swap(mass.top), swap(mass.sum)},
            {swap(output[0]), swap(output[1]), swap(output[2]), swap(output[3])}};
  }
};

/// In the caller's tensors.
struct RowPlace {
  int head;
  int query;  ///< Counted within the sequence.

  FOVEAL_DEVICE RowPlace(const DecodeParams& params, const RowBlock& block, int key_head, int row)
      : head(key_head * params.group_size.value() + (block.first_row + row) % params.group_size),
        query((block.first_row + row) / params.group_size) {}

  FOVEAL_DEVICE u8* in(const TensorView& tensor, const RowBlock& block) const {
    return tensor.data + block.batch * tensor.batch_stride_bytes + head * tensor.head_stride_bytes +
           (block.first_query + query) * tensor.token_stride_bytes;
  }
};

/// The results of one K/V head for one block of rows. An element is four channels of a row.
template <DecodeConfig Config>
struct Results {
  static constexpr int kRowElements = Config.value_dim / 4;

  const DecodeParams& params;
  Seam seam;
  int key_head;

  FOVEAL_DEVICE int elements() const { return seam.block.rows * kRowElements; }
  static FOVEAL_DEVICE int row_of(u32 element) { return element / kRowElements; }
  static FOVEAL_DEVICE int channel_of(u32 element) { return element % kRowElements * 4; }

  /// In the workspace, for the part that the seam's stretch number `part` leaves.
  FOVEAL_DEVICE float* part_row(int part, int element) const {
    const i64 slot = 2 * (seam.first_stretch + part) + (part == 0 ? 1 : 0);
    return params.parts +
           ((slot * params.key_heads.value() + key_head) * params.part_rows + row_of(element)) *
               (Config.value_dim + 4);
  }

  FOVEAL_DEVICE void finish(int element, Part whole) const {
    const RowBlock& block = seam.block;
    const RowPlace place(params, block, key_head, row_of(element));
    const ScoreTerms& terms = params.terms;
    const bool blind = whole.mass.sum == 0;
    if (Config.sinks && block.sequence >= 0) {
      const float sink = terms.sinks.of_head(block.sequence, place.head, 0);
      const float top = fmaxf(sink, -kFloatMax);
      whole.join({{top, weight_of(sink, top)}});
    }
    float factor = 1 / whole.mass.sum;
    if (Config.scaled && !blind) factor *= terms.value_scale.of_head(block.sequence, key_head, 1);
    Vector<float, 4>& output = whole.output;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) output[i] = blind ? 0 : output[i] * factor;

    u8* address = place.in(params.output, block) + channel_of(element) * bytes_of(Config.output);
    if constexpr (Config.output == DType::float32) {
      store(address, output);
    } else {
      store(address, Vector<u32, 2>{ptx::pack_pair<Config.output>(output[0], output[1]),
                                    ptx::pack_pair<Config.output>(output[2], output[3])});
    }
    if (params.lse != nullptr && channel_of(element) == 0) {
      const i64 head = i64(block.batch) * params.query.heads.value() + place.head;
      params.lse[head * params.sequences.queries + block.first_query + place.query] =
          whole.mass.top + logf(whole.mass.sum);
    }
  }
};

/// The second launch. Each stretch that continues some rows takes an equal share of their elements,
/// so a block reads about as much whether the parts are few or many.
template <DecodeConfig Config>
FOVEAL_DEVICE void join_parts(const DecodeParams& params) {
  constexpr int kAtOnce = 4;
  const int stretch = int(blockIdx.x) / params.key_heads;
  // The first launch writes no lengths, so this is done while it still runs.
  const Results<Config> results{params, Line<Config>(params, stretch).continued_seam(stretch),
                                int(blockIdx.x) % params.key_heads};
  ptx::take_place_in_queue();
  const int parts = results.seam.parts;
  if (parts == 0) return;
  const int share = ceil_div(results.elements(), parts - 1);
  const int begin = (stretch - results.seam.first_stretch - 1) * share;
  const int end = min(results.elements(), begin + share);
  const int lanes_log2 = min(5, 32 - __clz((parts - 1) / kAtOnce)), lanes = 1 << lanes_log2;

#pragma unroll 1
  for (int first = begin; first < end; first += kDecodeThreads >> lanes_log2) {
    const int element = first + (threadIdx.x >> lanes_log2), lane = threadIdx.x & (lanes - 1);
    Part whole;
#pragma unroll 1
    for (int part = lane; element < end && part < parts; part += kAtOnce * lanes) {
      Part some[kAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (part + i * lanes >= parts) continue;
        some[i] = Part::read(results.part_row(part + i * lanes, element), Config.value_dim,
                             results.channel_of(element));
      }
      FOVEAL_UNROLL
      for (const Part& one : some) whole.join(one);
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) whole.join(whole.of_lane(bit));
    if (element < end && lane == 0) results.finish(element, whole);
  }
}

}  // namespace foveal::cuda::decode
