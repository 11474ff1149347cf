#pragma once

namespace foveal::cuda {

/// The bound of soft-capping, in units of log2.
struct Softcap {
  float bound;
  float inverse;
};

}  // namespace foveal::cuda
