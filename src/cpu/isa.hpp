// Finds what is compiled once per instruction set.
#pragma once

#include <array>

#include "core/device_info.hpp"

#ifdef FOVEAL_WITH_AVX2
#define FOVEAL_IN_AVX2(name) &avx2::name
#else
#define FOVEAL_IN_AVX2(name) nullptr
#endif

#ifdef FOVEAL_WITH_AVX512
#define FOVEAL_IN_AVX512(name) &avx512::name
#else
#define FOVEAL_IN_AVX512(name) nullptr
#endif

/// The address of the instruction set's own `name`, or null if the build lacks that set. AMX's is
/// AVX-512's.
#define FOVEAL_FOR_ISA(isa, name)                                                  \
  (std::array<decltype(&portable::name), 4>{&portable::name, FOVEAL_IN_AVX2(name), \
                                            FOVEAL_IN_AVX512(name),                \
                                            FOVEAL_IN_AVX512(name)}[static_cast<size_t>(isa)])
