#include "cpu/backend.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <ranges>

#include "core/decoding.hpp"
#include "core/environment.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "cpu/backward_launcher.hpp"
#include "cpu/isa.hpp"
#include "cpu/launcher.hpp"
#include "cpu/processor.hpp"
#include "cpu/routines.hpp"
#include "cpu/stager.hpp"

namespace foveal::cpu {
namespace {

constexpr std::array kIsas{CpuIsa::portable, CpuIsa::avx2, CpuIsa::avx512, CpuIsa::amx};
constexpr std::array kVectorIsas{CpuIsa::avx512, CpuIsa::avx2, CpuIsa::portable};  // Best first.

/// Keeps every sum of 8-bit products exact, and a thread's scratch near the size of its cache.
constexpr int64_t kMaxHeadDim = 1024;

const RoutineSet* amx_routines() {
#ifdef FOVEAL_WITH_AMX
  static const RoutineSet set = [] {
    RoutineSet joined = amx::kTileRoutines;
    joined.exact = avx512::kRoutines.exact;
    joined.backward = avx512::kRoutines.backward;
    return joined;
  }();
  return &set;
#else
  return nullptr;
#endif
}

/// Null if the build lacks the instruction set.
const RoutineSet* routines_of(CpuIsa isa) {
  return isa == CpuIsa::amx ? amx_routines() : FOVEAL_FOR_ISA(isa, kRoutines);
}

/// The one whose vectors it uses, and whose staged operands.
CpuIsa vectors_of(CpuIsa isa) { return std::min(isa, CpuIsa::avx512); }

CpuIsa isa_cap() {
  const auto wanted = environment("FOVEAL_CPU_ISA");
  if (!wanted) return kIsas.back();
  std::vector<std::string_view> names;
  for (const CpuIsa isa : kIsas) {
    if (name_of(isa) == *wanted) return isa;
    names.push_back(name_of(isa));
  }
  fail(ErrorCode::invalid_argument, "FOVEAL_CPU_ISA is \"", *wanted, "\". Set it to one of ",
       join(names), ", or unset it to use the best that the processor has.");
}

Refusal why_not_on(CpuIsa isa, int64_t dim, const DeviceInfo& device) {
  if (routines_of(isa) == nullptr) {
    return refuse("is not in this build, whose compiler or target has no ", name_of(isa));
  }
  if (device.isa < isa) {
    constexpr std::array kNeeds{"", "AVX2 with FMA and F16C", "AVX-512 with VNNI",
                                "AMX with INT8 and BF16, on Linux"};
    return refuse("needs ", kNeeds.at(static_cast<size_t>(isa)),
                  ", but the processor or FOVEAL_CPU_ISA allows only ", name_of(device.isa));
  }
  if (dim > kMaxHeadDim) {
    return refuse("the head dim is ", dim, ", above its limit of ", kMaxHeadDim);
  }
  return std::nullopt;
}

int64_t widest_dim(const AttentionProblem& problem) {
  return std::max(problem.query.dim(), problem.output.dim());
}

bool runs_in_bfloat16(CpuIsa isa, const AttentionProblem& problem) {
  return problem.query.dtype == DType::bfloat16 &&
         (isa == CpuIsa::amx || (isa == CpuIsa::avx512 && processor().gains_from_bfloat16));
}

class CpuKernel final : public Kernel {
 public:
  CpuKernel(CpuIsa isa, Precision precision)
      : Kernel(concat("cpu_", name_of(isa), "_", foveal::name_of(precision)), DeviceKind::cpu,
               precision),
        isa_(isa) {}

  [[nodiscard]] Refusal why_not(const AttentionProblem& problem,
                                const DeviceInfo& device) const override {
    return why_not_on(isa_, widest_dim(problem), device);
  }

  [[nodiscard]] std::string staged_layout() const override {
    return concat("cpu_", name_of(vectors_of(isa_)));
  }

