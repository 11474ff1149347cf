cmake_minimum_required(VERSION 3.20)
project(foveal_c_example LANGUAGES C)

find_package(foveal 0.1 REQUIRED)
add_executable(attention attention.c)
target_link_libraries(attention PRIVATE foveal::c m)

# foveal needs no CUDA runtime. The example does, for its own memory and stream on a GPU.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart)
  target_compile_definitions(attention PRIVATE WITH_CUDA)
  target_link_libraries(attention PRIVATE CUDA::cudart)
endif()
