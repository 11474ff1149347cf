// bound * tanh(score / bound). The hardware's tanh has 11 bits, too few for a log-sum-exp.
#pragma once

#include "cuda/device/ptx/math.cuh"
#include "cuda/device/softcap.hpp"

namespace foveal::cuda {

/// Up to here the polynomial is within 8e-8 of tanh(x) / x.
FOVEAL_DEVICE float small_scores_end(Softcap cap) { return 0.6F * cap.bound; }

FOVEAL_DEVICE float cap_small_score(Softcap cap, float score) {
  const float x = score * cap.inverse, square = x * x;
  const float series = fmaf(fmaf(fmaf(0.015640476F, square, -0.0522311043F), square, 0.133135207F),
                            square, -0.333326216F);
  return fmaf(series * square, score, score);
}

FOVEAL_DEVICE float cap_score(Softcap cap, float score) {
  const float rest = ptx::reciprocal(1 + ptx::exp2(score * (2 * kLog2E * cap.inverse)));
  return fabsf(score) > small_scores_end(cap) ? fmaf(rest, -2 * cap.bound, cap.bound)
                                              : cap_small_score(cap, score);
}

}  // namespace foveal::cuda
