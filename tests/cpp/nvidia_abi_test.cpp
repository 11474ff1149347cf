// Our own declarations of the driver and NVRTC, against NVIDIA's headers.
#include <gtest/gtest.h>

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)
#include <cuda.h>
#include <nvrtc.h>

#include <string>
#include <type_traits>
#include <vector>

#include "core/text.hpp"
#include "cuda/device/hopper/params.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace foveal::cuda {
namespace {

/// How a value is passed: its kind and size, and for a pointer to a number that number's too.
template <class T>
std::string passing() {
  if constexpr (std::is_pointer_v<T>) {
    using Target = std::remove_pointer_t<T>;
    if constexpr (std::is_integral_v<Target> || std::is_enum_v<Target>) {
      return concat("*", passing<Target>());
    } else {
      return "*";
    }
  } else {
    static_assert(std::is_integral_v<T> || std::is_enum_v<T>);
    return concat("int", 8 * sizeof(T));
  }
}

template <class Returned, class... Arguments>
std::vector<std::string> signature(std::type_identity<Returned (*)(Arguments...)> /*function*/) {
  return {passing<Returned>(), passing<Arguments>()...};
}

#define EXPECT_DECLARED(Table, function)                                \
  EXPECT_EQ(signature(std::type_identity<decltype(Table::function)>{}), \
            signature(std::type_identity<decltype(&::function)>{}))

TEST(NvidiaAbi, DriverFunctions) {
  static_assert(sizeof(Driver) == 21 * sizeof(void*), "List any new function below.");
  EXPECT_DECLARED(Driver, cuInit);
  EXPECT_DECLARED(Driver, cuDriverGetVersion);
  EXPECT_DECLARED(Driver, cuGetErrorString);
  EXPECT_DECLARED(Driver, cuDeviceGetCount);
  EXPECT_DECLARED(Driver, cuDeviceGet);
  EXPECT_DECLARED(Driver, cuDeviceGetName);
  EXPECT_DECLARED(Driver, cuDeviceTotalMem_v2);
  EXPECT_DECLARED(Driver, cuDeviceGetAttribute);
  EXPECT_DECLARED(Driver, cuDevicePrimaryCtxRetain);
  EXPECT_DECLARED(Driver, cuCtxGetCurrent);
  EXPECT_DECLARED(Driver, cuCtxPushCurrent_v2);
  EXPECT_DECLARED(Driver, cuCtxPopCurrent_v2);
  EXPECT_DECLARED(Driver, cuStreamIsCapturing);
  EXPECT_DECLARED(Driver, cuStreamSynchronize);
  EXPECT_DECLARED(Driver, cuMemcpyDtoHAsync_v2);
  EXPECT_DECLARED(Driver, cuLibraryLoadData);
  EXPECT_DECLARED(Driver, cuLibraryGetKernel);
  EXPECT_DECLARED(Driver, cuKernelGetFunction);
  EXPECT_DECLARED(Driver, cuFuncSetAttribute);
  EXPECT_DECLARED(Driver, cuLaunchKernelEx);
  EXPECT_DECLARED(Driver, cuTensorMapEncodeTiled);
}

TEST(NvidiaAbi, NvrtcFunctions) {
  static_assert(sizeof(NvrtcFunctions) == 9 * sizeof(void*), "List any new function below.");
  EXPECT_DECLARED(NvrtcFunctions, nvrtcVersion);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetErrorString);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcCreateProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcDestroyProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcCompileProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetProgramLogSize);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetProgramLog);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetCUBINSize);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetCUBIN);
}

#define EXPECT_CONSTANT(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(NvidiaAbi, Constants) {
  EXPECT_CONSTANT(DeviceAttribute::multiprocessor_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_CONSTANT(DeviceAttribute::l2_cache_size, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  EXPECT_CONSTANT(DeviceAttribute::compute_capability_major,
                  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_CONSTANT(DeviceAttribute::compute_capability_minor,
                  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_CONSTANT(DeviceAttribute::max_shared_memory_per_block_optin,
                  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_CONSTANT(FunctionAttribute::max_dynamic_shared_size_bytes,
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_CONSTANT(TensorMapType::uint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_CONSTANT(TensorMapInterleave::none, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_CONSTANT(TensorMapSwizzle::bytes_128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_CONSTANT(TensorMapL2Promotion::bytes_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  EXPECT_CONSTANT(TensorMapFill::zeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  EXPECT_CONSTANT(LaunchAttributeId::programmatic_stream_serialization,
                  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST(NvidiaAbi, Structures) {
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
  EXPECT_GE(alignof(TensorMap), alignof(CUtensorMap));
}

}  // namespace
}  // namespace foveal::cuda

#else
TEST(NvidiaAbi, Declarations) { GTEST_SKIP() << "needs cuda.h and nvrtc.h"; }
#endif
