// Our own declarations of the driver, NVRTC and cuBLASLt, against NVIDIA's headers.
#include <gtest/gtest.h>

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)
#include <cuda.h>
#include <nvrtc.h>
#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif

#include <string>
#include <type_traits>
#include <vector>

#include "core/text.hpp"
#include "cuda/device/tiled/params.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/matmul.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/toolkit.hpp"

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
  static_assert(sizeof(Driver) == 22 * sizeof(void*), "List any new function below.");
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
  EXPECT_DECLARED(Driver, cuMemsetD8Async);
  EXPECT_DECLARED(Driver, cuLibraryLoadData);
  EXPECT_DECLARED(Driver, cuLibraryGetKernel);
  EXPECT_DECLARED(Driver, cuKernelGetFunction);
  EXPECT_DECLARED(Driver, cuFuncSetAttribute);
  EXPECT_DECLARED(Driver, cuLaunchKernelEx);
  EXPECT_DECLARED(Driver, cuTensorMapEncodeTiled);
}

TEST(NvidiaAbi, NvrtcFunctions) {
  static_assert(sizeof(NvrtcFunctions) == 13 * sizeof(void*), "List any new function below.");
  EXPECT_DECLARED(NvrtcFunctions, nvrtcVersion);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetErrorString);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcCreateProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcDestroyProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcCompileProgram);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetProgramLogSize);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetProgramLog);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetCUBINSize);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetCUBIN);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetPTXSize);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetPTX);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetNumSupportedArchs);
  EXPECT_DECLARED(NvrtcFunctions, nvrtcGetSupportedArchs);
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

#if __has_include(<cublasLt.h>)
TEST(NvidiaAbi, CublasLtFunctions) {
  static_assert(sizeof(lt::Functions) == 12 * sizeof(void*), "List any new function below.");
  EXPECT_DECLARED(lt::Functions, cublasLtCreate);
  EXPECT_DECLARED(lt::Functions, cublasLtGetStatusString);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulDescCreate);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulDescDestroy);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulDescSetAttribute);
  EXPECT_DECLARED(lt::Functions, cublasLtMatrixLayoutCreate);
  EXPECT_DECLARED(lt::Functions, cublasLtMatrixLayoutDestroy);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulPreferenceCreate);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulPreferenceDestroy);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulPreferenceSetAttribute);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmulAlgoGetHeuristic);
  EXPECT_DECLARED(lt::Functions, cublasLtMatmul);
}

TEST(NvidiaAbi, CublasLtConstants) {
  using namespace lt;
  EXPECT_CONSTANT(Status::success, CUBLAS_STATUS_SUCCESS);
  EXPECT_CONSTANT(Status::invalid_value, CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_CONSTANT(Status::arch_mismatch, CUBLAS_STATUS_ARCH_MISMATCH);
  EXPECT_CONSTANT(Status::not_supported, CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_CONSTANT(DataType::float32, CUDA_R_32F);
  EXPECT_CONSTANT(DataType::float16, CUDA_R_16F);
  EXPECT_CONSTANT(DataType::bfloat16, CUDA_R_16BF);
  EXPECT_CONSTANT(DataType::e4m3, CUDA_R_8F_E4M3);
  EXPECT_CONSTANT(DataType::e5m2, CUDA_R_8F_E5M2);
  EXPECT_CONSTANT(ComputeType::float32, CUBLAS_COMPUTE_32F);
  EXPECT_CONSTANT(ComputeType::tf32, CUBLAS_COMPUTE_32F_FAST_TF32);
  EXPECT_CONSTANT(Transpose::yes, CUBLAS_OP_T);
  EXPECT_CONSTANT(Epilogue::bias, CUBLASLT_EPILOGUE_BIAS);
  EXPECT_CONSTANT(Reduction::in_compute_type, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  EXPECT_CONSTANT(OperationAttribute::transpose_a, CUBLASLT_MATMUL_DESC_TRANSA);
  EXPECT_CONSTANT(OperationAttribute::transpose_b, CUBLASLT_MATMUL_DESC_TRANSB);
  EXPECT_CONSTANT(OperationAttribute::epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
  EXPECT_CONSTANT(OperationAttribute::bias_pointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  EXPECT_CONSTANT(OperationAttribute::a_scale_pointer, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
  EXPECT_CONSTANT(OperationAttribute::b_scale_pointer, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
  EXPECT_CONSTANT(OperationAttribute::fast_accumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
  EXPECT_CONSTANT(PreferenceAttribute::max_workspace_bytes,
                  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  EXPECT_CONSTANT(PreferenceAttribute::reduction_mask, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
  EXPECT_CONSTANT(PreferenceAttribute::a_alignment_bytes,
                  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
  EXPECT_CONSTANT(PreferenceAttribute::b_alignment_bytes,
                  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
  EXPECT_CONSTANT(PreferenceAttribute::c_alignment_bytes,
                  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
  EXPECT_CONSTANT(PreferenceAttribute::d_alignment_bytes,
                  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
}

TEST(NvidiaAbi, CublasLtStructures) {
  using Theirs = cublasLtMatmulHeuristicResult_t;
  EXPECT_EQ(sizeof(lt::Algorithm), sizeof(cublasLtMatmulAlgo_t));
  EXPECT_EQ(sizeof(lt::Heuristic), sizeof(Theirs));
  EXPECT_EQ(offsetof(lt::Heuristic, workspace_bytes), offsetof(Theirs, workspaceSize));
  EXPECT_EQ(offsetof(lt::Heuristic, status), offsetof(Theirs, state));
}

/// The header gives an attribute's type only in a comment. The library checks it, with no GPU.
TEST(NvidiaAbi, CublasLtTakesEveryAttribute) {
  prefer_toolkit_folders({NVIDIA_LIBRARIES});
  const Matmul matmul({.rows = 16,
                       .columns = 16,
                       .k = 16,
                       .a = {DType::float8_e4m3fn, false, 16, true},
                       .b = {DType::float8_e5m2, true, 16, true},
                       .result_dtype = DType::bfloat16,
                       .result_pitch = 16,
                       .has_bias = true,
                       .fast_accumulation = true});
  alignas(kMatmulAlignmentBytes) const float unread = 0;
  const auto operation =
      matmul.operation({.a_descale = &unread, .b_descale = &unread, .bias = &unread});
  EXPECT_NE(Matmul::preference(90, kMatmulAlignmentBytes), nullptr);
  EXPECT_EQ(lt::library().cublasLtMatmulDescSetAttribute(
                operation.get(), lt::OperationAttribute::fast_accumulation, &unread, 4),
            lt::Status::invalid_value);
}
#else
TEST(NvidiaAbi, CublasLt) { GTEST_SKIP() << "needs cublasLt.h"; }
#endif

}  // namespace
}  // namespace foveal::cuda

#else
TEST(NvidiaAbi, Declarations) { GTEST_SKIP() << "needs cuda.h and nvrtc.h"; }
#endif
