cmake_minimum_required(VERSION 3.20)
project(foveal_cpp_example LANGUAGES CXX)

find_package(foveal 0.1 REQUIRED)
add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE foveal::foveal)

# foveal needs no CUDA runtime. The example does, for its own memory and stream on a GPU.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart)
  target_compile_definitions(attention PRIVATE WITH_CUDA)
  target_link_libraries(attention PRIVATE CUDA::cudart)
endif()
