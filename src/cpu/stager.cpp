#include "cpu/stager.hpp"

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cpu/call.hpp"
#include "cpu/waves.hpp"

namespace foveal::cpu {
namespace {

/// A call in which one query sees the tensor's tokens as keys, and whose output is the words.
AttentionProblem as_attention(const StagingProblem& problem, const StoredHead& stored) {
  const TensorDesc& tensor = problem.tensor;
  TensorDesc query = tensor;
  query.shape[2] = 1;
  return {.query = query,
          .key = tensor,
          .value = tensor,
          .output = dense_floats({}, {tensor.batch(), tensor.heads(), 1, stored.bytes() / 4}),
          .extras = {.mask = problem.mask},
          .cpu_threads = problem.cpu_threads};
}

class CpuStager final : public Stager {
 public:
  CpuStager(const StagingProblem& problem, const StoredHead& stored,
            const StagingRoutines& routines)
      : problem_(as_attention(problem, stored)),
        stored_(stored),
        packing_(routines.packing),
        schedule_(problem_, call_with({}), routines.geometry, /*ordered=*/false, Shapes::as_given,
                  layout_) {}

  [[nodiscard]] size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const StagingBuffers& buffers, void* /*stream*/) const override {
    const Call call = call_with(buffers);
    schedule_.run(call, Heads(sequences_of(problem_), call), buffers.workspace,
                  [&](const Wave& wave) { wave.pack(packing_); });
  }

 private:
  [[nodiscard]] Call call_with(const StagingBuffers& buffers) const {
    Call call =
        call_of(problem_,
                {.key = buffers.tensor, .output = buffers.words, .extras = {.mask = buffers.mask}});
    call.stored_output = stored_;
    return call;
  }

  AttentionProblem problem_;
  StoredHead stored_;
  Packing packing_;
  WorkspaceLayout layout_;
  WaveSchedule schedule_;
};

}  // namespace

std::unique_ptr<Stager> make_stager(const StagingProblem& problem, const StoredHead& stored,
                                    const StagingRoutines& routines) {
  return std::make_unique<CpuStager>(problem, stored, routines);
}

}  // namespace foveal::cpu
