#include "foveal/quantize.hpp"

#include "api/parcels.hpp"
#include "arguments.hpp"
#include "bindings.hpp"
#include "core/overlap.hpp"
#include "core/text.hpp"
#include "operands.hpp"
#include "tensor_facts.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

using namespace quantize;

constexpr const char* kAxes = "[batch, heads, tokens, dim]";

/// Reads the arguments of one operation.
struct Parser {
  const char* operation;

  template <class Kind>
  static Kind as(const Tensor& tensor) {
    return {tensor.description, tensor.data};
  }

  [[nodiscard]] Input x(nb::handle fields) const {
    return as<Input>(parse_tensor(operation, "x", fields, kAxes));
  }

  template <class Kind>
  [[nodiscard]] Kind codes(nb::handle fields) const {
    return as<Kind>(parse_codes(operation, "codes", fields, kAxes));
  }

  template <class Kind>
  [[nodiscard]] Kind parcel(nb::handle fields) const {
    return as<Kind>(parse_codes(operation, "the parcel", fields, nullptr));
  }

  [[nodiscard]] Output result(nb::handle fields) const {
    return as<Output>(parse_tensor(operation, "the result", fields));
  }

  /// With four axes, a mean kept as [1, heads, 1, dim] could pass for one of each batch item.
  [[nodiscard]] std::optional<Input> table(const char* name, nb::handle fields) const {
    if (fields.is_none()) return std::nullopt;
    if (const nb::tuple shape = facts_of(fields).shape; shape.size() > 3) {
      fail(ErrorCode::invalid_argument, operation, ": ", name, " has shape ",
           shown(nb::list(shape)), ", but may have three axes at most. Squeeze out the tokens.");
    }
    return as<Input>(parse_tensor(operation, name, fields));
  }

  template <class Number>
  [[nodiscard]] Number number(const char* name, nb::handle object) const {
    return parse_number<Number>(operation, name, object);
  }

  /// `fields` is (block, warp, per_thread).
  [[nodiscard]] Groups groups(nb::handle fields) const {
    Groups parsed{.block = number<int64_t>("block", fields[0])};
    if (!fields[1].is_none()) parsed.warp = number<int64_t>("warp", fields[1]);
    if (fields[2].is_none()) return parsed;
    const std::string_view kind = text_of(fields[2]);
    if (kind != "query" && kind != "key") {
      fail(ErrorCode::invalid_argument, operation, ": per_thread is ", shown(fields[2]),
           ". Pass 'query', 'key' or None.");
    }
    parsed.per_thread = kind == "key" ? PerThread::key : PerThread::query;
    return parsed;
  }

  [[nodiscard]] Int8Rule rule(nb::handle name) const {
    if (text_of(name) == "nearest_even") return Int8Rule::nearest_even;
    if (text_of(name) == "triton") return Int8Rule::triton;
    fail(ErrorCode::invalid_argument, operation, ": rule is ", shown(name),
         ". Pass 'nearest_even' or 'triton'.");
  }
};

void run_to_int8(nb::handle x, nb::handle mean, nb::handle groups, nb::handle multiplier,
                 nb::handle rule, nb::handle codes, nb::handle scales, nb::handle resources) {
  const Parser parse{"to_int8"};
  const Input input = parse.x(x);
  const Int8Options options{parse.groups(groups), parse.table("mean", mean),
                            parse.number<double>("multiplier", multiplier), parse.rule(rule)};
  without_gil(to_int8, input, options, parse.codes<Output>(codes), parse.result(scales),
              resources_of(resources));
}

void run_from_int8(nb::handle codes, nb::handle scales, nb::handle groups, nb::handle result,
                   nb::handle resources) {
  const Parser parse{"from_int8"};
  const auto input = parse.codes<Input>(codes);
  without_gil(from_int8, input, Parser::as<Input>(parse_tensor(parse.operation, "scales", scales)),
              parse.groups(groups), parse.result(result), resources_of(resources));
}

void run_to_fp8(nb::handle x, nb::handle largest_code, nb::handle codes, nb::handle scales,
                nb::handle mean, nb::handle resources) {
  const Parser parse{"to_fp8"};
  const Input input = parse.x(x);
  without_gil(to_fp8, input, parse.number<double>("largest_code", largest_code),
              parse.codes<Output>(codes), parse.result(scales),
              mean.is_none() ? std::nullopt : std::optional(parse.result(mean)),
              resources_of(resources));
}

void run_normalize(nb::handle x, nb::handle mean, nb::handle scales, nb::handle result,
                   nb::handle resources) {
  const Parser parse{"normalize"};
  const Input input = parse.x(x);
  without_gil(normalize, input, parse.table("mean", mean), parse.table("scales", scales),
              parse.result(result), resources_of(resources));
}

void run_to_parcel(nb::handle x, nb::handle mean, int64_t run, nb::handle parcel,
                   nb::handle resources) {
  const Parser parse{"to_parcel"};
  const Input input = parse.x(x);
  without_gil(to_parcel, input, parse.table("mean", mean), run, parse.parcel<Output>(parcel),
              resources_of(resources));
}

void run_from_parcel(nb::handle parcel, nb::handle mean, int64_t run, nb::handle result,
                     nb::handle resources) {
  const Parser parse{"from_parcel"};
  const auto input = parse.parcel<Input>(parcel);
  without_gil(from_parcel, input, parse.table("mean", mean), run, parse.result(result),
              resources_of(resources));
}

void bind_statistic(nb::module_& module, const char* name, decltype(&token_mean) operation) {
  module.def(name, [=](nb::handle x, nb::handle result, nb::handle resources) {
    const Parser parse{name};
    const Input input = parse.x(x);
    without_gil(operation, input, parse.result(result), resources_of(resources));
  });
}

bool share_memory(nb::handle first, nb::handle second) {
  const Tensor a = parse_codes("attention", "a tensor", first, nullptr);
  const Tensor b = parse_codes("attention", "a tensor", second, nullptr);
  return a.description.device == b.description.device && !a.description.empty() &&
         !b.description.empty() && may_overlap(a.description, a.data, b.description, b.data);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("to_int8", &run_to_int8, any, any, any, any, any, any, any, any);
  module.def("from_int8", &run_from_int8);
  module.def("to_fp8", &run_to_fp8, any, any, any, any, any, any);
  module.def("normalize", &run_normalize, any, any, any, any, any);
  module.def("to_parcel", &run_to_parcel, any, any, any, any, any);
  module.def("from_parcel", &run_from_parcel, any, any, any, any, any);
  module.def("parcel_bytes", &parcel_bytes);
  bind_statistic(module, "token_mean", token_mean);
  bind_statistic(module, "power_of_two_scales", power_of_two_scales);
  module.def("may_overlap", &share_memory);
  module.def("scale_count", [](const char* operation, nb::handle groups, int64_t tokens) {
    return scale_count(Parser{operation}.groups(groups), tokens);
  });
  module.def("quantizer_workspace_bytes", [](const char* operation, nb::handle x) {
    return workspace_bytes(Parser{operation}.x(x).tensor);
  });
}

}  // namespace foveal::python
