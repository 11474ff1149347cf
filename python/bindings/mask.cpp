#include "foveal/mask.hpp"

#include <nanobind/stl/array.h>

#include "arguments.hpp"
#include "bindings.hpp"
#include "core/mask_checks.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

constexpr const char* kOperation = "prepare_mask";
constexpr TensorChecks kCheck(kOperation);

std::array<int64_t, 2> parse_block(nb::handle object) {
  std::array<int64_t, 2> block{};
  if (!nb::try_cast(object, block)) {
    kCheck.reject("block_size is ", shown(object), ". Pass (queries, keys).");
  }
  return block;
}

int64_t summary_size(nb::handle mask_fields, nb::handle block) {
  const Tensor mask = parse_tensor(kOperation, "mask", mask_fields);
  return checked_summary_for(kCheck, mask.description, parse_block(block)).dim();
}

void summarize(nb::handle mask_fields, nb::handle block_size, nb::handle summary_fields,
               int cpu_threads, uintptr_t stream) {
  const Tensor mask = parse_tensor(kOperation, "mask", mask_fields);
  const Tensor summary = parse_tensor(kOperation, "mask_summary", summary_fields);
  const auto block = parse_block(block_size);
  const nb::gil_scoped_release without_gil;
  summarize_mask(mask.description, mask.data, block, summary.description, summary.data, cpu_threads,
                 pointer(stream));
}

}  // namespace

void bind_mask(nb::module_& module) {
  module.def("mask_summary_size", &summary_size);
  module.def("summarize_mask", &summarize);
}

}  // namespace foveal::python
