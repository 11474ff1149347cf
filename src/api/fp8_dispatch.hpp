#pragma once

#include "cpu/fp8.hpp"
#include "cuda/ops/fp8.hpp"
#include "foveal/operands.hpp"

namespace foveal::fp8 {

template <class Pass>
void run(const Pass& pass, Device device, const Resources& resources) {
  if (device.kind == DeviceKind::cpu) {
    cpu::run_fp8(pass, resources.cpu_threads);
  } else {
    cuda::run_fp8(pass, device.index, resources.stream);
  }
}

}  // namespace foveal::fp8
