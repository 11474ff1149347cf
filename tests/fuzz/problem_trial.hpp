#pragma once

#include <cstdint>
#include <span>

namespace foveal::fuzz {

/// Reads any bytes as a call of the C interface that is valid but for a few faults. It asks about
/// both passes, and runs them on memory of just the described size if that is small. Aborts unless
/// each gives a result or a reason. Returns whether the forward pass ran.
bool try_problem(std::span<const uint8_t> bytes);

}  // namespace foveal::fuzz
