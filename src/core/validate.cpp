#include "core/validate.hpp"

#include <cmath>
#include <limits>

#include "core/overlap.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace foveal {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, "attention: ", parts...);
}

void check_extent(const char* name, const TensorDesc& tensor) {
  // Leaves room to multiply any count or offset by an element size, or by a tile's padding.
  constexpr double kMaxElements = 0x1p48;
  double elements = 1;
  double span = 0;
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] < 0 || tensor.strides[axis] < 0) {
      reject(name, " has shape ", bracketed(tensor.shape), " and strides ",
             bracketed(tensor.strides), ", but neither may be negative. Pass a contiguous copy.");
    }
    const auto size = static_cast<double>(larger<int64_t>(tensor.shape[axis], 1));
    elements *= size;
    span += (size - 1) * static_cast<double>(tensor.strides[axis]);
  }
  if (tensor.tokens() > kMaxTokens || elements > kMaxElements || span > kMaxElements) {
    reject(name, " is ", describe(tensor), ", beyond the limits of ", kMaxTokens,
           " tokens and 2^48 elements. Split the call.");
  }
  if (tensor.alignment_bytes < size_of(tensor.dtype)) {
    reject(name, " starts in the middle of a ", name_of(tensor.dtype), " element. Pass a copy.");
  }
}

void check_like_query(const char* name, const TensorDesc& tensor, const TensorDesc& query) {
  if (tensor.device != query.device) {
    reject("q is on ", name_of(query.device), " but ", name, " is on ", name_of(tensor.device),
           ". Move them to one device.");
  }
  if (tensor.dtype != query.dtype) {
    reject("q is ", name_of(query.dtype), " but ", name, " is ", name_of(tensor.dtype),
           ". Convert them to one type.");
  }
}

void check_shapes(const AttentionProblem& problem) {
  const TensorDesc& query = problem.query;
  const TensorDesc& key = problem.key;
  const TensorDesc& value = problem.value;
  const auto mismatch = [&](const char* what, const char* way_out) {
    reject(what, ": q is ", bracketed(query.shape), ", k is ", bracketed(key.shape), " and v is ",
           bracketed(value.shape), ", read as [batch, heads, tokens, dim]. ", way_out);
  };
  if (key.batch() != query.batch() || value.batch() != query.batch()) {
    mismatch("the batch sizes differ", "To share k and v over the batch, expand() them.");
  }
  if (value.heads() != key.heads() || value.tokens() != key.tokens()) {
    mismatch("k and v differ in heads or tokens", "Pass one value for each key.");
  }
  if (key.dim() != query.dim() || query.dim() == 0) {
    mismatch("q and k need the same head dim, above 0", "Put the head dim last in both.");
  }
  if (key.heads() == 0 ? query.heads() != 0 : query.heads() % key.heads() != 0) {
    mismatch("q's heads are not a multiple of k's",
             "If the tensors are [batch, tokens, heads, dim], pass x.transpose(1, 2).");
  }
  if (const auto needed = output_like(query, value).shape; problem.output.shape != needed) {
    reject("out is ", bracketed(problem.output.shape), " but the result is ", bracketed(needed),
           ". Pass a tensor of that shape, or leave out unset.");
  }
  if (may_overlap_itself(problem.output)) {
    reject("elements of out share memory (shape ", bracketed(problem.output.shape), ", strides ",
           bracketed(problem.output.strides), "). Pass a tensor that is not expanded.");
  }
}

void check_options(const AttentionProblem& problem) {
  if (problem.causal == Causal::square && problem.query.tokens() != problem.key.tokens()) {
    reject("causal=True is ambiguous for ", problem.query.tokens(), " queries and ",
           problem.key.tokens(),
           " keys. Pass causal=\"top_left\" (the first query sees the first key alone, as in "
           "PyTorch) or causal=\"bottom_right\" (the last query sees every key, as with a cache).");
  }
  const double scale = scale_of(problem);
  if (!std::isfinite(scale) || std::abs(scale) * kLog2E > std::numeric_limits<float>::max()) {
    reject("scale is ", scale, ", but must be finite and fit float32. ",
           "Leave it unset for 1 / sqrt(dim).");
  }
  if (problem.cpu_threads < 0) {
    reject("cpu_threads is ", problem.cpu_threads, ". Pass a positive count, or 0 for every core.");
  }
}

void check_address(const char* name, const void* address, int alignment_bytes) {
  if (address == nullptr) reject(name, " has no memory. Pass an allocated tensor.");
  if (alignment_of(address) < smaller(alignment_bytes, kMaxAlignmentBytes)) {
    reject(name, " is aligned to ", alignment_of(address), " bytes, but the plan expects ",
           alignment_bytes, ". Align it, or plan with its true alignment.");
  }
}

bool same_elements(const TensorDesc& a, const TensorDesc& b) {
  for (size_t axis = 0; axis < 4; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.shape == b.shape;
}

}  // namespace

void validate(const AttentionProblem& problem) {
  check_extent("q", problem.query);
  for (const auto& [name, tensor] : {std::pair{"k", &problem.key}, std::pair{"v", &problem.value},
                                     std::pair{"out", &problem.output}}) {
    check_extent(name, *tensor);
    check_like_query(name, *tensor, problem.query);
  }
  check_shapes(problem);
  check_options(problem);
}

void validate(const AttentionProblem& problem, const AttentionBuffers& buffers,
              size_t workspace_bytes) {
  check_address("out", buffers.output, problem.output.alignment_bytes);
  if (problem.with_lse) check_address("lse", buffers.lse, sizeof(float));
  if (!problem.with_lse && buffers.lse != nullptr) {
    reject("an lse buffer was given to a plan made without one. Set with_lse.");
  }
  if (workspace_bytes > 0) check_address("the workspace", buffers.workspace, kMaxAlignmentBytes);

  const auto check_input = [&](const char* name, const TensorDesc& tensor, const void* address,
                               bool may_be_output) {
    if (tensor.empty()) return;
    check_address(name, address, tensor.alignment_bytes);
    if (may_be_output && address == buffers.output && same_elements(tensor, problem.output)) return;
    if (may_overlap(tensor, address, problem.output, buffers.output)) {
      reject("out shares memory with ", name, ", which would be overwritten while it is read. ",
             "Pass q itself (if k and v lie elsewhere), a separate tensor, or leave out unset.");
    }
  };
  check_input("q", problem.query, buffers.query, true);
  check_input("k", problem.key, buffers.key, false);
  check_input("v", problem.value, buffers.value, false);
}

}  // namespace foveal
