#include <algorithm>
#include <utility>

#include "api/fp8_dispatch.hpp"
#include "core/fp8_checks.hpp"
#include "core/workspace.hpp"

namespace foveal::fp8 {
namespace {

constexpr int kTile = ConversionPass::kTile;

size_t sums_bytes(const TensorDesc& x, bool wanted) {
  TensorChecks("fp8").extent("x", x);
  WorkspaceLayout layout;
  if (wanted) layout.reserve_for<float>(ceil_div<int64_t>(x.tokens(), kTile) * x.dim());
  return layout.bytes();
}

/// Those that have an element for each of x's.
std::array<MatrixView*, 6> matrices_of(ConversionPass& pass) {
  return {&pass.x,      &pass.addend,     &pass.gelu_input,
          &pass.result, &pass.transposed, &pass.pre_activation};
}

bool is_row_major(const MatrixView& view) { return view.column_bytes == size_of(view.dtype); }

/// Kernels are fastest with a row-major x and `result`, and a column-major `transposed`.
void orient(ConversionPass& pass, bool may_turn) {
  if (may_turn && !is_row_major(pass.x) && is_row_major(pass.x.transposed())) {
    std::swap(pass.rows, pass.columns);
    for (MatrixView* view : matrices_of(pass)) *view = view->transposed();
  }
  if (is_row_major(pass.transposed) || is_row_major(pass.result.transposed())) {
    std::swap(pass.result, pass.transposed);
  }
}

bool is_one_run(ConversionPass& pass) {
  return std::ranges::all_of(matrices_of(pass), [&](const MatrixView* view) {
    const i64 element = size_of(view->dtype);
    return !view->present() || ((pass.columns == 1 || view->column_bytes == element) &&
                                (pass.rows == 1 || view->row_bytes == pass.columns * element));
  });
}

/// Some elements of a pass over one run of memory, as a matrix.
ConversionPass refolded(ConversionPass pass, i64 first, i64 rows, i64 columns) {
  pass.rows = rows;
  pass.columns = columns;
  for (MatrixView* view : matrices_of(pass)) {
    const i64 element = size_of(view->dtype);
    if (view->present())
      *view = {view->data + first * element, kTile * element, element, view->dtype};
  }
  return pass;
}

void run_with_sums(ConversionPass pass, const MatrixView& sums, Device device,
                   const Resources& resources) {
  const auto run_unless_empty = [&](const ConversionPass& part) {
    if (part.rows > 0 && part.columns > 0) run(part, device, resources);
  };
  if (sums.present() && pass.rows > 0) {
    pass.sums.data = WorkspaceLayout::at<float>(resources.workspace, 0);
  }
  pass.sums = {pass.sums.data, pass.tiles_down(), pass.columns};
  const bool is_elementwise = !sums.present() && !pass.bias.present();
  orient(pass, is_elementwise);
  if (is_elementwise && is_one_run(pass)) {
    // Whole tiles, however narrow or ragged the caller's rows are.
    const i64 count = pass.rows * pass.columns;
    run_unless_empty(refolded(pass, 0, count / kTile, kTile));
    run_unless_empty(refolded(pass, count - count % kTile, 1, count % kTile));
  } else {
    run_unless_empty(pass);
  }
  if (sums.present()) run(SumPass{pass.sums, sums}, device, resources);
}

/// Whether the operand is the result, element for element.
bool is_overwritten(const Input& operand, const std::optional<Output>& result) {
  return result && result->data == operand.data && result->tensor == operand.tensor;
}

}  // namespace

size_t workspace_bytes(const Conversion& conversion) {
  return sums_bytes(conversion.x.tensor, conversion.column_sums.has_value());
}

size_t workspace_bytes(const Transposition& transposition) {
  return sums_bytes(transposition.x.tensor, transposition.column_sums.has_value());
}

void convert(const Conversion& conversion, const Resources& resources) {
  const auto& [x, descale, bias, addend, activation, gelu_input, infinity_as_nan, scaling, result,
               transposed, column_sums, pre_activation] = conversion;
  MatrixChecks checks("fp8 conversion", "x", x.tensor, resources.cpu_threads);
  if (gelu_input.has_value() != (activation == Activation::gelu_gradient)) {
    checks.reject("gelu_input goes with GELU's gradient. Pass both or neither, and no other GELU.");
  }
  const i64 rows = x.tensor.tokens(), columns = x.tensor.dim();
  const bool over_x = is_overwritten(x, result);
  const bool over_addend = addend && is_overwritten(*addend, result);

  ConversionPass pass{.rows = rows,
                      .columns = columns,
                      .gelu = activation == Activation::gelu,
                      .infinity_as_nan = infinity_as_nan};
  if (!over_x) pass.x = checks.matrix("x", x, rows, columns);
  if (!over_addend) pass.addend = checks.matrix("addend", addend, rows, columns);
  pass.bias = checks.vector("bias", bias, columns);
  pass.gelu_input = checks.matrix("gelu_input", gelu_input, rows, columns, Types::wide);
  pass.descale = checks.scalar("descale", descale);
  pass.scale = checks.scalar("scale", scaling.scale);
  pass.amax = checks.scalar("amax", scaling.amax);
  pass.result = checks.matrix("out", result, rows, columns);
  pass.transposed = checks.matrix("transposed_out", transposed, columns, rows).transposed();
  pass.pre_activation = checks.matrix("pre_activation", pre_activation, rows, columns, Types::wide);
  const MatrixView sums = checks.vector("column_sums", column_sums, columns);
  if (over_x) pass.x = pass.result;
  if (over_addend) pass.addend = pass.result;
  if (result && transposed) checks.dtype("transposed_out", transposed->tensor, {pass.result.dtype});
  checks.workspace(resources, workspace_bytes(conversion));

  const DType stored = (result ? pass.result : pass.transposed).dtype;
  pass.keeps_codes = is_float8(stored) && stored == x.tensor.dtype && !descale && !bias &&
                     !addend && !scaling.scale && !infinity_as_nan &&
                     activation == Activation::none;
  run_with_sums(pass, sums, x.tensor.device, resources);
}

void transpose(const Transposition& transposition, const Resources& resources) {
  const auto& [x, descale, transposed, column_sums] = transposition;
  MatrixChecks checks("fp8.transpose", "x", x.tensor, resources.cpu_threads);
  const i64 rows = x.tensor.tokens(), columns = x.tensor.dim();
  ConversionPass pass{.rows = rows, .columns = columns, .keeps_codes = true};
  pass.x = checks.matrix("x", x, rows, columns, Types::float8);
  pass.descale = checks.scalar("descale", descale);
  pass.transposed = checks.matrix("out", transposed, columns, rows).transposed();
  checks.dtype("out", transposed.tensor, {x.tensor.dtype});
  const MatrixView sums = checks.vector("column_sums", column_sums, columns);
  if (descale && !column_sums) {
    checks.reject("descale is given, but only the column sums take it. Ask for them, or drop it.");
  }
  checks.workspace(resources, workspace_bytes(transposition));
  run_with_sums(pass, sums, x.tensor.device, resources);
}

}  // namespace foveal::fp8
