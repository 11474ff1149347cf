// Turns Python's description of an attention call into a problem, and runs its plan.
#include "foveal/attention.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/catalogue.hpp"
#include "api/planner.hpp"
#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "core/extras.hpp"
#include "core/validate.hpp"
#include "tensor_facts.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

constexpr const char* kOperation = "attention";
constexpr const TensorChecks& kCheck = kAttentionChecks;

Precision parse_precision(nb::handle object) {
  for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
    if (text_of(object) == name_of(precision)) return precision;
  }
  kCheck.reject("precision is ", shown(object), R"(. Pass "exact", "balanced" or "fast".)");
}

std::optional<Diagonal> parse_corner(nb::handle object) {
  if (text_of(object) == "top_left") return Diagonal{Anchor::top_left};
  if (text_of(object) == "bottom_right") return Diagonal{Anchor::bottom_right};
  return std::nullopt;
}

/// A bool is no number here: `diagonal=True` would be a slip.
bool parse_integer(nb::handle object, int64_t& number) {
  return !nb::isinstance<nb::bool_>(object) && nb::try_cast(object, number);
}

void set_diagonal(AttentionProblem& problem, const Diagonal& diagonal) {
  if (problem.diagonal != Diagonal{} && problem.diagonal != diagonal) {
    kCheck.reject("causal and diagonal name different diagonals. Pass causal=True with diagonal=.");
  }
  problem.diagonal = diagonal;
}

void parse_causal(nb::handle object, AttentionProblem& problem) {
  problem.causal = !object.is(Py_False);
  if (const auto corner = parse_corner(object)) {
    set_diagonal(problem, *corner);
  } else if (!nb::isinstance<nb::bool_>(object)) {
    kCheck.reject("causal is ", shown(object),
                  R"(. Pass False, True, "top_left" or "bottom_right".)");
  }
}

Diagonal parse_diagonal(nb::handle object) {
  if (const auto corner = parse_corner(object)) return *corner;
  Diagonal diagonal{Anchor::top_left};
  if (!parse_integer(object, diagonal.offset)) {
    kCheck.reject("diagonal is ", shown(object),
                  R"(. Pass "top_left", "bottom_right" or an integer.)");
  }
  return diagonal;
}

void parse_window(nb::handle object, AttentionProblem& problem) {
  const auto side = [&](size_t index, std::optional<int64_t>& reach) {
    return object[index].is_none() || parse_integer(object[index], reach.emplace());
  };
  const bool is_pair = (nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object)) &&
                       nb::len(object) == 2;
  if (!is_pair || !side(0, problem.window_left) || !side(1, problem.window_right)) {
    kCheck.reject("window is ", shown(object), ". Pass (left, right), each an integer or None.");
  }
}

template <class T>
T parse(const char* name, nb::handle object, const char* expected) {
  T value{};
  const bool stray_bool = !std::is_same_v<T, bool> && nb::isinstance<nb::bool_>(object);
  if (stray_bool || !nb::try_cast(object, value))
    kCheck.reject(name, " is ", shown(object), ". Pass ", expected, ".");
  return value;
}

void parse_option(std::string_view name, nb::handle object, Call& call) {
  AttentionProblem& problem = call.problem;
  if (name == "precision") {
    problem.precision = parse_precision(object);
  } else if (name == "causal") {
    parse_causal(object, problem);
  } else if (name == "return_lse") {
    problem.with_lse = parse<bool>("return_lse", object, "True or False");
  } else if (name == "lse_only_merged") {
    problem.lse_only_merged = parse<bool>("lse_only_merged", object, "True or False");
  } else if (name == "with_peaks") {
    problem.with_peaks = parse<bool>("with_peaks", object, "True or False");
  } else if (name == "whole_heads") {
    problem.whole_heads = parse<bool>("whole_heads", object, "True or False");
  } else if (name == "unsplit_keys") {
    problem.unsplit_keys = parse<bool>("unsplit_keys", object, "True or False");
  } else if (name == "merged") {
    call.merged = parse<bool>("merged", object, "True or False");
  } else if (name == "with_backward") {
    problem.with_backward = parse<bool>("with_backward", object, "True or False");
  } else if (name == "bias_before_scale") {
    problem.bias_before_scale = parse<bool>("bias_before_scale", object, "True or False");
  } else if (object.is_none() || name == "axes" || name == "out_dtype") {
    return;
  } else if (name == "scale") {
    problem.scale = parse<double>("scale", object, "a number or None");
  } else if (name == "softcap") {
    problem.softcap = parse<double>("softcap", object, "a number or None");
  } else if (name == "dropout") {
    problem.dropout = parse<double>("dropout", object, "a probability");
  } else if (name == "deterministic") {
    call.deterministic = parse<bool>("deterministic", object, "True, False or None");
  } else if (name == "diagonal") {
    set_diagonal(problem, parse_diagonal(object));
  } else if (name == "window") {
    parse_window(object, problem);
  } else if (name == "mask_block") {
    problem.mask_block = parse<std::array<int64_t, 2>>("block_size", object, "(queries, keys)");
  } else if (name == "workspace_limit") {
    problem.workspace_limit =
        parse<size_t>("workspace_limit", object, "an integer of bytes, or None");
  } else if (name == "kernel") {
    problem.kernel = parse_kernel(object);
  } else {
    kCheck.reject("there is no option ", name, ". Leave it out.");
  }
}

