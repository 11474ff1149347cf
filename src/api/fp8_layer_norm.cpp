#include "api/fp8_dispatch.hpp"
#include "core/fp8_checks.hpp"
#include "core/workspace.hpp"

namespace foveal::fp8 {
namespace {

/// Without the statistics, which one pass writes and the other reads.
NormOperands view_of(const Normalization& norm, MatrixChecks& checks) {
  const i64 rows = norm.x.tensor.tokens(), columns = norm.x.tensor.dim();
  if (columns == 0) checks.reject("the rows of x are empty, and have no mean. Pass a wider x.");
  if (norm.sm_margin < 0) checks.reject("sm_margin is ", norm.sm_margin, ". Pass 0 or more.");
  return {.rows = rows,
          .columns = columns,
          .x = checks.matrix("x", norm.x, rows, columns, Types::wide),
          .weight = checks.vector("weight", norm.weight, columns),
          .zero_centered_gamma = norm.zero_centered_gamma,
          .sm_margin = norm.sm_margin};
}

/// A backward call, checked, and the place of its partial sums.
struct CheckedBackward {
  MatrixChecks checks;
  NormBackwardPass pass;
  MatrixView weight_gradient, bias_gradient;
  WorkspaceLayout layout;
  WorkspaceLayout::Part<float> weight_sums, bias_sums;

  CheckedBackward(const LayerNormBackward& call, int cpu_threads)
      : checks("fp8.layer_norm_backward", "x", call.norm.x.tensor, cpu_threads),
        pass{view_of(call.norm, checks)} {
    const i64 rows = pass.norm.rows, columns = pass.norm.columns;
    pass.norm.mean = checks.vector("mean", call.mean, rows, Types::float32);
    pass.norm.rstd = checks.vector("rstd", call.rstd, rows, Types::float32);
    pass.result_gradient =
        checks.matrix("grad_out", call.result_gradient, rows, columns, Types::wide);
    pass.x_gradient = checks.matrix("grad_x", call.x_gradient, rows, columns, Types::wide);
    weight_gradient = checks.vector("grad_weight", call.weight_gradient, columns);
    bias_gradient = checks.vector("grad_bias", call.bias_gradient, columns);

    const Device device = call.norm.x.tensor.device;
    const i64 parts =
        device.kind == DeviceKind::cpu ? cpu::parts_of(pass) : cuda::parts_of(pass, device.index);
    pass.weight_sums = pass.bias_sums = {nullptr, parts, columns};
    weight_sums = layout.reserve_for<float>(parts * columns);
    bias_sums = layout.reserve_for<float>(parts * columns);
  }
};

}  // namespace

void layer_norm(const LayerNorm& call, const Resources& resources) {
  MatrixChecks checks("fp8.layer_norm", "x", call.norm.x.tensor, resources.cpu_threads);
  NormPass pass{.norm = view_of(call.norm, checks),
                .eps = static_cast<float>(call.eps),
                .infinity_as_nan = call.infinity_as_nan};
  if (call.eps < 0 || !is_finite(pass.eps)) {
    checks.reject("eps is ", call.eps, ". Pass a finite number, 0 or more.");
  }
  const i64 rows = pass.norm.rows, columns = pass.norm.columns;
  pass.bias = checks.vector("bias", call.bias, columns);
  pass.scale = checks.scalar("scale", call.scaling.scale);
  pass.amax = checks.scalar("amax", call.scaling.amax);
  pass.result = checks.matrix("out", call.result, rows, columns);
  pass.norm.mean = checks.vector("mean", call.mean, rows, Types::float32);
  pass.norm.rstd = checks.vector("rstd", call.rstd, rows, Types::float32);
  if (rows > 0) run(pass, call.norm.x.tensor.device, resources);
}

size_t workspace_bytes(const LayerNormBackward& call) {
  return CheckedBackward(call, 0).layout.bytes();
}

void layer_norm_backward(const LayerNormBackward& call, const Resources& resources) {
  CheckedBackward checked(call, resources.cpu_threads);
  checked.checks.workspace(resources, checked.layout.bytes());
  NormBackwardPass& pass = checked.pass;
  const Device device = call.norm.x.tensor.device;
  if (pass.norm.rows > 0) {
    pass.weight_sums.data = checked.weight_sums.in(resources.workspace);
    pass.bias_sums.data = checked.bias_sums.in(resources.workspace);
    run(pass, device, resources);
  }
  run(SumPass{pass.weight_sums, checked.weight_gradient}, device, resources);
  run(SumPass{pass.bias_sums, checked.bias_gradient}, device, resources);
}

}  // namespace foveal::fp8
