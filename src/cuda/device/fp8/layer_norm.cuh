#pragma once

#include "common/fp8_rules.hpp"
#include "cuda/device/amax.cuh"
#include "cuda/device/fp8/row_team.cuh"

namespace foveal::cuda {

template <NormConfig Config>
FOVEAL_DEVICE void layer_norm(const fp8::NormPass& pass) {
  const fp8::NormOperands& norm = pass.norm;
  RowTeam<Config, kNormThreads> team(norm);
  const float count = norm.columns, scale = fp8::or_one(pass.scale);
  float amax = 0;
  for (int row = team.index(); row < norm.rows; row += team.count()) {
    RowRuns<Config.x, Config.held> x(norm.x, team, row);
    Vector<float, 1> sum{};
    team.for_each_run(row, [&](const RunPlace& place, int slot) {
      const auto run = x.at(place, slot);
      sum[0] += ((run[0] + run[1]) + (run[2] + run[3])) + ((run[4] + run[5]) + (run[6] + run[7]));
    });
    team.add_up(sum);
    const float center = sum[0] / count;

    Vector<float, 2> sums{};
    team.for_each_run(row, [&](const RunPlace& place, int slot) {
      const auto run = x.at(place, slot);
      FOVEAL_UNROLL
      for (int i = 0; i < kRunElements; ++i) {
        const float distance = run.has(place, i) ? run[i] - center : 0;
        sums[0] += distance;
        sums[1] += distance * distance;
      }
    });
    team.add_up(sums);
    const fp8::RowMoments moments(sums[0], sums[1], count, pass.eps);
    const float rstd = rsqrtf(moments.variance);
    if (team.member() == 0) {
      norm.mean[row] = center + moments.residue;
      norm.rstd[row] = rstd;
    }

    team.for_each_run(row, [&](const RunPlace& place, int slot) {
      const auto run = x.at(place, slot);
      const auto bias = StoredRun<Config.bias>::read(pass.bias, {0, place.column, place.width});
      RunFloats values = team.gamma(place);
      FOVEAL_UNROLL
      for (int i = 0; i < kRunElements; ++i) {
        values[i] *= (run[i] - center - moments.residue) * rstd;
        if constexpr (Config.bias.present) values[i] += bias[i];
        if constexpr (Config.infinity_as_nan) values[i] = fp8::finite_or_nan(values[i], 0.0F);
        if (run.has(place, i)) amax = fmaxf(amax, fabsf(values[i]));
      }
      StoredRun<Config.result>::of(values, scale).write(pass.result, place);
    });
  }
  // By warps: racecheck faults a barrier of the block that teams reach while others use their own.
  amax = warp_largest(amax);
  if (pass.amax != nullptr && lane_index() == 0) raise_amax(pass.amax, amax);
}

/// A thread's columns of its team's part of some sums: in registers if the runs are held.
template <int Held>
class ColumnSums {
 public:
  template <class Team>
  FOVEAL_DEVICE ColumnSums(const fp8::PartialSums& sums, const Team& team)
      : view_{reinterpret_cast<u8*>(sums.data), sums.columns * 4, 4} {
    if constexpr (Held == 0) {
      team.for_each_run(team.index(),
                        [&](const RunPlace& place, int) { Run{}.write(view_, place); });
    }
  }

  FOVEAL_DEVICE void add(const RunFloats& terms, int part, RunPlace place, int slot) {
    place.row = part;
    const Run stored = Held == 0 ? Run::read(view_, place) : Run{};
    FOVEAL_UNROLL
    for (int i = 0; i < kRunElements; ++i) {
      sums_[slot][i] = (Held == 0 ? stored[i] : sums_[slot][i]) + terms[i];
    }
    if constexpr (Held == 0) Run::of(sums_[slot]).write(view_, place);
  }

  template <class Team>
  FOVEAL_DEVICE void finish(const Team& team) const {
    if constexpr (Held > 0) {
      team.for_each_run(team.index(), [&](const RunPlace& place, int slot) {
        Run::of(sums_[slot]).write(view_, place);
      });
    }
  }

 private:
  /// Runs are held only if the rows are whole runs, and then these rows are aligned too.
  using Run = StoredRun<MatrixLayout{true, DType::float32, (Held > 0)}>;

  fp8::MatrixView view_;
  RunFloats sums_[larger(Held, 1)]{};
};

/// Each team that has a row writes one part of the sums.
template <NormConfig Config>
FOVEAL_DEVICE void layer_norm_backward(const fp8::NormBackwardPass& pass) {
  const fp8::NormOperands& norm = pass.norm;
  RowTeam<Config, kNormBackwardThreads> team(norm);
  if (team.index() >= norm.rows) return;
  ColumnSums<Config.held> weight_sums(pass.weight_sums, team), bias_sums(pass.bias_sums, team);
  const float count = norm.columns;
  for (int row = team.index(); row < norm.rows; row += team.count()) {
    RowRuns<Config.x, Config.held> x(norm.x, team, row);
    RowRuns<Config.result_gradient, Config.held> gradient(pass.result_gradient, team, row);
    const float mean = norm.mean[row], rstd = norm.rstd[row];

    Vector<float, 2> sums{};
    team.for_each_run(row, [&](const RunPlace& place, int slot) {
      const auto x_run = x.at(place, slot);
      const auto gradient_run = gradient.at(place, slot);
      const RunFloats gamma = team.gamma(place);
      RunFloats plain, along;
      FOVEAL_UNROLL
      for (int i = 0; i < kRunElements; ++i) {
        plain[i] = gradient_run[i];
        along[i] = x_run.has(place, i) ? plain[i] * ((x_run[i] - mean) * rstd) : 0;
        sums[0] += plain[i] * gamma[i];
        sums[1] += along[i] * gamma[i];
      }
      bias_sums.add(plain, team.index(), place, slot);
      weight_sums.add(along, team.index(), place, slot);
    });
    team.add_up(sums);
    const float level = sums[0] / count, slope = sums[1] / count;

    team.for_each_run(row, [&](const RunPlace& place, int slot) {
      const auto x_run = x.at(place, slot);
      const auto gradient_run = gradient.at(place, slot);
      RunFloats values = team.gamma(place);
      FOVEAL_UNROLL
      for (int i = 0; i < kRunElements; ++i) {
        values[i] = gradient_run[i] * values[i] - level - (x_run[i] - mean) * rstd * slope;
      }
      StoredRun<Config.result>::of(values, rstd).write(pass.x_gradient, place);
    });
  }
  weight_sums.finish(team);
  bias_sums.finish(team);
}

}  // namespace foveal::cuda
