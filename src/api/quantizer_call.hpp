// What the plain quantisers share: checking one call's tensors, tiling it, and running its passes.
#pragma once

#include <limits>

#include "core/call_checks.hpp"
#include "core/problem.hpp"
#include "cpu/quantizers.hpp"
#include "cuda/ops/quantizers.hpp"

namespace foveal::quantize {

using Shape = std::array<int64_t, 4>;

class Call : public CallChecks {
 public:
  /// `x` gives the call its shape and device.
  Call(const char* operation, const char* name, const Input& x, const Resources& resources)
      : Call(operation, name, x.tensor, resources) {
    input = CallChecks::read(name, x);
  }

  /// The same for a result, which the caller views once it has read all else.
  Call(const char* operation, const char* name, const TensorDesc& x, const Resources& resources)
      : CallChecks(operation, name, x.device, resources.cpu_threads), x_(x), resources_(resources) {
    extent(name, x);
    if (x_.dim() > kMaxTokens || x_.heads() > kMaxTokens) too_large();
  }

  ElementView input;

  [[nodiscard]] Shape per_channel() const { return {1, x_.batch(), x_.heads(), x_.dim()}; }

  ElementView read(const char* name, const Input& operand, const Shape& shape) {
    if (operand.tensor.shape != shape) misfit(name, operand.tensor, "be", shape);
    return CallChecks::read(name, operand);
  }

  ElementView read_channels(const char* name, const std::optional<Input>& operand) {
    if (!operand) return {};
    floating(name, operand->tensor);
    for (size_t axis = 0; axis < 4; ++axis) {
      const int64_t size = operand->tensor.shape[axis];
      if (size != 1 && size != per_channel()[axis]) {
        misfit(name, operand->tensor, "broadcast to", per_channel());
      }
    }
    return CallChecks::read(name, *operand);
  }

  ElementView write(const char* name, const Output& result, const Shape& shape) {
    if (result.tensor.shape != shape) misfit(name, result.tensor, "be", shape);
    return CallChecks::write(name, result);
  }

  [[nodiscard]] QuantizerTiles tiles(int tile_tokens, bool whole_rows = false) const {
    const int64_t across = whole_rows ? 1 : ceil_div<int64_t>(x_.dim(), QuantizerTiles::kChannels);
    const int64_t along = ceil_div<int64_t>(x_.tokens(), tile_tokens);
    const int64_t count = x_.batch() * x_.heads() * along * across;
    if (count > std::numeric_limits<int>::max()) too_large();
    const auto divisor = [](int64_t n) { return Divisor(static_cast<int>(larger<int64_t>(n, 1))); };
    return {.tokens = static_cast<int>(x_.tokens()),
            .dim = static_cast<int>(x_.dim()),
            .tile_tokens = tile_tokens,
            .across = divisor(across),
            .heads = divisor(x_.heads()),
            .along = divisor(along),
            .count = static_cast<int>(count)};
  }

  template <class Pass>
  void run(const Pass& pass) const {
    if (x_.device.kind == DeviceKind::cpu) {
      cpu::run_quantizer(pass, resources_.cpu_threads);
    } else {
      cuda::run_quantizer(pass, x_.device.index, resources_.stream);
    }
  }

 private:
  [[noreturn]] void misfit(const char* name, const TensorDesc& tensor, const char* verb,
                           const Shape& shape) const {
    reject(name, " has shape ", bracketed(tensor.shape), ", but must ", verb, " ", bracketed(shape),
           " to go with ", leader_, " of ", bracketed(x_.shape), ". Check the order of the axes.");
  }

  [[noreturn]] void too_large() const {
    reject(leader_, " is ", describe(x_), ", which is too large for one call. Split it.");
  }

  TensorDesc x_;
  Resources resources_;
};

}  // namespace foveal::quantize
