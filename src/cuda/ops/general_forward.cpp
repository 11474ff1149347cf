#include "cuda/ops/general_forward.hpp"

#include <algorithm>
#include <bit>

#include "core/features.hpp"
#include "cuda/device/general/params.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr int kOldestSm = 75;
constexpr int kMaxHeadDim = 512;  // V's channels are summed in registers.

Program program_of(const GeneralConfig& config, int sm) {
  return {concat("#include \"cuda/device/general/forward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr GeneralConfig kConfig{.input = ",
                 spelling_of(config.input), ", .value_tiles = ", config.value_tiles, "};\n",
                 entry_point("general", "GeneralParams", "GeneralForward<kConfig>::run",
                             concat("kGeneralThreads, ", config.value_tiles <= 2 ? 2 : 1))),
          concat("sm_", sm)};
}

class GeneralLauncher final : public Launcher {
 public:
  GeneralLauncher(const AttentionProblem& problem, const Program& program)
      : problem_(problem),
        function_(program, "foveal_general", problem.query.device.index, kGeneralThreads) {}

  [[nodiscard]] size_t workspace_bytes() const override { return 0; }

  void run(const AttentionBuffers& buffers, void* stream) const override {
    const TensorDesc& query = problem_.query;
    const i64 query_blocks = ceil_div<i64>(query.tokens(), kGeneralTile);
    const GeneralParams params{.query = element_view(query, buffers.query),
                               .key = element_view(problem_.key, buffers.key),
                               .value = element_view(problem_.value, buffers.value),
                               .output = element_view(problem_.output, buffers.output),
                               .lse = buffers.lse,
                               .sequences = sequences_of(problem_, buffers.extras),
                               .terms = score_terms_of(problem_, buffers.extras),
                               .dim = static_cast<int>(query.dim()),
                               .value_dim = static_cast<int>(problem_.value.dim()),
                               .heads = query.heads(),
                               .group_size = query.heads() / problem_.key.heads(),
                               .query_blocks = query_blocks,
                               .blocks = query.batch() * query.heads() * query_blocks};
    const ContextScope context(query.device.index);
    LaunchQueue queue{stream};
    function_.launch(static_cast<unsigned>(std::min<i64>(params.blocks, 1 << 18)), params, queue);
  }

 private:
  AttentionProblem problem_;
  Function function_;
};

}  // namespace

Refusal GeneralForwardKernel::why_not(const AttentionProblem& problem,
                                      const DeviceInfo& device) const {
  if (device.sm < kOldestSm) {
    return refuse("needs sm_", kOldestSm, " or newer, but the device is sm_", device.sm);
  }
  if (const int64_t dim = std::max(problem.query.dim(), problem.value.dim()); dim > kMaxHeadDim) {
    return refuse("the head dim is ", dim, ", above its limit of ", kMaxHeadDim);
  }
  return std::nullopt;
}

Refusal GeneralForwardKernel::why_slower(const AttentionProblem& /*problem*/,
                                         const DeviceInfo& /*device*/) const {
  return refuse("uses no tensor cores, so it runs only what the others refuse");
}

std::unique_ptr<Launcher> GeneralForwardKernel::prepare(const AttentionProblem& problem,
                                                        const DeviceInfo& device) const {
  const auto tiles = static_cast<unsigned>(ceil_div<int64_t>(problem.value.dim(), kGeneralTile));
  const GeneralConfig config{problem.query.dtype, static_cast<int>(std::bit_ceil(tiles))};
  return std::make_unique<GeneralLauncher>(problem, program_of(config, device.sm));
}

std::vector<Program> GeneralForwardKernel::sample_programs(int sm) {
  return {program_of({DType::float8_e4m3fn, 1}, sm), program_of({DType::float8_e5m2, 1}, sm),
          program_of({DType::float16, 2}, sm), program_of({DType::float32, 4}, sm),
          program_of({DType::bfloat16, 8}, sm)};
}

}  // namespace foveal::cuda
