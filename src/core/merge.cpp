#include "foveal/merge.hpp"

#include "core/features.hpp"
#include "core/overlap.hpp"
#include "core/tensor_checks.hpp"
#include "cpu/merge.hpp"
#include "cuda/ops/merge.hpp"

namespace foveal {
namespace {

constexpr TensorChecks kCheck("merge");

void check_part(size_t index, const PartialResult& part, const TensorDesc& output,
                const void* output_data) {
  const auto check = [&](const char* kind, const TensorDesc& tensor, const void* data) {
    const std::string name = concat(kind, "[", index, "]");
    kCheck.extent(name.c_str(), tensor);
    kCheck.device(name.c_str(), tensor, "the result", output.device);
    kCheck.floating(name.c_str(), tensor);
    if (!tensor.empty()) kCheck.address(name.c_str(), data, tensor.alignment_bytes);
    if (may_overlap(tensor, data, output, output_data)) {
      kCheck.reject("the result shares memory with ", name, ". Give it a tensor of its own.");
    }
  };
  check("outputs", part.output, part.output_data);
  check("lses", part.lse, part.lse_data);
  if (part.output.shape != output.shape ||
      part.lse.shape !=
          std::array<int64_t, 4>{1, output.batch(), output.heads(), output.tokens()}) {
    kCheck.reject(
        "part ", index, " has an output of ", bracketed(part.output.shape), " and an lse of [",
        join(std::span(part.lse.shape).subspan(1)), "], but the result is ",
        bracketed(output.shape),
        ". Pass [batch, heads, queries, dim] and [batch, heads, queries] for every part.");
  }
}

}  // namespace

void merge(std::span<const PartialResult> parts, const TensorDesc& output, void* output_data,
           float* lse, int cpu_threads, void* stream) {
  if (parts.empty() || parts.size() > MergeParams::kMaxParts) {
    kCheck.reject("there are ", parts.size(), " parts. Pass 1 to ", MergeParams::kMaxParts,
                  " at a time.");
  }
  kCheck.extent("the result", output);
  kCheck.floating("the result", output);
  kCheck.writable("the result", output);
  MergeParams params{.output = element_view(output, output_data),
                     .lse = lse,
                     .parts = static_cast<int>(parts.size()),
                     .rows = output.batch() * output.heads() * output.tokens(),
                     .heads = output.heads(),
                     .queries = output.tokens(),
                     .dim = output.dim()};
  for (size_t i = 0; i < parts.size(); ++i) {
    check_part(i, parts[i], output, output_data);
    params.outputs[i] = element_view(parts[i].output, parts[i].output_data);
    params.lses[i] = element_view(parts[i].lse, parts[i].lse_data);
  }
  if (params.rows == 0) return;
  if (!output.empty()) kCheck.address("the result", output_data, output.alignment_bytes);
  kCheck.address("the result's lse", lse, sizeof(float));
  if (output.device.kind == DeviceKind::cpu) {
    cpu::merge(params, cpu_threads);
  } else {
    cuda::merge(params, output.device.index, stream);
  }
}

}  // namespace foveal
