#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "foveal/attention.hpp"

namespace foveal::python {

/// An attention call as Python described it.
struct Call {
  AttentionProblem problem;
  AttentionBuffers inputs;     ///< Has an output only if the caller gave one.
  bool deterministic = false;  ///< Only the backward pass has a choice.
};

std::string parse_kernel(nanobind::handle object);

}  // namespace foveal::python
