#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "arguments.hpp"
#include "foveal/attention.hpp"

namespace foveal::python {

/// An attention call as Python described it.
struct Call {
  AttentionProblem problem;
  AttentionBuffers inputs;                     ///< Has an output only if the caller gave one.
  bool deterministic = false, merged = false;  ///< For the backward pass.
  Axes axes;
};

std::string parse_kernel(nanobind::handle object);

}  // namespace foveal::python
