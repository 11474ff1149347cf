#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// A promise about error, from the strictest to the loosest. Any kernel that keeps it may run.
enum class Precision { exact, balanced, fast };

[[nodiscard]] std::string_view name_of(Precision precision);

enum class Anchor {
  either,        ///< Refused where the two below may differ.
  top_left,      ///< The first query is level with the first key.
  bottom_right,  ///< The last query of each sequence is level with its last key.
};

/// The line from which a causal mask, a window and ALiBi are measured.
struct Diagonal {
  Anchor anchor = Anchor::either;
  int64_t offset = 0;  ///< With top_left only: query i is level with key i + offset.

  bool operator==(const Diagonal&) const = default;
};

/// The optional tensors of a call: their descriptions in a problem, their addresses in its buffers.
template <class T>
struct AttentionExtras {
  /// Both broadcast to [batch, heads, queries, keys]. A mask is boolean (true keeps) or added.
  T mask{}, bias{};
  /// What summarize_mask() in foveal/mask.hpp made of `mask`. It saves reading the mask again.
  T mask_summary{};
  /// int32 or int64 [sequences]: the keys in use, from the start of each sequence.
  T key_lengths{};
  /// int32 or int64 [sequences + 1]: where each of the sequences packed into a batch of 1 starts.
  /// The keys share the queries' offsets unless they have their own.
  T query_offsets{}, key_offsets{};
  /// These broadcast to [sequences, heads]. A sink is a score with no value.
  T alibi_slopes{}, sinks{};
  /// Of FP8 inputs: the true value is the stored one times this. [sequences, the input's heads]
  T query_scale{}, key_scale{}, value_scale{};
  /// int64 [2]: the seed and the offset, which with the probability decide what dropout drops.
  T dropout_state{};

  // The rest is for caches, and has no backward pass. With any of the first three, query_offsets
  // alone says nothing of the keys.

  /// int32 or int64 [sequences]: the keys that come before each sequence's first.
  T key_starts{};
  /// int32 or int64 [sequences]: the row of page_table that each sequence reads, or without one the
  /// batch item of k and v.
  T cache_index{};
  /// int32 or int64 [rows, columns]. With it, k and v are [pages, heads, page size, dim], and key j
  /// of a row lies in the page that column j / page size names.
  T page_table{};
  /// float16 or bfloat16, as k and v but with a scale and a shift for each group of channels in the
  /// last axis. A channel is its code times the scale, plus the shift.
  T key_coefficients{}, value_coefficients{};

  bool operator==(const AttentionExtras&) const = default;
};

/// What a StagingPlan, of foveal/staging.hpp, made of q, k or v.
struct StagedOperand {
  std::string layout;  ///< The family of kernels that can read it.
  /// int32 [batch, heads, 1, words]. A head is complete in itself, so the first two axes may be
  /// sliced and expanded.
  TensorDesc words;
  bool masked = false;  ///< Whether it lacks keys, which the call's mask must then hide.

  bool operator==(const StagedOperand&) const = default;
};

/// In place of a problem's tensors, which then give only the shape, the type and the device. Their
/// addresses are those of the words.
struct StagedOperands {
  std::optional<StagedOperand> query, key, value;

  bool operator==(const StagedOperands&) const = default;
};

/// All that decides how an attention call runs. It holds no addresses, so its plan can be reused.
struct AttentionProblem {
  /// k and v are of q's type, or hold codes: FP8, int8, or int32 with eight unsigned 4-bit codes in
  /// each element, the first in the lowest bits.
  TensorDesc query, key, value, output;
  Precision precision = Precision::exact;
  AttentionExtras<std::optional<TensorDesc>> extras;
  StagedOperands staged;

  Diagonal diagonal;
  bool causal = false;  ///< Hides the keys past the diagonal.
  /// The keys that a query sees before and after the diagonal; all of them if absent.
  std::optional<int64_t> window_left, window_right;
  std::array<int64_t, 2> mask_block{1, 1};  ///< The queries and keys that one mask element covers.

