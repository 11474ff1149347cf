include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(foveal PRIVATE ${sources})
if(NOT MSVC)
  # The quantisers must round as a GPU does.
  set_source_files_properties(quantizers.cpp TARGET_DIRECTORY foveal
                              PROPERTIES COMPILE_OPTIONS -ffp-contract=off
                                         SKIP_PRECOMPILE_HEADERS ON)
endif()

# The library is linked by its name (libgomp.so.1), so a process that has loaded PyTorch's copy
# shares that one, and its threads.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(foveal PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler has no OpenMP: foveal's CPU kernels will use one thread.")
endif()

# Compiles the given sources over simd/<isa>.hpp, into the namespace foveal::cpu::<isa>.
function(foveal_add_vector_objects target isa)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(${target} PRIVATE foveal_internal)
  target_compile_definitions(${target} PRIVATE FOVEAL_ISA=${isa}
                                               FOVEAL_SIMD_HEADER="cpu/simd/${isa}.hpp")
  if(isa STREQUAL portable AND NOT MSVC)
    target_compile_options(${target} PRIVATE -Wno-psabi)  # No vector crosses to other code.
  elseif(NOT isa STREQUAL portable)
    target_compile_options(${target} PRIVATE -mavx2 -mfma -mf16c -ffp-contract=off)
  endif()
  if(isa STREQUAL avx512)
    target_compile_options(${target} PRIVATE -mavx512f -mavx512bw -mavx512dq -mavx512vl
                                             -mavx512vnni -mavx512bf16)
  endif()
endfunction()

function(foveal_add_cpu_isa name vectors)
  foveal_add_vector_objects(foveal_cpu_${name} ${vectors} ${ARGN})
  target_sources(foveal PRIVATE $<TARGET_OBJECTS:foveal_cpu_${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(foveal PRIVATE FOVEAL_WITH_${upper})
endfunction()

file(GLOB routines CONFIGURE_DEPENDS */routines.cpp)
foveal_add_cpu_isa(portable portable ${routines})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT MSVC)
  check_cxx_compiler_flag(-mavx2 FOVEAL_COMPILER_HAS_AVX2)
  if(FOVEAL_COMPILER_HAS_AVX2)
    foveal_add_cpu_isa(avx2 avx2 ${routines})
  endif()
  check_cxx_compiler_flag(-mavx512bf16 FOVEAL_COMPILER_HAS_AVX512)
  if(FOVEAL_COMPILER_HAS_AVX512)
    foveal_add_cpu_isa(avx512 avx512 ${routines})
    check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" FOVEAL_ASSEMBLER_HAS_AMX)
    if(FOVEAL_ASSEMBLER_HAS_AMX)
      foveal_add_cpu_isa(amx avx512 amx/stages.cpp)
      target_compile_definitions(foveal_cpu_amx
                                 PRIVATE FOVEAL_AMX_HEADER="cpu/amx/instructions.hpp")
    endif()
  endif()
endif()