  [[nodiscard]] Refusal why_slower(const AttentionProblem& problem,
                                   const DeviceInfo& /*device*/) const override {
    if (precision() == Precision::exact || problem.output.empty()) return std::nullopt;
    if (isa_ == CpuIsa::portable) {
      return refuse("portable C++ has no 8-bit dot product, so the exact kernel is faster");
    }
    const bool exact_uses_tiles = isa_ == CpuIsa::amx && runs_in_bfloat16(isa_, problem) &&
                                  problem.staged == StagedOperands{};
    if (exact_uses_tiles && precision() == Precision::balanced)
      return refuse("AMX has no INT16 product, so the exact kernel is faster on bfloat16");
    // Quantising costs the same for each token, and saves the same for each pair of them. On Zen 3
    // and on Sapphire Rapids, it about breaks even at 32 pairs a token and gains at 62.
    // Beside AMX's BF16 it saves far less, and nothing at head dim 64.
    const double break_even_pairs_per_token = exact_uses_tiles ? 1000 : 40;
    if (exact_uses_tiles && widest_dim(problem) <= 64)
      return refuse("on AMX, the exact kernel is faster at head dims up to 64");
    const Mask mask = typical_mask(problem);
    const auto group =
        static_cast<double>(problem.query.heads()) / static_cast<double>(problem.key.heads());
    const double tokens = group * mask.queries + mask.keys;
    if (group * visible_pairs(mask) < break_even_pairs_per_token * tokens) {
      return refuse("quantising costs more than it saves on ", mask.queries, " queries and ",
                    mask.keys, " keys");
    }
    return std::nullopt;
  }

  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem& problem,
                                                  const DeviceInfo& /*device*/) const override {
    return make_launcher(problem, routines_for(problem));
  }

  [[nodiscard]] size_t workspace_bound(const AttentionProblem& largest,
                                       const DeviceInfo& device) const override {
    return why_not(largest, device) ? 0 : cpu::workspace_bound(largest, routines_for(largest));
  }

 private:
  [[nodiscard]] const Routines& routines_for(const AttentionProblem& problem) const {
    const RoutineSet& set = *routines_of(isa_);
    if (precision() == Precision::fast) return *set.fast;
    if (precision() == Precision::balanced) return *set.balanced;
    return runs_in_bfloat16(isa_, problem) ? *set.exact_bfloat16 : *set.exact;
  }

  CpuIsa isa_;
};

class CpuDecodeKernel final : public Kernel {
 public:
  explicit CpuDecodeKernel(CpuIsa isa)
      : Kernel(concat("cpu_", name_of(isa), "_decode"), DeviceKind::cpu, Precision::exact),
        isa_(isa) {}

  [[nodiscard]] Refusal why_not(const AttentionProblem& problem,
                                const DeviceInfo& device) const override {
    if (auto reason = why_not_on(isa_, widest_dim(problem), device)) return reason;
    return why_not_decoding(problem);
  }

  [[nodiscard]] Refusal why_slower(const AttentionProblem& problem,
                                   const DeviceInfo& /*device*/) const override {
    // With AVX2 the packed kernel draws level at 64 rows. BF16 dot products halve that.
    constexpr int64_t kBreakEvenRows = 32;
    return why_too_many_rows(problem, kBreakEvenRows);
  }

  [[nodiscard]] std::unique_ptr<Launcher> prepare(const AttentionProblem& problem,
                                                  const DeviceInfo& /*device*/) const override {
    return make_launcher(problem, *routines_of(isa_)->decode);
  }

  [[nodiscard]] size_t workspace_bound(const AttentionProblem& largest,
                                       const DeviceInfo& device) const override {
    return why_not(largest, device) ? 0 : cpu::workspace_bound(largest, *routines_of(isa_)->decode);
  }

 private:
  CpuIsa isa_;
};

class CpuBackwardKernel final : public BackwardKernel {
 public:
  explicit CpuBackwardKernel(CpuIsa isa)
      : BackwardKernel(concat("cpu_", name_of(isa), "_backward"), DeviceKind::cpu), isa_(isa) {}

  [[nodiscard]] Refusal why_not(const BackwardProblem& problem,
                                const DeviceInfo& device) const override {
    return why_not_on(isa_, widest_dim(problem.forward), device);
  }

  [[nodiscard]] bool repeats_int8_scores(const BackwardProblem& /*problem*/,
                                         const DeviceInfo& /*device*/) const override {
    return true;
  }

  [[nodiscard]] std::unique_ptr<BackwardLauncher> prepare(
      const BackwardProblem& problem, const DeviceInfo& /*device*/) const override {
    return make_backward_launcher(problem, routines_for(problem));
  }

  [[nodiscard]] size_t workspace_bound(const BackwardProblem& largest,
                                       const DeviceInfo& device) const override {
    return why_not(largest, device) ? 0 : cpu::workspace_bound(largest, routines_for(largest));
  }

