// Turns Python's description of an attention call into a problem, and runs its plan.
#include "foveal/attention.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "core/text.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, "attention: ", parts...);
}

std::string shown(nb::handle object) { return nb::repr(object).c_str(); }

/// Empty for anything but a string.
std::string_view text_of(nb::handle object) {
  std::string_view text;
  nb::try_cast(object, text);
  return text;
}

void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

DType parse_dtype(const char* name, std::string_view text) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    if (text == name_of(dtype)) return dtype;
  }
  fail(ErrorCode::unsupported, "attention: ", name, " is ", text,
       ". Convert it to bfloat16 or float16, or on a CPU to float32.");
}

Device parse_device(const char* name, std::string_view kind, int index) {
  if (kind == "cpu") return {};
  if (kind == "cuda") return {DeviceKind::cuda, index};
  fail(ErrorCode::unsupported, "attention: ", name, " is on a ", kind,
       " device. Move it to the CPU or a CUDA GPU.");
}

/// `fields` is (address, shape, strides, dtype, device kind, device index).
TensorDesc parse_tensor(const char* name, const nb::tuple& fields) {
  TensorDesc tensor;
  if (!nb::try_cast(fields[1], tensor.shape) || !nb::try_cast(fields[2], tensor.strides)) {
    reject(name, " has shape ", shown(nb::list(fields[1])),
           ", but needs four axes. View it as [batch, heads, tokens, dim].");
  }
  tensor.alignment_bytes = alignment_of(pointer(nb::cast<uintptr_t>(fields[0])));
  tensor.dtype = parse_dtype(name, text_of(fields[3]));
  tensor.device = parse_device(name, text_of(fields[4]), nb::cast<int>(fields[5]));
  return tensor;
}

Precision parse_precision(nb::handle object) {
  for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
    if (text_of(object) == name_of(precision)) return precision;
  }
  reject("precision is ", shown(object), R"(. Pass "exact", "balanced" or "fast".)");
}

Causal parse_causal(nb::handle object) {
  if (object.is(Py_False)) return Causal::none;
  if (object.is(Py_True)) return Causal::square;
  if (text_of(object) == "top_left") return Causal::top_left;
  if (text_of(object) == "bottom_right") return Causal::bottom_right;
  reject("causal is ", shown(object), R"(. Pass False, True, "top_left" or "bottom_right".)");
}

std::optional<double> parse_scale(nb::handle object) {
  if (object.is_none()) return std::nullopt;
  double scale = 0;
  if (!nb::try_cast(object, scale)) reject("scale is ", shown(object), ". Pass a number or None.");
  return scale;
}

std::string parse_kernel(nb::handle object) {
  if (object.is_none()) return {};
  if (text_of(object).empty()) {
    reject("kernel is ", shown(object), ". Pass None, or a name that foveal.explain lists.");
  }
  return std::string(text_of(object));
}

AttentionProblem parse_problem(const nb::tuple& query, const nb::tuple& key, const nb::tuple& value,
                               const std::optional<nb::tuple>& output, nb::handle precision,
                               nb::handle scale, nb::handle causal, bool with_lse,
                               nb::handle kernel, int cpu_threads) {
  AttentionProblem problem{.query = parse_tensor("q", query),
                           .key = parse_tensor("k", key),
                           .value = parse_tensor("v", value),
                           .precision = parse_precision(precision),
                           .causal = parse_causal(causal),
                           .scale = parse_scale(scale),
                           .with_lse = with_lse,
                           .kernel = parse_kernel(kernel),
                           .cpu_threads = cpu_threads};
  problem.output =
      output ? parse_tensor("out", *output) : output_like(problem.query, problem.value);
  return problem;
}

void run(const AttentionPlan& plan, uintptr_t query, uintptr_t key, uintptr_t value,
         uintptr_t output, uintptr_t lse, uintptr_t workspace, uintptr_t stream) {
  plan.run({pointer(query), pointer(key), pointer(value), pointer(output),
            static_cast<float*>(pointer(lse)), pointer(workspace)},
           pointer(stream));
}

}  // namespace

void bind_attention(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::class_<AttentionProblem>(module, "Problem")
      .def_prop_ro("output_shape", [](const AttentionProblem& self) { return self.output.shape; })
      .def_prop_ro("output_strides",
                   [](const AttentionProblem& self) { return self.output.strides; });
  module.def("problem", &parse_problem, "q"_a, "k"_a, "v"_a, "out"_a.none(), "precision"_a.none(),
             "scale"_a.none(), "causal"_a.none(), "with_lse"_a, "kernel"_a.none(), "cpu_threads"_a);

  nb::class_<AttentionPlan>(module, "Plan")
      .def(nb::init<const AttentionProblem&>(), without_gil)
      .def_prop_ro("workspace_bytes", &AttentionPlan::workspace_bytes)
      .def("run", &run, without_gil);

  nb::class_<KernelVerdict>(module, "KernelVerdict")
      .def_ro("kernel", &KernelVerdict::kernel)
      .def_ro("reason", &KernelVerdict::reason)
      .def_prop_ro("precision", [](const KernelVerdict& self) { return name_of(self.precision); });
  nb::class_<Explanation>(module, "Explanation")
      .def_ro("chosen", &Explanation::chosen)
      .def_ro("others", &Explanation::others);
  module.def("explain", &explain);
}

}  // namespace foveal::python
