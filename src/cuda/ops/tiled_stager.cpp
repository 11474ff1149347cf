#include "cuda/ops/tiled_stager.hpp"

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/preparation.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_layout.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

Program query_program(const TensorDesc& query, int sm) {
  return {concat("#include \"cuda/device/prepare/encode_queries.cuh\"\n"
                 "using namespace foveal::cuda;\n",
                 entry_point(
                     "encode_queries", "QueryStagingParams",
                     concat("encode_queries<", spelling_of(query.dtype), ", ", query.dim(), ">"),
                     "kQueryStagingThreads")),
          concat("sm_", sm)};
}

PrepareConfig preparation_of(const StagingProblem& problem) {
  const auto dim = static_cast<int>(problem.tensor.dim());
  const bool keys = problem.operand == Operand::key;
  return {.input = problem.tensor.dtype,
          .key_dim = dim,
          .value_dim = dim,
          .with_keys = keys,
          .values = keys ? ValueWork::none : ValueWork::quantize,
          .with_seen = problem.mask.has_value(),
          .staged = true};
}

class QueryStager final : public Stager {
 public:
  QueryStager(const TensorDesc& query, const TensorDesc& words)
      : query_(query),
        head_bytes_(words.dim() * size_of(words.dtype)),
        encode_(query_program(query, device_info(query.device.index).sm), "foveal_encode_queries",
                query.device.index, kQueryStagingThreads) {}

  [[nodiscard]] size_t workspace_bytes() const override { return 0; }

  void run(const StagingBuffers& buffers, void* stream) const override {
    const ContextScope context(query_.device.index);
    LaunchQueue queue{stream};
    const auto queries = static_cast<int>(query_.tokens());
    const int head_blocks = ceil_div(queries, staged_rows(static_cast<int>(query_.dim())));
    encode_.launch(static_cast<unsigned>(query_.batch() * query_.heads() * head_blocks),
                   QueryStagingParams{at_address(view_of(query_), buffers.tensor),
                                      static_cast<u8*>(buffers.words), head_bytes_, queries,
                                      Divisor(head_blocks)},
                   queue);
  }

 private:
  TensorDesc query_;
  i64 head_bytes_;
  Function encode_;
};

/// For K or V.
class TileStager final : public Stager {
 public:
  TileStager(const StagingProblem& problem, const TensorDesc& words)
      : call_(self_attention_of(problem)),
        words_(words),
        of_keys_(problem.operand == Operand::key),
        config_(preparation_of(problem)),
        bounds_(SequenceBounds::of(call_, kWarpgroupQueries)),
        survey_(call_, kWarpgroupQueries, /*workers=*/1, {call_, bounds_, layout_}),
        preparation_(call_, config_, bounds_, {call_, config_, bounds_, layout_}) {}

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const StagingBuffers& buffers, void* stream) const override {
    const ContextScope context(call_.key.device.index);
    LaunchQueue queue{stream};
    const AttentionBuffers given{.key = buffers.tensor,
                                 .value = buffers.tensor,
                                 .workspace = buffers.workspace,
                                 .extras = {.mask = buffers.mask}};
    QuantizedOperands results{};
    if (of_keys_) {
      results.keys = staged_keys(call_.key, words_, buffers.words);
    } else {
      results.values = staged_values(call_.value, words_, buffers.words);
    }
    preparation_.launch_into(results, given, survey_.launch(call_, given, queue), queue);
  }

 private:
  AttentionProblem call_;
  TensorDesc words_;
  bool of_keys_;
  PrepareConfig config_;
  SequenceBounds bounds_;
  WorkspaceLayout layout_;
  Survey survey_;
  Preparation preparation_;
};

}  // namespace

AttentionProblem self_attention_of(const StagingProblem& problem) {
  const TensorDesc& tensor = problem.tensor;
  return {tensor, tensor, tensor, tensor, Precision::fast, {.mask = problem.mask}};
}

std::vector<Program> programs_of(const StagingProblem& problem, int sm) {
  if (problem.operand == Operand::query) return {query_program(problem.tensor, sm)};
  std::vector<Program> programs = Survey::programs(self_attention_of(problem), sm);
  programs.push_back(program_of(preparation_of(problem), sm));
  return programs;
}

std::unique_ptr<Stager> make_tiled_stager(const StagingProblem& problem, const TensorDesc& words) {
  compile_together(programs_of(problem, device_info(problem.tensor.device.index).sm));
  if (problem.operand == Operand::query)
    return std::make_unique<QueryStager>(problem.tensor, words);
  return std::make_unique<TileStager>(problem, words);
}

}  // namespace foveal::cuda
