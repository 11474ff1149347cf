#include "foveal/merge.hpp"

#include <vector>

#include "arguments.hpp"
#include "bindings.hpp"
#include "core/text.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

constexpr const char* kAxes = "[batch, heads, queries, dim]";

void merge_parts(const nb::list& outputs, const nb::list& lses, nb::handle result, uintptr_t lse,
                 int cpu_threads, uintptr_t stream) {
  if (outputs.size() != lses.size()) {
    fail(ErrorCode::invalid_argument, "merge: there are ", outputs.size(), " outputs but ",
         lses.size(), " lses. Pass one of each for every part.");
  }
  std::vector<PartialResult> parts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor part_output = parse_tensor("merge", "an output", outputs[i], kAxes);
    const Tensor part_lse = parse_tensor("merge", "an lse", lses[i]);
    parts.push_back(
        {part_output.description, part_lse.description, part_output.data, part_lse.data});
  }
  const Tensor output = parse_tensor("merge", "the result", result, kAxes);
  const nb::gil_scoped_release without_gil;
  merge(parts, output.description, output.data, static_cast<float*>(pointer(lse)), cpu_threads,
        pointer(stream));
}

}  // namespace

void bind_merge(nb::module_& module) { module.def("merge", &merge_parts); }

}  // namespace foveal::python
