// Tokens in INT8, for the way from one rank to another. Parcels are never stored.
//
// A parcel is int8 [1, batch, heads, parcel_bytes()]. Each head holds its codes as [tokens, dim],
// and then a bfloat16 scale for each `run` channels of each token. No two tokens share a scale, so
// padding, which may hold anything, spoils no neighbour. `run` is a power of two from 8 to 128, and
// `mean` is as in foveal/quantize.hpp.
#pragma once

#include <optional>

#include "foveal/operands.hpp"

namespace foveal::quantize {

[[nodiscard]] int64_t parcel_bytes(int64_t tokens, int64_t dim, int64_t run);

/// Of x - mean.
void to_parcel(const Input& x, const std::optional<Input>& mean, int64_t run, const Output& parcel,
               const Resources& resources);

/// Adds the mean before it rounds to the result's type. Added afterwards, it would be rounded the
/// same way for every token.
void from_parcel(const Input& parcel, const std::optional<Input>& mean, int64_t run,
                 const Output& result, const Resources& resources);

}  // namespace foveal::quantize
