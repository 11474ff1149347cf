#include "api/parcels.hpp"

#include <bit>

#include "api/quantizer_call.hpp"

namespace foveal::quantize {
namespace {

constexpr int64_t kShortestRun = 8;  // Which is also how both parts of a head are aligned.

int64_t code_bytes(int64_t tokens, int64_t dim) { return round_up(tokens * dim, kShortestRun); }

Shape shape_for(const TensorDesc& numbers, int64_t run) {
  return {1, numbers.batch(), numbers.heads(), parcel_bytes(numbers.tokens(), numbers.dim(), run)};
}

void check_parcel(const Call& call, const TensorDesc& parcel) {
  call.dtype("the parcel", parcel, {DType::int8});
  const auto is_even = [&](int axis) {
    return parcel.shape[axis] <= 1 || parcel.strides[axis] % 2 == 0;
  };
  if (parcel.empty() ||
      (parcel.strides[3] == 1 && parcel.alignment_bytes >= 2 && is_even(1) && is_even(2)))
    return;
  call.reject("the parcel has strides ", bracketed(parcel.strides), ". Pass a contiguous copy.");
}

ParcelPass pass_of(const Call& call, const ElementView& numbers, const ElementView& mean,
                   int64_t run, const ElementView& parcel, bool packs) {
  const QuantizerTiles tiles = call.tiles(ParcelPass::kTileTokens, true);
  const auto part = [&](int64_t offset, DType dtype, int64_t columns) {
    const auto element = static_cast<i64>(size_of(dtype));
    return ElementView{tiles.count == 0 ? nullptr : parcel.data + offset,
                       {parcel.stride_bytes[1], parcel.stride_bytes[2], columns * element, element},
                       dtype,
                       true};
  };
  return {.tiles = tiles,
          .numbers = numbers,
          .mean = mean,
          .codes = part(0, DType::int8, tiles.dim),
          .scales = part(code_bytes(tiles.tokens, tiles.dim), DType::bfloat16,
                         ceil_div<int64_t>(tiles.dim, run)),
          .run_channels = static_cast<int>(run),
          .packs = packs};
}

}  // namespace

int64_t parcel_bytes(int64_t tokens, int64_t dim, int64_t run) {
  constexpr TensorChecks kCheck("parcel");
  if (run < kShortestRun || run > ParcelPass::kLongestRun ||
      !std::has_single_bit(static_cast<uint64_t>(run)))
    kCheck.reject("run is ", run, ". Pass a power of two from 8 to 128.");
  if (tokens < 0 || tokens > kMaxTokens || dim < 0 || dim > kMaxTokens)
    kCheck.reject("there are ", tokens, " tokens of ", dim, ". Pass 0 to ", kMaxTokens, ".");
  return code_bytes(tokens, dim) + round_up(2 * tokens * ceil_div(dim, run), kShortestRun);
}

void to_parcel(const Input& x, const std::optional<Input>& mean, int64_t run, const Output& parcel,
               const Resources& resources) {
  Call call("to_parcel", "x", x, resources);
  call.floating("x", x.tensor);
  check_parcel(call, parcel.tensor);
  const ElementView centre = call.read_channels("mean", mean);
  call.run(pass_of(call, call.input, centre, run,
                   call.write("the parcel", parcel, shape_for(x.tensor, run)), true));
}

void from_parcel(const Input& parcel, const std::optional<Input>& mean, int64_t run,
                 const Output& result, const Resources& resources) {
  Call call("from_parcel", "the result", result.tensor, resources);
  call.floating("the result", result.tensor);
  check_parcel(call, parcel.tensor);
  const ElementView centre = call.read_channels("mean", mean);
  const ElementView bytes = call.read("the parcel", parcel, shape_for(result.tensor, run));
  const ElementView numbers = call.write("the result", result, result.tensor.shape);
  call.run(pass_of(call, numbers, centre, run, bytes, false));
}

}  // namespace foveal::quantize
