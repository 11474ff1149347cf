find_package(GTest)
if(NOT GTest_FOUND)
  add_test(NAME "C++ tests need GoogleTest" COMMAND "${CMAKE_COMMAND}" -E echo "not installed")
  set_tests_properties("C++ tests need GoogleTest" PROPERTIES SKIP_REGULAR_EXPRESSION "not installed")
  return()
endif()

add_executable(foveal_tests common_test.cpp disk_cache_test.cpp mask_summary_test.cpp
                            nvidia_abi_test.cpp overlap_test.cpp plan_test.cpp planner_test.cpp)
target_link_libraries(foveal_tests PRIVATE foveal foveal_internal GTest::gtest_main)

# NVIDIA's headers, from a toolkit or from the wheels that PyTorch brings.
find_package(Python COMPONENTS Interpreter)
find_path(NVIDIA_INCLUDE_DIR nvrtc.h
          PATHS "${Python_SITELIB}/nvidia/cu13" ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
          PATH_SUFFIXES include)
if(NVIDIA_INCLUDE_DIR)
  target_include_directories(foveal_tests SYSTEM PRIVATE "${NVIDIA_INCLUDE_DIR}")
endif()

include(GoogleTest)
gtest_discover_tests(foveal_tests DISCOVERY_MODE PRE_TEST)
