// Keeps a long sum in the tensor cores' accumulator short.
#pragma once

#include "cuda/device/leading_bits.cuh"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda::mma {

/// Now and then a strip's leading bits are set aside. They wait in the strip's own rows of the
/// output, which nothing else touches before the end: Q is in shared memory, even if it was there.
template <ForwardConfig Config>
class Bank {
 public:
  /// Of each quad's rows: the softmax's bases at the last deposit.
  struct Shared {
    Vector<float, 2> bases[Config.consumer_threads() / 4];
  };

  FOVEAL_DEVICE Bank(const ForwardParams& params, Shared& shared, ScoutedJob job, int consumer)
      : params_(params),
        bases_(shared.bases[quad_in_block<Config>(consumer)]),
        rows_(Rows<Config>::of(job, consumer)) {}

  /// Before anything else. A weight from this base is worth nothing.
  FOVEAL_DEVICE void open() const { keep({-infinity(), -infinity()}); }

  /// The bank must be empty, or just withdrawn from.
  template <int Count>
  FOVEAL_DEVICE void deposit(float (&sums)[Count], Vector<float, 2> bases) const {
    for_each_row([&](int row, u8* token) {
      FOVEAL_UNROLL
      for (int i = 2 * row; i < kUsed; i += 4)
        store(token + 2 * column_of(i), take_leading_bits(sums + i));
    });
    keep(bases);
  }

  template <int Count>
  FOVEAL_DEVICE void withdraw(float (&sums)[Count], Vector<float, 2> bases) const {
    for_each_row([&](int row, const u8* token) {
      const float factor = ptx::exp2(bases_[row] - bases[row]);
      if (!(factor > 0)) return;
      FOVEAL_UNROLL
      for (int i = 2 * row; i < kUsed; i += 4) {
        if (i / 4 % 8 == 0) ptx::keep_order();
        const auto pair = load<Channels<DType::bfloat16, 2>>(token + 2 * column_of(i));
        sums[i] = fmaf(pair[0], factor, sums[i]);
        sums[i + 1] = fmaf(pair[1], factor, sums[i + 1]);
      }
    });
    __syncwarp();  // The lanes write their results, and their bases, over each other's.
  }

 private:
  static constexpr int kUsed = Config.value_dim / 2;

  FOVEAL_DEVICE void keep(Vector<float, 2> bases) const {
    if (lane_index() % 4 == 0) bases_ = bases;
    __syncwarp();
  }

  /// use(row, where the thread's first pair goes), for those that exist.
  template <class Use>
  FOVEAL_DEVICE void for_each_row(Use use) const {
    u8* head = params_.output.head_start(rows_.head()) + 2 * first_column();
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = rows_.query(row);
      if (query < rows_.end_query()) use(row, head + query * params_.output.token_stride_bytes);
    }
  }

  const ForwardParams& params_;
  Vector<float, 2>& bases_;
  Rows<Config> rows_;
};

}  // namespace foveal::cuda::mma
