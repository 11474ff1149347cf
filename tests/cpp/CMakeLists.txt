# The examples are built as a user would build them: for this machine, with no sanitizer.
if(FOVEAL_PACKAGE AND NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_subdirectory(package)
endif()

if(FOVEAL_GTEST_SOURCE)
  add_subdirectory("${FOVEAL_GTEST_SOURCE}" googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest)
endif()
if(NOT TARGET GTest::gtest_main)
  add_test(NAME "C++ tests need GoogleTest" COMMAND "${CMAKE_COMMAND}" -E echo "not installed")
  set_tests_properties("C++ tests need GoogleTest" PROPERTIES SKIP_REGULAR_EXPRESSION "not installed")
  return()
endif()

file(GLOB tests CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *_test.cpp)
set(c_tests c_attention_test.cpp c_operations_test.cpp c_fuzzed_test.cpp)
list(REMOVE_ITEM tests ${c_tests} amx_test.cpp devices_test.cpp gpu_gemm_test.cpp
     threads_test.cpp workspace_bound_test.cpp)
add_executable(foveal_tests ${tests})
target_link_libraries(foveal_tests PRIVATE foveal foveal_internal GTest::gtest_main)
if(FOVEAL_PRECOMPILE)
  target_precompile_headers(foveal_tests PRIVATE <gtest/gtest.h> <cmath> <random>)
endif()
# Optimising these would take far longer than running them.
target_compile_options(foveal_tests PRIVATE -O0)
set_source_files_properties(gpu_gemm_test.cpp workspace_bound_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(FOVEAL_PACKAGE)
  target_sources(foveal_tests PRIVATE ${c_tests})
  target_link_libraries(foveal_tests PRIVATE foveal_c foveal_problem_trial)
endif()

# NVIDIA's headers, from a toolkit or from the wheels that PyTorch brings.
find_package(Python COMPONENTS Interpreter)
find_path(NVIDIA_INCLUDE_DIR nvrtc.h
          PATHS "${Python_SITELIB}/nvidia/cu13" ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
          PATH_SUFFIXES include)
if(NVIDIA_INCLUDE_DIR AND NOT CMAKE_CROSSCOMPILING)
  target_include_directories(foveal_tests SYSTEM PRIVATE "${NVIDIA_INCLUDE_DIR}")
  if(NOT EXISTS "${NVIDIA_INCLUDE_DIR}/crt")
    target_include_directories(foveal_tests SYSTEM PRIVATE nvidia_fallbacks)
  endif()
  target_compile_definitions(foveal_tests PRIVATE NVIDIA_LIBRARIES="${NVIDIA_INCLUDE_DIR}/../lib")
endif()

include(GoogleTest)
gtest_discover_tests(foveal_tests DISCOVERY_MODE PRE_TEST)

if(TARGET foveal_cpu_amx)
  # The linker finds these kernels first, and so leaves the library's own out.
  foveal_add_vector_objects(stand_in_amx avx512 "${PROJECT_SOURCE_DIR}/src/cpu/amx/stages.cpp")
  target_compile_definitions(
    stand_in_amx PRIVATE FOVEAL_AMX_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/stand_in_amx.hpp")
  target_compile_options(stand_in_amx PRIVATE $<$<CONFIG:Release>:-O1>)
  add_executable(foveal_amx_tests amx_test.cpp)
  target_link_libraries(foveal_amx_tests PRIVATE stand_in_amx foveal foveal_internal
                                                 GTest::gtest_main)
  gtest_discover_tests(foveal_amx_tests DISCOVERY_MODE PRE_TEST)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # The tests link this libcuda.so.1, so foveal's dlopen() finds it already loaded. An old-style
  # RPATH puts it before any real driver in LD_LIBRARY_PATH.
  add_library(stand_in_driver SHARED stand_in_driver.cpp)
  set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                   LIBRARY_OUTPUT_DIRECTORY stand_in)
  target_link_libraries(stand_in_driver PRIVATE foveal_internal)

  function(foveal_add_driver_tests name)
    add_executable(foveal_${name}_tests ${name}_test.cpp)
    target_link_libraries(foveal_${name}_tests PRIVATE foveal foveal_internal stand_in_driver
                                                       GTest::gtest_main)
    target_link_options(foveal_${name}_tests PRIVATE LINKER:--disable-new-dtags)
    target_compile_definitions(
      foveal_${name}_tests PRIVATE NVIDIA_WHEELS="${Python_SITELIB}/nvidia"
                                   KERNEL_CACHE="${FOVEAL_TEST_KERNELS}")
    gtest_discover_tests(foveal_${name}_tests DISCOVERY_MODE PRE_TEST)
  endfunction()

  set(FOVEAL_TEST_KERNELS "${CMAKE_CURRENT_BINARY_DIR}/kernels" CACHE PATH "The tests' kernel cache")
  foveal_add_driver_tests(devices)
  foveal_add_driver_tests(threads)

  foveal_add_driver_tests(workspace_bound)
  # Its own Function never launches, and so reads none of its fields.
  set_property(SOURCE workspace_bound_test.cpp APPEND PROPERTY COMPILE_OPTIONS
                                                               -Wno-unused-private-field)
  add_test(NAME WorkspaceBound.OnTuring
           COMMAND foveal_workspace_bound_tests --gtest_filter=*.Covers*/ampere)
  set_tests_properties(WorkspaceBound.OnTuring PROPERTIES ENVIRONMENT FOVEAL_GPU_ARCH=sm_75)

  add_library(stand_in_cublaslt SHARED stand_in_cublaslt.cpp)
  target_include_directories(stand_in_cublaslt PRIVATE "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(stand_in_cublaslt PRIVATE foveal_internal stand_in_driver)

  # foveal::fp8::convert(const Conversion&, const Resources&)
  set(convert _ZN6foveal3fp87convertERKNS0_10ConversionERKNS_9ResourcesE)
  foveal_add_driver_tests(gpu_gemm)
  target_link_libraries(foveal_gpu_gemm_tests PRIVATE stand_in_cublaslt)
  target_link_options(foveal_gpu_gemm_tests PRIVATE LINKER:--wrap=${convert})
  target_compile_definitions(
    foveal_gpu_gemm_tests PRIVATE CONVERT_SYMBOL="${convert}"
                                  STAND_IN_CUBLASLT="$<TARGET_FILE:stand_in_cublaslt>")
endif()