  std::optional<double> scale;  ///< 1 / sqrt(dim) if absent.
  bool bias_before_scale = false;
  std::optional<double> softcap;  ///< Scaled scores become softcap * tanh(score / softcap).
  /// The chance that a weight is dropped after the softmax. Above 0 it needs dropout_state.
  double dropout = 0;

  bool with_lse = false;
  /// Whether it only serves to merge parts. It may then share the rounding of `fast`'s weights,
  /// which cancels in the merged output, and makes that kernel faster.
  bool lse_only_merged = false;
  /// Whether to return each row's largest weight, before dropout. Scores are then never rounded
  /// to INT8: only FP8 inputs run in 8 bits, as they are. Not with sinks or a workspace limit.
  bool with_peaks = false;
  bool with_backward = false;  ///< Whether to choose the kernel by the time of both passes.
  std::string kernel;          ///< Forces a kernel by name; empty leaves the choice to the planner.
  /// With lengths or offsets: a thread of a CPU, or a block of a persistent grid, takes each head
  /// of a sequence whole. The results are the same, and come no sooner.
  bool whole_heads = false;
  /// Whether each query must meet its keys in one run, which rules out the decode kernels.
  bool unsplit_keys = false;
  int cpu_threads = 0;  ///< 0 takes every core.
  /// The most that workspace_bytes() may be. A call that would need more runs a few batch items or
  /// K/V heads at a time, with the same results. Not with dropout or a backward pass.
  std::optional<size_t> workspace_limit;

  bool operator==(const AttentionProblem&) const = default;
};

/// A dense output whose heads and tokens are nested as the query's are. Its type is the query's, or
/// bfloat16 for FP8.
[[nodiscard]] TensorDesc output_like(const TensorDesc& query, const TensorDesc& value);

/// The addresses of one call, all on the problem's device.
struct AttentionBuffers {
  const void* query = nullptr;
  const void* key = nullptr;
  const void* value = nullptr;
  void* output = nullptr;     ///< May be the query itself; may overlap nothing else.
  float* lse = nullptr;       ///< Contiguous [batch, heads, queries], if the problem asks for it.
  void* workspace = nullptr;  ///< workspace_bytes() of scratch, aligned to kMaxAlignmentBytes.
  AttentionExtras<const void*> extras;
  float* peaks = nullptr;  ///< As `lse`. A row with no key has 0.
};

/// A chosen, compiled kernel for one problem. Cheap to copy, and safe to run from many threads.
class AttentionPlan {
 public:
  /// Validates the problem, chooses a kernel and compiles it, or finds that done in a cache.
  explicit AttentionPlan(const AttentionProblem& problem);

  [[nodiscard]] const AttentionProblem& problem() const;
  [[nodiscard]] std::string_view kernel() const;
  [[nodiscard]] size_t workspace_bytes() const;

  /// Does not allocate, compile or synchronise. `stream` is a cudaStream_t, unused on a CPU.
  /// With FOVEAL_CHECK=1 it does wait for a GPU, to check the lengths and offsets held there.
  void run(const AttentionBuffers& buffers, void* stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// At least the workspace_bytes() of `largest`, and of every problem that differs from it only by
/// having fewer batch items, sequences, queries or keys. Strides and alignments may differ too, but
/// an axis along which a mask or a bias broadcasts must still do so. Compiles nothing.
[[nodiscard]] size_t workspace_bound(const AttentionProblem& largest);

struct KernelVerdict {
  std::string kernel;
  Precision precision = Precision::exact;  ///< The strictest promise that the kernel keeps.
  std::string reason;                      ///< Why it would not run; empty for the chosen one.
};

struct Explanation {
  std::optional<KernelVerdict> chosen;
  std::vector<KernelVerdict> others;
};

/// The kernel that would run a valid problem, and why each other would not. Compiles nothing.
[[nodiscard]] Explanation explain(const AttentionProblem& problem);

}  // namespace foveal
