#include <cmath>

#include "api/fp8_dispatch.hpp"
#include "core/fp8_checks.hpp"

namespace foveal::fp8 {

void update_scales(const ScaleUpdate& update, const Resources& resources) {
  constexpr int kMaxMargin = 126;
  const TensorDesc& history = update.amax_history.tensor;
  MatrixChecks checks("fp8 scaling", "amax_history", history, resources.cpu_threads);
  if (!is_float8(update.format)) {
    checks.reject("the format is ", name_of(update.format), ". Pass float8_e4m3fn or float8_e5m2.");
  }
  if (update.margin < -kMaxMargin || update.margin > kMaxMargin) {
    checks.reject("margin is ", update.margin, ". Pass a count of halvings, within ", kMaxMargin,
                  " of 0.");
  }
  const i64 length = history.tokens(), slots = history.dim();
  if (length == 0) checks.reject("amax_history has no rows. Give it at least one.");

  const float largest = update.format == DType::float8_e4m3fn ? kE4m3Max : kE5m2Max;
  ScalePass pass{
      .length = length,
      .slots = slots,
      .amax = checks.vector("amax", update.amax, slots, Types::float32),
      .keep_descale = checks.vector("keep_descale", update.keep_descale, slots, Types::boolean),
      .target = std::ldexp(double{largest}, -update.margin),
      .most_recent = update.rule == AmaxRule::most_recent,
      .power_of_two = update.power_of_two};
  pass.history = checks.matrix("amax_history", update.amax_history, length, slots, Types::float32);
  pass.scale = checks.vector("scale", update.scale, slots, Types::float32);
  pass.descale = checks.vector("descale", update.descale, slots, Types::float32);
  if (slots > 0) run(pass, history.device, resources);
}

}  // namespace foveal::fp8
