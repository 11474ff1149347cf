#include "cpu/processor.hpp"

#include <array>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace foveal::cpu {
namespace {

#if defined(__x86_64__) && defined(__GNUC__)

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

/// Zeros for a leaf that the processor lacks.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers found{};
  __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/// The register files that the operating system saves when it switches threads.
unsigned saved_state() {
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

/// Linux lets a process use the tiles only once it has asked. It refuses if a thread has set up a
/// signal stack that is too small for them.
bool may_use_amx() {
  constexpr unsigned kBFloat16 = 1U << 22, kTiles = 1U << 24, kInt8 = 1U << 25;
  constexpr unsigned kTileState = 0x60000;
  if (!has_all(cpuid(7).edx, kBFloat16 | kTiles | kInt8) || !has_all(saved_state(), kTileState))
    return false;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_bfloat16() { return cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, bit_AVX512BF16); }

CpuIsa best_isa() {
  constexpr unsigned kYmmState = 0x06;
  constexpr unsigned kZmmState = 0xE6;
  const Registers extended = cpuid(7);
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !has_all(extended.ebx, bit_AVX2) || !has_all(saved_state(), kYmmState)) {
    return CpuIsa::portable;
  }
  const bool avx512 =
      has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
      has_all(extended.ecx, bit_AVX512VNNI) && has_all(saved_state(), kZmmState);
  if (!avx512) return CpuIsa::avx2;
  return has_bfloat16() && may_use_amx() ? CpuIsa::amx : CpuIsa::avx512;
}

std::string brand() {
  const std::array leaves{cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  std::array<char, sizeof(leaves) + 1> text{};
  std::memcpy(text.data(), leaves.data(), sizeof(leaves));
  std::string name = text.data();
  name.erase(name.find_last_not_of(' ') + 1);
  name.erase(0, name.find_first_not_of(' '));
  return name.empty() ? "x86-64 processor" : name;
}

Processor detect() {
  return {brand(), best_isa(), has_bfloat16() && cpuid(0).ebx == signature_AMD_ebx};
}

#else

Processor detect() {
#if defined(__APPLE__)
  std::array<char, 128> text{};
  size_t bytes = text.size() - 1;
  if (sysctlbyname("machdep.cpu.brand_string", text.data(), &bytes, nullptr, 0) == 0) {
    return {text.data()};
  }
#endif
#if defined(__aarch64__)
  return {"AArch64 processor"};
#else
  return {"CPU"};
#endif
}

#endif

}  // namespace

const Processor& processor() {
  // Never destroyed: other threads may still be planning at exit.
  static const Processor& detected = *new Processor(detect());
  return detected;
}

}  // namespace foveal::cpu
