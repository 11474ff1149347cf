// No plan for a smaller shape needs more than workspace_bound(), on the CPU or on a GPU.
#include <gtest/gtest.h>

#include <functional>
#include <set>

#include "core/problem.hpp"
#include "core/text.hpp"
#include "cuda/runtime/program.hpp"
#include "foveal/staging.hpp"
#include "problems.hpp"
#include "stand_in_driver.hpp"

// These take the place of program.cpp, so that the plans are the real ones but compile nothing.
namespace foveal::cuda {

void compile_together(const std::vector<Program>& /*programs*/) {}

Function::Function(const Program& /*program*/, const char* /*entry*/, int /*device_index*/,
                   int threads, size_t shared_bytes)
    : threads_(threads), shared_bytes_(shared_bytes), may_overlap_(false) {}

void Function::launch_untyped(unsigned /*blocks*/, const void* /*parameters*/,
                              LaunchQueue& /*queue*/) const {
  ADD_FAILURE() << "planning launched a kernel";
}

}  // namespace foveal::cuda

namespace foveal {
namespace {

struct Extents {
  int64_t batch, queries, keys;

  [[nodiscard]] bool covers(const Extents& other) const {
    return other.batch <= batch && other.queries <= queries && other.keys <= keys;
  }
};

/// On both sides of where the planner changes kernels, tiles, spans, splits or number formats.
std::vector<Extents> all_extents() {
  std::vector<Extents> all;
  for (const int64_t batch : {0, 1, 2, 9}) {
    for (const int64_t queries : {0, 1, 4, 16, 17, 130, 1100, 5000}) {
      for (const int64_t keys : {0, 1, 100, 1023, 1024, 8192, 8200, 32768, 32769})
        all.push_back({batch, queries, keys});
    }
  }
  return all;
}

/// Makes a problem of any extents.
struct Builder {
  Device device;
  Extents extents;
  AttentionProblem problem;

  [[nodiscard]] TensorDesc tensor(std::array<int64_t, 4> shape, DType dtype) const {
    return contiguous(shape, dtype, device);
  }
  [[nodiscard]] TensorDesc integers(int64_t count) const {
    return tensor({1, 1, 1, count}, DType::int32);
  }
  [[nodiscard]] TensorDesc scores(int64_t batch, int64_t heads, DType dtype) const {
    return tensor({batch, heads, extents.queries, extents.keys}, dtype);
  }

  void shape(int64_t heads, int64_t key_heads, int64_t dim, DType dtype = DType::bfloat16) {
    problem.query = tensor({extents.batch, heads, extents.queries, dim}, dtype);
    problem.key = problem.value = tensor({extents.batch, key_heads, extents.keys, dim}, dtype);
    problem.output = output_like(problem.query, problem.value);
  }
  void window(int64_t left) {
    problem.causal = true;
    problem.window_left = left;
    problem.diagonal.anchor = Anchor::bottom_right;
  }
  void pack() {
    problem.query.shape[0] = problem.key.shape[0] = problem.value.shape[0] =
        problem.output.shape[0] = 1;
    problem.extras.query_offsets = problem.extras.key_offsets = integers(extents.batch + 1);
  }
};

struct Family {
  const char* name;
  std::function<void(Builder&)> build;
  bool has_backward = true;
};

std::vector<Family> families() {
  return {
      {"plain", [](Builder& b) { b.shape(8, 8, 128); }},
      {"narrow groups", [](Builder& b) { b.shape(16, 2, 64, DType::float16); }},
      {"wide", [](Builder& b) { b.shape(2, 1, 256); }},
      {"float32", [](Builder& b) { b.shape(3, 3, 40, DType::float32); }},
      {"FP8, with a scale for each sequence",
       [](Builder& b) {
         b.shape(4, 4, 128, DType::float8_e4m3fn);
         b.problem.extras.query_scale = b.tensor({1, 1, b.extents.batch, 1}, DType::float32);
       }},
      {"dropout in a window",
       [](Builder& b) {
         b.shape(8, 2, 128);
         b.window(1000);
         b.problem.dropout = 0.1;
         b.problem.extras.dropout_state = b.tensor({1, 1, 1, 2}, DType::int64);
       }},
      {"boolean mask and sinks",
       [](Builder& b) {
         b.shape(4, 2, 128);
         b.problem.extras.mask = b.scores(b.extents.batch, 1, DType::boolean);
         b.problem.extras.sinks = b.tensor({1, 1, b.extents.batch, 4}, DType::float32);
       }},
      {"bias",
       [](Builder& b) {
         b.shape(4, 4, 128);
         b.problem.extras.bias = b.scores(1, 4, DType::bfloat16);
         b.problem.unsplit_keys = true;  // The decode kernels' room would hide the others'.
       }},
      {"packed",
       [](Builder& b) {
         b.shape(8, 2, 128);
         b.pack();
         b.window(300);
       }},
      {"paged codes",
       [](Builder& b) {
         constexpr int64_t kPageKeys = 64;
         b.shape(32, 8, 128);
         b.problem.key = b.problem.value = b.tensor({5000, 8, kPageKeys, 128}, DType::int8);
         auto& extras = b.problem.extras;
         extras.key_coefficients = extras.value_coefficients =
             b.tensor({5000, 8, kPageKeys, 2}, DType::float16);
         extras.page_table =
             b.tensor({1, 1, b.extents.batch, ceil_div(b.extents.keys, kPageKeys)}, DType::int32);
         extras.key_lengths = b.integers(b.extents.batch);
       },
       false},
      {"staged keys in a window",
       [](Builder& b) {
         b.shape(4, 4, 128);
         b.window(1000);
         if (b.problem.precision != Precision::exact)
           b.problem.staged.key = StagingPlan({.tensor = b.problem.key}).result();
       },
       false},
  };
}

BackwardProblem with_every_gradient(const AttentionProblem& forward) {
  BackwardProblem problem = backward_of(forward);
  for (TensorDesc* gradient :
       {&problem.query_gradient, &problem.key_gradient, &problem.value_gradient})
    gradient->dtype = forward.output.dtype;
  if (is_float8(forward.query.dtype)) problem.output_gradient.dtype = DType::float8_e5m2;
  const auto gradient_of = [](const std::optional<TensorDesc>& term) {
    return term ? std::optional(dense_floats(term->device, term->shape)) : std::nullopt;
  };
  problem.optional.bias = gradient_of(forward.extras.bias);
  problem.optional.sinks = gradient_of(forward.extras.sinks);
  problem.deterministic = forward.extras.sinks.has_value();
  return problem;
}

class WorkspaceBound : public testing::TestWithParam<Device> {
 protected:
  static AttentionProblem problem_in(const Family& family, Extents extents, Precision precision) {
    Builder builder{GetParam(), extents, {.precision = precision, .cpu_threads = 6}};
    family.build(builder);
    return builder.problem;
  }

