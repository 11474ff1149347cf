#include "foveal/merge.hpp"

#include "core/call_checks.hpp"
#include "core/problem.hpp"
#include "cpu/merge.hpp"
#include "cuda/ops/merge.hpp"

namespace foveal {
namespace {

constexpr TensorChecks kCheck("merge");

std::string indexed(const char* name, size_t index) { return concat(name, "[", index, "]"); }

class Operands {
 public:
  /// Every part must have the shape and device of `merged`.
  Operands(const char* merged_name, const TensorDesc& merged, int cpu_threads)
      : checks_("merge", merged_name, merged.device, cpu_threads),
        merged_name_(merged_name),
        merged_(merged) {
    kCheck.extent(merged_name, merged);
  }

  ElementView read(const std::string& name, const TensorDesc& tensor, const void* data) {
    kCheck.floating(name.c_str(), tensor);
    return checks_.read(name, {tensor, data});
  }

  MergeParts read(std::span<const PartialResult> parts) {
    if (parts.empty() || parts.size() > MergeParts::kMaxCount) {
      kCheck.reject("there are ", parts.size(), " parts. Pass 1 to ", MergeParts::kMaxCount,
                    " at a time.");
    }
    MergeParts views{.count = static_cast<int>(parts.size()),
                     .rows = merged_.batch() * merged_.heads() * merged_.tokens(),
                     .heads = merged_.heads(),
                     .queries = merged_.tokens(),
                     .dim = merged_.dim()};
    for (size_t i = 0; i < parts.size(); ++i) {
      views.outputs[i] = read(indexed("outputs", i), parts[i].output, parts[i].output_data);
      views.lses[i] = read(indexed("lses", i), parts[i].lse, parts[i].lse_data);
      check_shapes(concat("part ", i), parts[i]);
    }
    return views;
  }

  ElementView write(const std::string& name, const TensorDesc& tensor, void* data) {
    kCheck.floating(name.c_str(), tensor);
    return checks_.write(name, {tensor, data});
  }

  /// A contiguous tensor with the shape and type of `model`.
  u8* write_like(const std::string& name, const TensorDesc& model, void* data) {
    TensorDesc tensor = dense_floats(model.device, model.shape);
    tensor.dtype = model.dtype;
    tensor.alignment_bytes = size_of(model.dtype);
    return write(name, tensor, data).data;
  }

  void check_shapes(const std::string& name, const PartialResult& part) const {
    if (part.output.shape == merged_.shape && part.lse.shape == lse_like(merged_).shape) return;
    kCheck.reject(
        name, " has an output of ", bracketed(part.output.shape), " and an lse of [",
        join(std::span(part.lse.shape).subspan(1)), "], but ", merged_name_, " is ",
        bracketed(merged_.shape),
        ". Pass [batch, heads, queries, dim] and [batch, heads, queries] for every part.");
  }

 private:
  CallChecks checks_;
  const char* merged_name_;
  TensorDesc merged_;
};

template <class Params>
void run(const Params& params, Device device, int cpu_threads, void* stream) {
  if (params.parts.rows == 0) return;
  if (device.kind == DeviceKind::cpu) {
    cpu::merge(params, cpu_threads);
  } else {
    cuda::merge(params, device.index, stream);
  }
}

}  // namespace

void merge(std::span<const PartialResult> parts, const TensorDesc& output, void* output_data,
           float* lse, int cpu_threads, void* stream) {
  Operands operands("the result", output, cpu_threads);
  const MergeParams params{.parts = operands.read(parts),
                           .output = operands.write("the result", output, output_data),
                           .lse = lse};
  operands.write_like("the result's lse", lse_like(output), lse);
  run(params, output.device, cpu_threads, stream);
}

void merge_backward(std::span<const PartialResult> parts, const PartialResult& merged_gradient,
                    std::span<const PartialGradients> gradients, int cpu_threads, void* stream) {
  if (gradients.size() != parts.size()) {
    kCheck.reject("there are ", parts.size(), " parts but gradients for ", gradients.size(),
                  ". Pass a pair for every part.");
  }
  const auto& [output, lse, output_data, lse_data] = merged_gradient;
  Operands operands("grad_out", output, cpu_threads);
  MergeBackwardParams params{.parts = operands.read(parts),
                             .output_gradient = operands.read("grad_out", output, output_data),
                             .lse_gradient = operands.read("grad_lse", lse, lse_data)};
  operands.check_shapes("the result's gradient", merged_gradient);
  for (size_t i = 0; i < parts.size(); ++i) {
    params.output_gradients[i] =
        operands.write_like(indexed("grad_outputs", i), parts[i].output, gradients[i].output);
    params.lse_gradients[i] =
        operands.write_like(indexed("grad_lses", i), parts[i].lse, gradients[i].lse);
  }
  run(params, output.device, cpu_threads, stream);
}

}  // namespace foveal
