// Adds the gradients to an attention call, and runs the backward plan.
#include "foveal/backward.hpp"

#include <nanobind/stl/vector.h>

#include "api/backward_planner.hpp"
#include "api/catalogue.hpp"
#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "core/validate.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

constexpr const char* kOperation = "attention_backward";

struct BackwardCall {
  BackwardProblem problem;
  BackwardBuffers buffers;
};

BackwardCall parse_backward(const Call& forward, const nb::dict& tensors, nb::handle kernel) {
  BackwardCall call{{.forward = forward.problem,
                     .deterministic = forward.deterministic,
                     .merged = forward.merged},
                    {.forward = forward.inputs}};
  BackwardProblem& problem = call.problem;
  BackwardBuffers& buffers = call.buffers;
  if (!kernel.is_none()) problem.kernel = parse_kernel(kernel);

  const auto operand = [&](const char* name, TensorDesc& description) {
    const Tensor tensor = forward.axes.parse(kOperation, name, tensors[name]);
    description = tensor.description;
    return tensor.data;
  };
  buffers.output_gradient = operand("grad_out", problem.output_gradient);
  buffers.query_gradient = operand("grad_q", problem.query_gradient);
  buffers.key_gradient = operand("grad_k", problem.key_gradient);
  buffers.value_gradient = operand("grad_v", problem.value_gradient);

  const auto floats = [&](const char* name, std::optional<TensorDesc>& description) -> float* {
    if (!tensors.contains(name)) return nullptr;
    const Tensor tensor = parse_tensor(kOperation, name, tensors[name]);
    description = tensor.description;
    return static_cast<float*>(tensor.data);
  };
  buffers.optional = {.lse = floats("grad_lse", problem.optional.lse),
                      .bias = floats("grad_bias", problem.optional.bias),
                      .mask = floats("grad_mask", problem.optional.mask),
                      .sinks = floats("grad_sinks", problem.optional.sinks),
                      .score_amax = floats("score_amax", problem.optional.score_amax),
                      .weight_scale = floats("weight_scale", problem.optional.weight_scale),
                      .score_scale = floats("score_scale", problem.optional.score_scale)};

  const Tensor lse = parse_tensor(kOperation, "lse", tensors["lse"]);
  validate_row_statistic("lse", lse.description, problem.forward.query);
  buffers.forward.lse = static_cast<float*>(lse.data);
  return call;
}

void run(const BackwardPlan& plan, const BackwardCall& call, uintptr_t workspace,
         uintptr_t stream) {
  BackwardBuffers buffers = call.buffers;
  buffers.workspace = pointer(workspace);
  plan.run(buffers, pointer(stream));
}

}  // namespace

void bind_backward(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::class_<BackwardCall>(module, "BackwardCall")
      .def(
          "plan", [](const BackwardCall& self) { return BackwardPlan(self.problem); }, without_gil)
      .def("programs",
           [](const BackwardCall& self, const DeviceInfo& device) {
             validate(self.problem);
             return cuda::programs_for(self.problem, device);
           })
      .def("explain_on",
           [](const BackwardCall& self, const DeviceInfo& device) {
             validate(self.problem);
             return explain(self.problem, device);
           })
      .def("explain", [](const BackwardCall& self) { return explain(self.problem); });
  module.def("backward_call", &parse_backward, "forward"_a, "tensors"_a, "kernel"_a.none());

  nb::class_<BackwardPlan>(module, "BackwardPlan")
      .def_prop_ro("workspace_bytes", &BackwardPlan::workspace_bytes)
      .def("run", &run, without_gil);
}

}  // namespace foveal::python