  /// Holds every shape's plan against the bound of every shape that covers it.
  template <class Plan, class Make>
  void check(const Family& family, const Make& make) {
    const std::vector<Extents> extents = all_extents();
    for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
      std::vector<size_t> needs, bounds;
      for (const Extents& each : extents) {
        const auto problem = make(problem_in(family, each, precision));
        const Plan plan(problem);
        kernels_.emplace(plan.kernel());
        needs.push_back(plan.workspace_bytes());
        bounds.push_back(workspace_bound(problem));
      }
      stand_in::take_calls();
      for (size_t large = 0; large < extents.size(); ++large) {
        for (size_t small = 0; small <= large; ++small) {
          if (!extents[large].covers(extents[small])) continue;
          outgrown_ += needs[small] > needs[large];
          if (needs[small] <= bounds[large]) continue;
          const auto [l, s] = std::pair(extents[large], extents[small]);
          FAIL() << concat(family.name, " at ", name_of(precision), ": ",
                           join(std::array{s.batch, s.queries, s.keys}), " needs ", needs[small],
                           ", but the bound for ", join(std::array{l.batch, l.queries, l.keys}),
                           " is ", bounds[large]);
        }
      }
    }
  }

  std::set<std::string> kernels_;
  int outgrown_ = 0;  ///< How often a smaller shape needed more than a larger one.
};

TEST_P(WorkspaceBound, CoversEverySmallerForwardPass) {
  for (const Family& family : families()) check<AttentionPlan>(family, std::identity());
  EXPECT_GE(kernels_.size(), 2U);
  EXPECT_GT(outgrown_, 0);
}

TEST_P(WorkspaceBound, CoversEverySmallerBackwardPass) {
  for (const Family& family : families()) {
    if (family.has_backward) check<BackwardPlan>(family, with_every_gradient);
  }
  EXPECT_GT(outgrown_, 0);
}

TEST_P(WorkspaceBound, IsNearWhatALargeCallNeeds) {
  const AttentionProblem problem =
      problem_in(families().front(), {4, 32768, 32768}, Precision::fast);
  constexpr size_t kCpuWaveBytes = size_t{64} << 20;
  EXPECT_LE(workspace_bound(problem), 2 * AttentionPlan(problem).workspace_bytes() + kCpuWaveBytes);
}

TEST_P(WorkspaceBound, KeepsToTheLimitAndRefusesWhatAPlanWould) {
  AttentionProblem problem = problem_in(families().front(), {8, 8192, 8192}, Precision::fast);
  problem.workspace_limit = workspace_bound(problem) / 4;
  EXPECT_EQ(workspace_bound(problem), problem.workspace_limit);
  problem.kernel = "none";
  EXPECT_PRED_FORMAT2(
      testing::IsSubstring, "there is no kernel",
      message_of(ErrorCode::invalid_argument, [&] { return workspace_bound(problem); }));
}

std::string name_of_device(const testing::TestParamInfo<Device>& info) {
  return std::array{"cpu", "ampere", "hopper"}.at(info.index);
}

INSTANTIATE_TEST_SUITE_P(, WorkspaceBound,
                         testing::Values(Device{}, Device{DeviceKind::cuda, 0},
                                         Device{DeviceKind::cuda, 1}),
                         name_of_device);

}  // namespace
}  // namespace foveal
