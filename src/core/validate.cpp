#include "core/validate.hpp"

#include <cmath>
#include <limits>

#include "core/cache_layout.hpp"
#include "core/extras.hpp"
#include "core/overlap.hpp"
#include "core/problem.hpp"
#include "core/staged_layout.hpp"
#include "core/text.hpp"

namespace foveal {
namespace {

constexpr const TensorChecks& kCheck = kAttentionChecks;

void check_types(const AttentionProblem& problem) {
  kCheck.dtype(
      "q", problem.query,
      {DType::bfloat16, DType::float16, DType::float32, DType::float8_e4m3fn, DType::float8_e5m2});
  kCheck.floating("out", problem.output);
}

void check_shapes(const AttentionProblem& problem) {
  const TensorDesc& query = problem.query;
  const TensorDesc& key = problem.key;
  const TensorDesc& value = problem.value;
  const auto mismatch = [&](const char* what, const char* way_out) {
    kCheck.reject(what, ": q is ", bracketed(query.shape), ", k is ", bracketed(key.shape),
                  " and v is ", bracketed(value.shape), ", read as [batch, heads, tokens, dim]. ",
                  way_out);
  };
  if (value.batch() != key.batch() || (key.batch() != query.batch() && !is_indirect(problem))) {
    mismatch("the batch sizes differ",
             "To share k and v over the batch, expand() them; to choose items, pass cache_index.");
  }
  if (value.heads() != key.heads() || value.tokens() != key.tokens()) {
    mismatch("k and v differ in heads or tokens", "Pass one value for each key.");
  }
  if (channels_of(key) != query.dim() || query.dim() == 0) {
    mismatch("q and k need the same head dim, above 0", "Put the head dim last in both.");
  }
  if (value.dim() == 0) mismatch("v needs a head dim above 0", "Put the head dim last.");
  if (key.heads() == 0 ? query.heads() != 0 : query.heads() % key.heads() != 0) {
    mismatch("q's heads are not a multiple of k's",
             "Pass a multiple. If foveal.attention was given "
             "[batch, tokens, heads, dim], pass x.transpose(1, 2).");
  }
  if (const auto needed = output_like(query, value).shape; problem.output.shape != needed) {
    kCheck.reject("out is ", bracketed(problem.output.shape), " but the result is ",
                  bracketed(needed), ". Pass a tensor of that shape, or leave out unset.");
  }
  kCheck.writable("out", problem.output);
}

void check_options(const AttentionProblem& problem) {
  const double scale = scale_of(problem);
  if (!std::isfinite(scale) || std::abs(scale) * kLog2E > std::numeric_limits<float>::max()) {
    kCheck.reject("scale is ", scale, ", but must be finite and fit float32. ",
                  "Leave it unset for 1 / sqrt(dim).");
  }
  if (problem.cpu_threads < 0) {
    kCheck.reject("cpu_threads is ", problem.cpu_threads,
                  ". Pass a positive count, or 0 for every core.");
  }
  if (problem.whole_heads && !problem.extras.key_lengths && !problem.extras.query_offsets) {
    kCheck.reject("whole_heads is for calls with key_lengths or cu_seqlens. Unset it.");
  }
  if (problem.with_peaks &&
      (problem.extras.sinks || problem.workspace_limit || problem.staged != StagedOperands{})) {
    fail(ErrorCode::unsupported, "attention: peak weights do not go with sinks, workspace_limit ",
         "or quantised operands. Leave those out.");
  }
}

bool same_elements(const TensorDesc& a, const TensorDesc& b) {
  for (size_t axis = 0; axis < 4; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.shape == b.shape && size_of(a.dtype) == size_of(b.dtype);
}

}  // namespace

void validate(const AttentionProblem& problem) {
  kCheck.extent("q", problem.query);
  for (const auto& [name, tensor] : {std::pair{"k", &problem.key}, std::pair{"v", &problem.value},
                                     std::pair{"out", &problem.output}}) {
    kCheck.extent(name, *tensor);
    kCheck.device(name, *tensor, "q", problem.query.device);
  }
  for (const Extra& extra : kExtras) {
    if (const auto& tensor = problem.extras.*extra.tensor) {
      kCheck.extent(extra.name, *tensor);
      kCheck.device(extra.name, *tensor, "q", problem.query.device);
    }
  }
  check_types(problem);
  validate_cache(problem);
  check_shapes(problem);
  check_options(problem);
  validate_features(problem);
  validate_staged(problem);
}

void validate(const AttentionProblem& problem, const AttentionBuffers& buffers,
              size_t workspace_bytes) {
  kCheck.address("out", buffers.output, problem.output.alignment_bytes);
  const auto [batch, heads, queries, dim] = problem.output.shape;
  const TensorDesc statistics = dense_floats(problem.output.device, {1, batch, heads, queries});
  const std::array statistic_buffers{std::tuple{"lse", problem.with_lse, buffers.lse},
                                     std::tuple{"peaks", problem.with_peaks, buffers.peaks}};
  for (const auto& [name, planned, address] : statistic_buffers) {
    if (planned) kCheck.address(name, address, sizeof(float));
    if (planned || address == nullptr) continue;
    kCheck.reject("a buffer for ", name, " was given to a plan made without one. Set with_", name,
                  ".");
  }
  const auto check_apart = [&](std::string_view other, const TensorDesc& tensor, const void* at) {
    for (const auto& [name, planned, address] : statistic_buffers) {
      if (planned && name != other && may_overlap(statistics, address, tensor, at))
        kCheck.reject(name, " shares memory with ", other, ". Give it memory of its own.");
    }
  };
  check_apart("out", problem.output, buffers.output);
  if (problem.with_lse) check_apart("lse", statistics, buffers.lse);
  if (workspace_bytes > 0) kCheck.address("the workspace", buffers.workspace, kMaxAlignmentBytes);

  const auto check_input = [&](const char* name, const TensorDesc& tensor, const void* address,
                               bool may_be_output) {
    if (tensor.empty()) return;
    kCheck.address(name, address, tensor.alignment_bytes);
    check_apart(name, tensor, address);
    if (may_be_output && address == buffers.output && same_elements(tensor, problem.output)) return;
    if (may_overlap(tensor, address, problem.output, buffers.output)) {
      kCheck.reject(
          "out shares memory with ", name, ", which would be overwritten while it is read. ",
          "Pass q itself (if k and v lie elsewhere), a separate tensor, or leave out unset.");
    }
  };
  for (const OperandField& field : kOperandFields) {
    const auto& staged = problem.staged.*field.staged;
    check_input(field.name, staged ? staged->words : problem.*field.tensor, buffers.*field.address,
                field.operand == Operand::query && !staged);
  }
  for (const Extra& extra : kExtras) {
    const void* address = buffers.extras.*extra.address;
    if (const auto& tensor = problem.extras.*extra.tensor) {
      check_input(extra.name, *tensor, address, false);
    } else if (address != nullptr) {
      kCheck.reject(extra.name,
                    " was given to a plan made without it. Describe it in the problem.");
    }
  }
}

}  // namespace foveal
