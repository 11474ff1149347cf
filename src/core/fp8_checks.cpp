#include "core/fp8_checks.hpp"

#include "core/problem.hpp"

namespace foveal::fp8 {
namespace {

MatrixView matrix_of(const TensorDesc& tensor, const ElementView& view) {
  return {tensor.empty() ? nullptr : view.data, view.stride_bytes[2], view.stride_bytes[3],
          view.dtype};
}

}  // namespace

MatrixChecks::MatrixChecks(const char* operation, const char* leader_name, const TensorDesc& leader,
                           int cpu_threads)
    : CallChecks(operation, leader_name, leader.device, cpu_threads), leader_tensor_(leader) {
  if (leader.batch() != 1 || leader.heads() != 1) {
    reject(leader_name, " is ", short_shape(leader.shape), ". View it as a matrix.");
  }
}

MatrixView MatrixChecks::matrix(const char* name, const Input& operand, i64 rows, i64 columns,
                                Types types) {
  fit(name, operand.tensor, rows, columns, types);
  return matrix_of(operand.tensor, read(name, operand));
}

MatrixView MatrixChecks::matrix(const char* name, const Output& result, i64 rows, i64 columns,
                                Types types) {
  fit(name, result.tensor, rows, columns, types);
  return matrix_of(result.tensor, write(name, result));
}

void MatrixChecks::workspace(const Resources& resources, size_t bytes) const {
  if (bytes > 0 && resources.workspace == nullptr) {
    reject("there is no workspace. Pass one of ", bytes, " bytes, as workspace_bytes() says.");
  }
}

void MatrixChecks::fit(const char* name, const TensorDesc& tensor, i64 rows, i64 columns,
                       Types types) const {
  using enum DType;
  if (types == Types::floating) {
    dtype(name, tensor, {bfloat16, float16, float32, float8_e4m3fn, float8_e5m2});
  }
  if (types == Types::wide) floating(name, tensor);
  if (types == Types::float8) dtype(name, tensor, {float8_e4m3fn, float8_e5m2});
  if (types == Types::float32) dtype(name, tensor, {float32});
  if (types == Types::boolean) dtype(name, tensor, {boolean});

  const std::array<int64_t, 4> wanted{1, 1, rows, columns};
  if (tensor.shape == wanted) return;
  reject(name, " is ", short_shape(tensor.shape), ", and ", leader_, " is ",
         short_shape(leader_tensor_.shape), ". Pass ", name, " as ", short_shape(wanted), ".");
}

}  // namespace foveal::fp8