void parse_extra(std::string_view name, nb::handle fields, Call& call) {
  for (const Extra& extra : kExtras) {
    if (name != extra.name) continue;
    const Tensor tensor = name.ends_with("_coefficients")
                              ? call.axes.parse(kOperation, extra.name, fields)
                              : parse_tensor(kOperation, extra.name, fields);
    call.problem.extras.*extra.tensor = tensor.description;
    call.inputs.extras.*extra.address = tensor.data;
    return;
  }
  kCheck.reject("there is no tensor argument ", name, ". Leave it out.");
}

/// Null for what is left out.
struct Operands {
  nb::handle query, key, value, output;

  [[nodiscard]] nb::handle* named(std::string_view name) {
    if (name == "out") return &output;
    return name == "q" ? &query : name == "k" ? &key : name == "v" ? &value : nullptr;
  }
};

Call parse_call(const nb::dict& tensors, const nb::dict& options, int cpu_threads) {
  Operands operands;
  for (const auto& [name, tensor] : tensors) {
    if (nb::handle* operand = operands.named(text_of(name))) *operand = tensor;
  }
  const auto [query, key, value, output] = operands;
  if (!query || !key || !value) kCheck.reject("q, k or v is missing. Pass all three.");
  Axes axes;
  nb::handle output_dtype = nb::none();
  for (const auto& [name, object] : options) {
    if (text_of(name) == "axes") axes = Axes(text_of(object));
    if (text_of(name) == "out_dtype") output_dtype = object;
  }
  const Tensor q = axes.parse(kOperation, "q", query);
  const Tensor k = axes.parse(kOperation, "k", key, /*codes=*/true);
  const Tensor v = axes.parse(kOperation, "v", value, /*codes=*/true);
  Call call{.problem = {.query = q.description,
                        .key = k.description,
                        .value = v.description,
                        .cpu_threads = cpu_threads},
            .inputs = {q.data, k.data, v.data},
            .axes = axes};
  AttentionProblem& problem = call.problem;
  if (!output) {
    problem.output = axes.output_like(problem.query, problem.value);
  } else {
    const Tensor out = axes.parse(kOperation, "out", output);
    problem.output = out.description;
    call.inputs.output = out.data;
  }
  if (!output_dtype.is_none()) {
    const DType dtype = parse_dtype(kOperation, "out_dtype", dtype_name(output_dtype));
    if (output && dtype != problem.output.dtype) {
      kCheck.reject("out is ", name_of(problem.output.dtype), " but out_dtype is ", name_of(dtype),
                    ". Pass only one of them.");
    }
    problem.output.dtype = dtype;
  }
  for (const auto& [name, tensor] : tensors) {
    if (operands.named(text_of(name)) == nullptr) parse_extra(text_of(name), tensor, call);
  }
  for (const auto& [name, object] : options) parse_option(text_of(name), object, call);
  return call;
}

/// Its shape, its strides, and its type unless that is q's.
nb::tuple output_layout(const Call& call) {
  const TensorDesc& output = call.problem.output;
  const int64_t groups = call.problem.key.heads();
  const bool like_query = output.dtype == call.problem.query.dtype && !call.problem.staged.query;
  return nb::make_tuple(call.axes.shape_of(output, groups), call.axes.strides_of(output, groups),
                        like_query ? std::nullopt : std::optional(name_of(output.dtype)));
}

void run(const AttentionPlan& plan, const Call& call, uintptr_t output, uintptr_t lse,
         uintptr_t peaks, uintptr_t workspace, uintptr_t stream) {
  AttentionBuffers buffers = call.inputs;
  buffers.output = pointer(output);
  buffers.lse = static_cast<float*>(pointer(lse));
  buffers.peaks = static_cast<float*>(pointer(peaks));
  buffers.workspace = pointer(workspace);
  plan.run(buffers, pointer(stream));
}

}  // namespace

std::string parse_kernel(nb::handle object) {
  if (text_of(object).empty()) {
    kCheck.reject("kernel is ", shown(object), ". Pass None, or a name that foveal.explain lists.");
  }
  return std::string(text_of(object));
}

void bind_attention(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::class_<Call>(module, "Call")
      .def_prop_ro("output_layout", &output_layout)
      .def_prop_ro("lse_shape",
                   [](const Call& self) {
                     const TensorDesc& query = self.problem.query;
                     return nb::make_tuple(query.batch(), query.heads(), query.tokens());
                   })
      .def(
          "plan", [](const Call& self) { return AttentionPlan(self.problem); }, without_gil)
      .def("programs",
           [](const Call& self, const DeviceInfo& device) {
             validate(self.problem);
             return cuda::programs_for(self.problem, device);
           })
      .def("explain_on",
           [](const Call& self, const DeviceInfo& device) {
             validate(self.problem);
             return explain(self.problem, device);
           })
      .def("explain", [](const Call& self) { return explain(self.problem); });
  module.def("call", &parse_call);

  nb::class_<AttentionPlan>(module, "Plan")
      .def_prop_ro("kernel", &AttentionPlan::kernel)
      .def_prop_ro("workspace_bytes", &AttentionPlan::workspace_bytes)
      .def("run", &run, without_gil);

  nb::class_<KernelVerdict>(module, "KernelVerdict")
      .def_ro("kernel", &KernelVerdict::kernel)
      .def_ro("reason", &KernelVerdict::reason)
      .def_prop_ro("precision", [](const KernelVerdict& self) { return name_of(self.precision); });
  nb::class_<Explanation>(module, "Explanation")
      .def_ro("chosen", &Explanation::chosen)
      .def_ro("others", &Explanation::others);
}

}  // namespace foveal::python
