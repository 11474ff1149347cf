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

enum class Causal {
  none,
  top_left,      ///< The first query sees the first key alone.
  bottom_right,  ///< The last query sees every key.
  square,        ///< Either of the two; refused where they differ.
};

/// All that decides how an attention call runs. It holds no addresses, so its plan can be reused.
struct AttentionProblem {
  TensorDesc query, key, value, output;
  Precision precision = Precision::exact;
  Causal causal = Causal::none;
  std::optional<double> scale;  ///< 1 / sqrt(dim) if absent.
  bool with_lse = false;
  std::string kernel;   ///< Forces a kernel by name; empty leaves the choice to the planner.
  int cpu_threads = 0;  ///< 0 takes every core.

  bool operator==(const AttentionProblem&) const = default;
};

/// A dense output whose heads and tokens are nested as the query's are.
[[nodiscard]] TensorDesc output_like(const TensorDesc& query, const TensorDesc& value);

/// The addresses of one call, all on the problem's device.
struct AttentionBuffers {
  const void* query = nullptr;
  const void* key = nullptr;
  const void* value = nullptr;
  void* output = nullptr;     ///< May be the query itself; may overlap nothing else.
  float* lse = nullptr;       ///< Contiguous [batch, heads, queries], if the problem asks for it.
  void* workspace = nullptr;  ///< workspace_bytes() of scratch, aligned to kMaxAlignmentBytes.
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
  void run(const AttentionBuffers& buffers, void* stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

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
