#include "cuda/ops/general_forward.hpp"

#include "core/cache_layout.hpp"
#include "cuda/ops/general_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

Program program_of(const GeneralConfig& config, int sm) {
  return {concat("#include \"cuda/device/general/forward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr GeneralConfig kConfig{.input = ",
                 spelling_of(config.input), ", .value_tiles = ", config.value_tiles,
                 ", .cached = ", config.cached ? "true" : "false", "};\n",
                 entry_point("general", "GeneralParams", "general::Forward<kConfig>::run",
                             concat("kGeneralThreads, ",
                                    config.value_tiles <= 2 && !config.cached ? 2 : 1))),
          concat("sm_", sm)};
}

class GeneralLauncher final : public Launcher {
 public:
  GeneralLauncher(const AttentionProblem& problem, const Program& program)
      : problem_(problem),
        function_(program, "foveal_general", problem.query.device.index, kGeneralThreads) {}

  [[nodiscard]] size_t workspace_bytes() const override { return 0; }

  void run(const AttentionBuffers& buffers, void* stream) const override {
    const GeneralParams params = general_params(problem_, buffers);
    const ContextScope context(problem_.query.device.index);
    LaunchQueue queue{stream};
    function_.launch(general_grid(params.blocks), params, queue);
  }

 private:
  AttentionProblem problem_;
  Function function_;
};

}  // namespace

Refusal GeneralForwardKernel::why_not(const AttentionProblem& problem,
                                      const DeviceInfo& device) const {
  return why_not_general(problem, device);
}

Refusal GeneralForwardKernel::why_slower(const AttentionProblem& /*problem*/,
                                         const DeviceInfo& /*device*/) const {
  return refuse("uses no tensor cores, so it runs only what the others refuse");
}

std::unique_ptr<Launcher> GeneralForwardKernel::prepare(const AttentionProblem& problem,
                                                        const DeviceInfo& device) const {
  return std::make_unique<GeneralLauncher>(problem, programs(problem, device).front());
}

std::vector<Program> GeneralForwardKernel::programs(const AttentionProblem& problem,
                                                    const DeviceInfo& device) const {
  const GeneralConfig config{problem.query.dtype, general_tiles(problem.output.dim()),
                             needs_cache_loader(problem)};
  return {program_of(config, device.sm)};
}

std::vector<Program> GeneralForwardKernel::sample_programs(int sm) {
  return {program_of({DType::float8_e4m3fn, 1}, sm), program_of({DType::float8_e5m2, 1}, sm),
          program_of({DType::float16, 2}, sm),       program_of({DType::float32, 4}, sm),
          program_of({DType::bfloat16, 8}, sm),      program_of({DType::float32, 2, true}, sm)};
}

}  // namespace foveal::cuda
