#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/hopper/shelf.cuh"
#include "cuda/device/ptx/global.cuh"

namespace foveal::cuda {

/// Of a thread's two rows: the score that their weights are measured from, and their sum.
struct alignas(16) Mass {
  float references[2] = {-kFloatMax, -kFloatMax};  // Finite, so that a hidden score weighs 0.
  float sums[2] = {};

  FOVEAL_DEVICE bool is_empty() const { return sums[0] == 0 & sums[1] == 0; }
};

/// What the tensor cores have summed since the last flush: outputs, then V's tally channels.
template <int Outputs>
struct Stretch {
  float sums[Outputs + 4] = {};

  /// Of the last tile's weights.
  FOVEAL_DEVICE float& tally(int row) { return sums[Outputs + 2 * row]; }
  /// Of the weights of the keys that are not centred.
  FOVEAL_DEVICE float& uncentred(int row) { return sums[Outputs + 2 * row + 1]; }

  /// Assigning 0, or reading the old value after this, would make ptxas serialise the products.
  static FOVEAL_DEVICE void clear(float& sum) { sum *= 0; }
};

/// The sum of a row's stretches, in true FP32, on the shelf. The slots are never cleared, but
/// ignored while they have no mass.
template <ForwardConfig Config>
class Totals {
 public:
  static constexpr int kOutputs = Config.output_dim() / 2;

  struct Shared {
    Vector<float, 2> uncentred[Config.consumer_threads()];
    Mass masses[Config.consumer_threads() / 4];  // Of each quad.
  };

  FOVEAL_DEVICE Totals(Shared& shared, Shelf<Config> shelf) : shared_(shared), shelf_(shelf) {
    const u32 thread = thread_index();
    if (thread % 4 == 0) shared_.masses[thread / 4] = {};
    __syncwarp();
    shared_.uncentred[thread] = {};
  }

  /// Leaves the stretch empty.
  FOVEAL_DEVICE void add(Stretch<kOutputs>& stretch, const Mass& mass) {
    const u32 thread = thread_index();
    const Mass total = shared_.masses[thread / 4];
    // Reading the workspace takes as long as two tiles, but adding to it does not wait.
    const bool in_place =
        !Config.shelf_on_chip &&
        !any_lane(total.is_empty() | outgrows(mass, total, 0) | outgrows(mass, total, 1));
    const Joint joint = join(total, mass, stretch, in_place, thread);
    if (in_place) {
      FOVEAL_UNROLL
      for (int group = 0; group < kOutputs / 4; ++group) {
        float part[4];
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          part[i] = stretch.sums[4 * group + i] * joint.stretch_factors[row_of(i)];
          stretch.clear(stretch.sums[4 * group + i]);
        }
        ptx::add_to(&slot(group, thread), part, true);
      }
      return;
    }
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 4; ++group) {
      slot(group, thread) = sum(joint, stretch, group, thread);
      FOVEAL_UNROLL
      for (int i = 4 * group; i < 4 * group + 4; ++i) stretch.clear(stretch.sums[i]);
    }
  }

  /// Adds the totals to the last stretch, and gives the mass of both.
  FOVEAL_DEVICE Mass add_into(Stretch<kOutputs>& stretch, const Mass& mass, float (&uncentred)[2]) {
    const u32 thread = thread_index();
    const Mass total = shared_.masses[thread / 4];
    uncentred[0] = stretch.uncentred(0), uncentred[1] = stretch.uncentred(1);
    if (!any_lane(!total.is_empty())) return mass;
    const Joint joint = join(total, mass, stretch, false, thread);
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 4; ++group) {
      const Vector<float, 4> both = sum(joint, stretch, group, thread);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) stretch.sums[4 * group + i] = both[i];
      shelf_.pace(group + 1);
    }
    uncentred[0] = shared_.uncentred[thread][0], uncentred[1] = shared_.uncentred[thread][1];
    return joint.mass;
  }

 private:
  struct Joint {
    Mass mass;
    bool has_totals;
    float total_factors[2];
    float stretch_factors[2];
  };

  /// Whether the totals must be rescaled to take the stretch.
  static FOVEAL_DEVICE bool outgrows(const Mass& stretch, const Mass& total, int row) {
    constexpr float kMostLag = 24;
    return !(stretch.references[row] - total.references[row] <= kMostLag);
  }

  /// Adds all but the outputs.
  FOVEAL_DEVICE Joint join(Mass total, const Mass& mass, Stretch<kOutputs>& stretch,
                           bool keeps_references, u32 thread) {
    Joint joint;
    joint.has_totals = !total.is_empty();
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float reference = keeps_references ? total.references[row]
                                               : fmaxf(total.references[row], mass.references[row]);
      joint.total_factors[row] = ptx::exp2(total.references[row] - reference);
      joint.stretch_factors[row] = ptx::exp2(mass.references[row] - reference);
      joint.mass.references[row] = reference;
      joint.mass.sums[row] =
          total.sums[row] * joint.total_factors[row] + mass.sums[row] * joint.stretch_factors[row];
    }
    __syncwarp();  // The quad has read what its first lane now replaces.
    if (thread % 4 == 0) shared_.masses[thread / 4] = joint.mass;
    __syncwarp();
    Vector<float, 2> uncentred = shared_.uncentred[thread];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      uncentred[row] = uncentred[row] * joint.total_factors[row] +
                       stretch.uncentred(row) * joint.stretch_factors[row];
      stretch.clear(stretch.uncentred(row));
    }
    shared_.uncentred[thread] = uncentred;
    return joint;
  }

  FOVEAL_DEVICE Vector<float, 4> sum(const Joint& joint, const Stretch<kOutputs>& stretch,
                                     int group, u32 thread) const {
    Vector<float, 4> total{};
    if (joint.has_totals) total = slot(group, thread);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      total[i] = total[i] * joint.total_factors[row_of(i)] +
                 stretch.sums[4 * group + i] * joint.stretch_factors[row_of(i)];
    }
    return total;
  }

  FOVEAL_DEVICE Vector<float, 4>& slot(int group, u32 thread) const {
    return shelf_.template at<Vector<float, 4>>(group, thread);
  }

  Shared& shared_;
  Shelf<Config> shelf_;
};

}  // namespace foveal::cuda
