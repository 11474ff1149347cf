#include "cuda/ops/merge.hpp"

#include "core/lru_cache.hpp"
#include "core/text.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr int kWarps = 8;

Function function_on(int device_index) {
  static auto& functions = *new LruCache<int, Function>(devices().size());
  if (const auto found = functions.find(device_index)) return *found;
  const Function function(merge_program(device_info(device_index).sm), "foveal_merge", device_index,
                          32 * kWarps);
  functions.insert(device_index, function);
  return function;
}

}  // namespace

Program merge_program(int sm) {
  return {
      "#include \"cuda/device/merge.cuh\"\n"
      "extern \"C\" __global__ void foveal_merge(const __grid_constant__ foveal::MergeParams "
      "params)"
      " { foveal::cuda::merge(params); }\n",
      concat("sm_", sm)};
}

void merge(const MergeParams& params, int device_index, void* stream) {
  const Function function = function_on(device_index);
  const ContextScope context(device_index);
  LaunchQueue queue{stream};
  const i64 blocks = smaller<i64>(ceil_div<i64>(params.rows, kWarps), 1 << 20);
  function.launch(static_cast<unsigned>(blocks), params, queue);
}

}  // namespace foveal::cuda
