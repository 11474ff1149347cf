// Reads the arguments of an operation that needs no plan.
#pragma once

#include <optional>
#include <type_traits>

#include "arguments.hpp"
#include "core/text.hpp"
#include "foveal/operands.hpp"

namespace foveal::python {

/// `fields` is (CPU threads, stream, workspace).
inline Resources resources_of(nanobind::handle fields) {
  return {nanobind::cast<int>(fields[0]), pointer(nanobind::cast<uintptr_t>(fields[1])),
          pointer(nanobind::cast<uintptr_t>(fields[2]))};
}

/// The arguments are parsed before the lock is released.
template <class Operation, class... Arguments>
void without_gil(Operation operation, const Arguments&... arguments) {
  const nanobind::gil_scoped_release released;
  operation(arguments...);
}

template <class Number>
Number parse_number(const char* operation, const char* name, nanobind::handle object) {
  constexpr bool kIsBool = std::is_same_v<Number, bool>;
  Number value{};
  if (nanobind::isinstance<nanobind::bool_>(object) != kIsBool ||
      !nanobind::try_cast(object, value)) {
    fail(ErrorCode::invalid_argument, operation, ": ", name, " is ", shown(object), ". Pass ",
         kIsBool                      ? "True or False."
         : std::is_integral_v<Number> ? "an integer."
                                      : "a number.");
  }
  return value;
}

/// A call's arguments by name, with tensors as parse_tensor() takes them. None is left out.
class NamedArguments {
 public:
  /// `resources` is (CPU threads, stream, a function from a size to the address of a workspace).
  NamedArguments(const char* operation, nanobind::dict arguments, nanobind::tuple resources)
      : operation_(operation), arguments_(std::move(arguments)), resources_(std::move(resources)) {}

  template <class Operand>
  [[nodiscard]] Operand tensor(const char* name) const {
    const Tensor parsed = parse_tensor(operation_, name, required(name));
    return {parsed.description, parsed.data};
  }

  [[nodiscard]] bool has(const char* name) const { return arguments_.contains(name); }

  /// It has four axes, or those that the argument `axes` names, and may hold codes.
  template <class Operand>
  [[nodiscard]] Operand tokens(const char* name) const {
    const Axes axes = has("axes") ? Axes(text("axes")) : Axes();
    const Tensor parsed = axes.parse(operation_, name, required(name), /*codes=*/true);
    return {parsed.description, parsed.data};
  }

  template <class Operand>
  [[nodiscard]] std::optional<Operand> tensor_if_any(const char* name) const {
    return arguments_.contains(name) ? std::optional(tensor<Operand>(name)) : std::nullopt;
  }

  template <class Number>
  [[nodiscard]] Number number(const char* name) const {
    return parse_number<Number>(operation_, name, required(name));
  }

  /// False if it is left out.
  [[nodiscard]] bool flag(const char* name) const {
    return arguments_.contains(name) && number<bool>(name);
  }

  [[nodiscard]] std::string text(const char* name) const {
    return nanobind::str(required(name)).c_str();
  }

  /// Calls operation(call, resources) without the lock.
  template <class Operation, class Call>
  void run(Operation operation, const Call& call, size_t workspace_bytes = 0) const {
    const nanobind::object workspace =
        workspace_bytes == 0 ? nanobind::int_(0) : resources_[2](workspace_bytes);
    without_gil(operation, call,
                resources_of(nanobind::make_tuple(resources_[0], resources_[1], workspace)));
  }

 private:
  [[nodiscard]] nanobind::object required(const char* name) const {
    if (!arguments_.contains(name)) {
      fail(ErrorCode::invalid_argument, operation_, ": ", name, " is None. Pass a value.");
    }
    return arguments_[name];
  }

  const char* operation_;
  nanobind::dict arguments_;
  nanobind::tuple resources_;
};

/// Defines a function of (the operation's name, arguments, resources).
inline void define_named(nanobind::module_& module, const char* name,
                         void (*function)(const NamedArguments&)) {
  module.def(
      name, [function](const char* operation, nanobind::dict arguments, nanobind::tuple resources) {
        function({operation, std::move(arguments), std::move(resources)});
      });
}

}  // namespace foveal::python
