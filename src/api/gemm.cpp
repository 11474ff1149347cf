#include "foveal/gemm.hpp"

#include <algorithm>

#include "core/fp8_checks.hpp"
#include "core/problem.hpp"
#include "core/workspace.hpp"
#include "cpu/product.hpp"
#include "cuda/ops/product.hpp"

namespace foveal::fp8 {
namespace {

void check_options(const Gemm& call, const MatrixChecks& checks) {
  const DType a = call.a.tensor.dtype, b = call.b.tensor.dtype;
  if (a != b && !(is_float8(a) && is_float8(b))) {
    checks.reject("a is ", name_of(a), " but b is ", name_of(b),
                  ". Convert them to one type, or both to FP8.");
  }
  if (!is_float8(a) && (call.a_descale || call.b_descale)) {
    checks.reject(call.a_descale ? "a_descale" : "b_descale", " is given, but a and b are ",
                  name_of(a), ". Drop it, or pass FP8 factors.");
  }
  if (call.gelu_input.has_value() != (call.activation == Activation::gelu_gradient)) {
    checks.reject("gelu_input goes with GELU's gradient. Pass both or neither, and no other GELU.");
  }
  if (call.accumulate && is_float8(call.result.tensor.dtype)) {
    checks.reject("accumulate is set, but out is ", name_of(call.result.tensor.dtype),
                  ", whose old scale is unknown. Accumulate in 16 or 32 bits.");
  }
}

/// Everything that a later step could refuse, so that no result is written before a refusal.
MatrixChecks checked(const Gemm& call, int cpu_threads) {
  MatrixChecks checks("gemm", "a", call.a.tensor, cpu_threads);
  const i64 rows = rows_of(call.a.tensor), k = columns_of(call.a.tensor);
  const i64 columns = columns_of(call.b.tensor);
  checks.matrix("a", call.a, rows, k);
  checks.matrix("b", call.b, k, columns);
  checks.extent("b's transpose", transposed(call.b).tensor);
  checks.scalar("a_descale", call.a_descale);
  checks.scalar("b_descale", call.b_descale);
  checks.vector("bias", call.bias, columns);
  checks.matrix("gelu_input", call.gelu_input, rows, columns, Types::wide);
  checks.scalar("scale", call.scaling.scale);
  checks.scalar("amax", call.scaling.amax);
  checks.matrix("out", call.result, rows, columns);
  checks.matrix("pre_activation", call.pre_activation, rows, columns, Types::wide);
  checks.vector("column_sums", call.column_sums, columns);
  checks.vector("a_sums", call.a_sums, rows);
  check_options(call, checks);
  return checks;
}

/// The product, then a conversion for whatever it leaves undone, then one that sums a.
class Steps {
 public:
  explicit Steps(const Gemm& call) : call_(call), device_(call.a.tensor.device) {
    const int64_t rows = rows_of(call.result.tensor), columns = columns_of(call.result.tensor);
    const int64_t pitch = round_up(columns, kProductPadding);
    bare_ = pitched_matrix(DType::float32, device_, rows, columns, pitch);
    if (!bare_.empty()) plan_ = on_cpu() ? cpu::plan_product(call) : cuda::plan_product(call);

    product_scratch_ = layout_.reserve_for<std::byte>(plan_.workspace_bytes);
    size_t conversion_bytes = call.a_sums ? fp8::workspace_bytes(sums_of_a()) : 0;
    if (!plan_.finishes) {
      bare_data_ = layout_.reserve_for<float>(rows * pitch);
      conversion_bytes = std::max(conversion_bytes, fp8::workspace_bytes(epilogue(nullptr, {})));
    }
    conversion_scratch_ = layout_.reserve_for<std::byte>(conversion_bytes);
  }

  [[nodiscard]] size_t workspace_bytes() const { return layout_.bytes(); }

  void run(const Resources& resources) const {
    const auto with = [&](WorkspaceLayout::Part<std::byte> scratch) {
      return Resources{resources.cpu_threads, resources.stream, scratch.in(resources.workspace)};
    };
    const Output to =
        plan_.finishes ? call_.result : Output{bare_, bare_data_.in(resources.workspace)};
    std::optional<Input> descale;
    if (!bare_.empty() && on_cpu()) cpu::multiply(call_, to, with(product_scratch_));
    if (!bare_.empty() && !on_cpu()) descale = cuda::multiply(call_, to, with(product_scratch_));
    if (!plan_.finishes) convert(epilogue(to.data, descale), with(conversion_scratch_));
    if (call_.a_sums) convert(sums_of_a(), with(conversion_scratch_));
  }

 private:
  [[nodiscard]] bool on_cpu() const { return device_.kind == DeviceKind::cpu; }

  [[nodiscard]] Conversion epilogue(const void* product,
                                    const std::optional<Input>& descale) const {
    const Input old{call_.result.tensor, call_.result.data};
    return {.x = {bare_, product},
            .descale = descale,
            .bias = call_.bias,
            .addend = call_.accumulate ? std::optional(old) : std::nullopt,
            .activation = call_.activation,
            .gelu_input = call_.gelu_input,
            .scaling = call_.scaling,
            .result = call_.result,
            .column_sums = call_.column_sums,
            .pre_activation = call_.pre_activation};
  }

  [[nodiscard]] Conversion sums_of_a() const {
    return {.x = transposed(call_.a), .descale = call_.a_descale, .column_sums = call_.a_sums};
  }

  const Gemm& call_;
  Device device_;
  TensorDesc bare_;
  ProductPlan plan_;
  WorkspaceLayout layout_;
  WorkspaceLayout::Part<std::byte> product_scratch_, conversion_scratch_;
  WorkspaceLayout::Part<float> bare_data_;
};

}  // namespace

size_t workspace_bytes(const Gemm& call) {
  checked(call, 0);
  return Steps(call).workspace_bytes();
}

void gemm(const Gemm& call, const Resources& resources) {
  MatrixChecks checks = checked(call, resources.cpu_threads);
  const Steps steps(call);
  checks.workspace(resources, steps.workspace_bytes());
  const auto bytes = static_cast<int64_t>(steps.workspace_bytes());
  TensorDesc used = pitched_matrix(DType::int8, call.a.tensor.device, 1, bytes, bytes);
  used.alignment_bytes = 1;
  checks.write("workspace", {used, resources.workspace});
  steps.run(resources);
}

}  // namespace foveal::fp8
