cmake_minimum_required(VERSION 3.26)

set(version_file "${CMAKE_CURRENT_SOURCE_DIR}/python/foveal/__init__.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_file}")
file(STRINGS "${version_file}" version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(foveal VERSION ${version} LANGUAGES CXX)

option(FOVEAL_PACKAGE "Build the C library, and install it with the C++ one" ON)
option(FOVEAL_PYTHON "Build the Python module" OFF)
option(FOVEAL_TESTS "Build the C++ tests, if GoogleTest is installed" OFF)
option(FOVEAL_PRECOMPILE "Precompile the standard headers, which clang-tidy cannot then read" ON)
option(FOVEAL_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# What the project's own targets share: private headers and warnings.
add_library(foveal_internal INTERFACE)
target_include_directories(foveal_internal INTERFACE src)
if(NOT MSVC)
  target_compile_options(foveal_internal INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                                                   $<$<BOOL:${FOVEAL_WERROR}>:-Werror>)
endif()

# Device code is not compiled here. It travels as text, for NVRTC.
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
     include/foveal/dtype.hpp src/common/*.hpp src/cuda/device/*.hpp src/cuda/device/*.cuh)
add_custom_command(
  OUTPUT embedded_sources.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DPATHS=${device_headers}"
          -DOUTPUT=embedded_sources.cpp -P "${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake"
  DEPENDS ${device_headers} cmake/embed_sources.cmake
  VERBATIM)

file(GLOB host_sources CONFIGURE_DEPENDS src/api/*.cpp src/core/*.cpp src/cuda/runtime/*.cpp
     src/cuda/ops/*.cpp)
add_library(foveal STATIC ${host_sources} embedded_sources.cpp)
add_library(foveal::foveal ALIAS foveal)
find_package(Threads REQUIRED)
configure_file(cmake/version.h.in include/foveal/version.h @ONLY)
set(public_headers "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                   "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
target_include_directories(foveal PUBLIC ${public_headers})
target_compile_features(foveal PUBLIC cxx_std_20)
target_link_libraries(foveal PRIVATE $<BUILD_LOCAL_INTERFACE:foveal_internal> Threads::Threads
                                     ${CMAKE_DL_LIBS})
add_subdirectory(src/cpu)
if(FOVEAL_PRECOMPILE)
  target_precompile_headers(foveal PRIVATE <algorithm> <cmath> <functional> <memory> <mutex>
                                           <optional> <span> <sstream> <unordered_map> <vector>)
endif()

if(FOVEAL_PACKAGE)
  add_subdirectory(src/c)
  include(cmake/package.cmake)
endif()
if(FOVEAL_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(FOVEAL_TESTS)
  enable_testing()
  if(FOVEAL_PACKAGE)
    add_subdirectory(tests/fuzz)
  endif()
  add_subdirectory(tests/cpp)
endif()
