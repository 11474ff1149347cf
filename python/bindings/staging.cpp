// Quantises one operand, and puts quantised ones into an attention call.
#include "foveal/staging.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "api/planner.hpp"
#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "core/staged_layout.hpp"
#include "core/validate.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

constexpr const char* kOperation = "quantize";

struct Staging {
  StagingPlan plan;
  StagingBuffers inputs;
};

const OperandField& field_named(std::string_view name) {
  for (const OperandField& field : kOperandFields) {
    if (name == field.name) return field;
  }
  fail(ErrorCode::invalid_argument, kOperation, ": there is no operand ", name, ".");
}

Staging plan(const std::string& name, nb::handle fields, nb::handle mask_fields,
             const std::string& layout, int cpu_threads) {
  const Tensor tensor =
      parse_tensor(kOperation, name.c_str(), fields, "[batch, heads, tokens, dim]");
  StagingProblem problem{field_named(name).operand, tensor.description, {}, layout, cpu_threads};
  StagingBuffers inputs{tensor.data};
  if (!mask_fields.is_none()) {
    const Tensor mask = parse_tensor(kOperation, "mask", mask_fields);
    problem.mask = mask.description;
    inputs.mask = mask.data;
  }
  const nb::gil_scoped_release without_gil;
  return {StagingPlan(problem), inputs};
}

void run(const Staging& staging, uintptr_t words, uintptr_t workspace, uintptr_t stream) {
  StagingBuffers buffers = staging.inputs;
  buffers.words = pointer(words);
  buffers.workspace = pointer(workspace);
  staging.plan.run(buffers, pointer(stream));
}

void substitute(Call& call, const std::string& name, const std::string& layout, nb::handle fields,
                bool masked) {
  const OperandField& field = field_named(name);
  const Tensor words = parse_tensor("attention", field.name, fields);
  call.problem.staged.*field.staged = {layout, words.description, masked};
  call.inputs.*field.address = words.data;
}

void to_numbers(const std::string& name, const std::array<int64_t, 4>& shape,
                const std::string& layout, nb::handle fields, uintptr_t numbers) {
  const Tensor words = parse_tensor("dequantize", name.c_str(), fields);
  const nb::gil_scoped_release without_gil;
  dequantize(field_named(name).operand, shape, {layout, words.description}, words.data,
             static_cast<float*>(pointer(numbers)));
}

/// Nothing if there is no such layout.
std::optional<int64_t> head_words(const std::string& name, const std::string& layout,
                                  int64_t tokens, int64_t dim) {
  for (const auto& known : staged_layouts()) {
    if (known->name() != layout) continue;
    return tokens > kMaxTokens ? 0 : known->head_words(field_named(name).operand, tokens, dim);
  }
  return std::nullopt;
}

}  // namespace

void bind_staging(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<Staging>(module, "Staging")
      .def_prop_ro("layout", [](const Staging& self) { return self.plan.result().layout; })
      .def_prop_ro("shape", [](const Staging& self) { return self.plan.result().words.shape; })
      .def_prop_ro("workspace_bytes",
                   [](const Staging& self) { return self.plan.workspace_bytes(); })
      .def("run", &run, nb::call_guard<nb::gil_scoped_release>());
  module.def("staging", &plan, "name"_a, "tensor"_a, "mask"_a.none(), "layout"_a, "cpu_threads"_a);
  module.def("substitute_staged", &substitute);
  module.def("dequantize_staged", &to_numbers);
  module.def("staged_layout_of", [](const std::string& kernel) {
    return kernel_named(kAttentionChecks, kernel_table(), kernel).staged_layout();
  });
  module.def("staged_head_words", &head_words);
  module.attr("STAGED_FORMAT_VERSION") = kStagedFormatVersion;
}

}  // namespace foveal::python