 private:
  [[nodiscard]] const BackwardRoutines& routines_for(const BackwardProblem& problem) const {
    const RoutineSet& set = *routines_of(isa_);
    // Rounding the output's gradient would part dO · V from dO · O, which it nearly cancels.
    const bool in_bfloat16 =
        runs_in_bfloat16(isa_, problem.forward) && problem.output_gradient.dtype == DType::bfloat16;
    const BackwardSet& backward = in_bfloat16 ? set.backward_bfloat16 : set.backward;
    return problem.forward.precision == Precision::exact ? *backward.exact : *backward.balanced;
  }

  CpuIsa isa_;
};

class CpuLayout final : public StagedLayout {
 public:
  explicit CpuLayout(CpuIsa isa)
      : StagedLayout(concat("cpu_", name_of(isa)), DeviceKind::cpu), isa_(isa) {}

  [[nodiscard]] Refusal why_not(const StagingProblem& problem,
                                const DeviceInfo& device) const override {
    if (std::endian::native != std::endian::little) return refuse("needs a little-endian host");
    return why_not_on(isa_, problem.tensor.dim(), device);
  }

  [[nodiscard]] int64_t head_words(Operand operand, int64_t tokens, int64_t dim) const override {
    if (dim < 1 || dim > kMaxHeadDim) return 0;
    return stored_head(name(), operand, tokens, dim).bytes() / 4;
  }

  [[nodiscard]] std::unique_ptr<Stager> prepare(const StagingProblem& problem,
                                                const DeviceInfo& /*device*/) const override {
    const TensorDesc& tensor = problem.tensor;
    return make_stager(problem, stored_head(name(), problem.operand, tensor.tokens(), tensor.dim()),
                       routines_of(isa_)->staging);
  }

  void dequantize(Operand operand, int64_t tokens, int64_t dim, const void* words,
                  float* numbers) const override {
    decode(stored_head(name(), operand, tokens, dim), static_cast<const std::byte*>(words),
           static_cast<int>(dim), numbers);
  }

 private:
  CpuIsa isa_;
};

}  // namespace

std::string_view name_of(CpuIsa isa) {
  constexpr std::array<std::string_view, kIsas.size()> kNames{"portable", "avx2", "avx512", "amx"};
  return kNames.at(static_cast<size_t>(isa));
}

std::vector<CpuIsa> available_isas() {
  std::vector<CpuIsa> isas;
  for (const CpuIsa isa : kIsas) {
    if (isa <= processor().isa && routines_of(isa) != nullptr) isas.push_back(isa);
  }
  return isas;
}

std::vector<DeviceInfo> described_cpus() {
  constexpr std::array kExamples{"Any CPU", "Haswell or Zen 2", "Ice Lake or Zen 4",
                                 "Sapphire Rapids"};
  std::vector<DeviceInfo> cpus;
  for (const CpuIsa isa : kIsas) {
    if (routines_of(isa) != nullptr)
      cpus.push_back({.name = kExamples.at(static_cast<size_t>(isa)), .isa = isa});
  }
  return cpus;
}

const DeviceInfo& device_info() {
  // Never destroyed: other threads may still be planning at exit.
  static const DeviceInfo& info = *new DeviceInfo{
      .name = processor().name, .isa = std::min(available_isas().back(), isa_cap())};
  return info;
}

KernelList kernels() {
  KernelList list;
  for (const CpuIsa isa : kVectorIsas) list.push_back(std::make_unique<CpuDecodeKernel>(isa));
  for (const CpuIsa isa : kIsas | std::views::reverse) {
    for (const Precision precision : {Precision::fast, Precision::balanced, Precision::exact}) {
      list.push_back(std::make_unique<CpuKernel>(isa, precision));
    }
  }
  return list;
}

StagedLayoutList staged_layouts() {
  StagedLayoutList list;
  for (const CpuIsa isa : kVectorIsas) list.push_back(std::make_unique<CpuLayout>(isa));
  return list;
}

BackwardKernelList backward_kernels() {
  BackwardKernelList list;
  for (const CpuIsa isa : kIsas | std::views::reverse) {
    list.push_back(std::make_unique<CpuBackwardKernel>(isa));
  }
  return list;
}

}  // namespace foveal::cpu
