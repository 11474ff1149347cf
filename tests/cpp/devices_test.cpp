// A call runs on its tensors' GPU whichever is current, and leaves the thread's contexts alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <functional>
#include <thread>

#include "core/text.hpp"
#include "foveal/merge.hpp"
#include "problems.hpp"
#include "with_nvrtc.hpp"

namespace foveal {
namespace {

using stand_in::Call;
using stand_in::Context;
using stand_in::context_stack;
using stand_in::primary_context;
using stand_in::Stream;
using testing::IsSubstring;

constexpr int kAmpere = 0;
constexpr int kHopper = 1;
constexpr int kOtherHopper = 2;
constexpr int kTokens = 256;

class Memory {
 public:
  void* zeros(size_t bytes) { return blocks_.emplace_back(bytes).data(); }
  void* zeros(const TensorDesc& tensor) {
    return zeros(tensor.batch() * tensor.strides[0] * size_of(tensor.dtype));
  }

 private:
  std::deque<std::vector<std::byte>> blocks_;
};

TensorDesc on(int device, std::array<int64_t, 4> shape, DType dtype = DType::bfloat16) {
  return contiguous(shape, dtype, {DeviceKind::cuda, device});
}

AttentionProblem problem_on(int device, const char* kernel = "") {
  AttentionProblem problem = problem_of(on(device, {1, 2, kTokens, 64}), kTokens, Precision::fast);
  problem.kernel = kernel;
  return problem;
}

void attend(const AttentionProblem& problem, Stream* stream,
            const AttentionExtras<const void*>& extras = {}) {
  const AttentionPlan plan(problem);
  Memory memory;
  plan.run({.query = memory.zeros(problem.query),
            .key = memory.zeros(problem.key),
            .value = memory.zeros(problem.value),
            .output = memory.zeros(problem.output),
            .workspace = memory.zeros(plan.workspace_bytes()),
            .extras = extras},
           stream);
}

void attend_with_mask(int device, Stream* stream) {
  AttentionProblem problem = problem_on(device);
  const TensorDesc mask = on(device, {1, 1, kTokens, kTokens}, DType::boolean);
  problem.extras.mask = mask;
  Memory memory;
  attend(problem, stream, {.mask = memory.zeros(mask)});
}

void attend_with_length(int device, Stream* stream, int32_t length) {
  AttentionProblem problem = problem_on(device);
  TensorDesc lengths = on(device, {1, 1, 1, 1}, DType::int32);
  lengths.alignment_bytes = alignof(int32_t);
  problem.extras.key_lengths = lengths;
  attend(problem, stream, {.key_lengths = &length});
}

void merge_two(int device, Stream* stream) {
  const TensorDesc output = on(device, {1, 2, kTokens, 64});
  const TensorDesc lse = on(device, {1, 1, 2, kTokens}, DType::float32);
  Memory memory;
  const PartialResult part{output, lse, memory.zeros(output), memory.zeros(lse)};
  merge(std::array{part, part}, output, memory.zeros(output),
        static_cast<float*>(memory.zeros(lse)), 0, stream);
}

void differentiate_merge(int device, Stream* stream) {
  const TensorDesc output = on(device, {1, 2, kTokens, 64});
  const TensorDesc lse = on(device, {1, 1, 2, kTokens}, DType::float32);
  Memory memory;
  const PartialResult part{output, lse, memory.zeros(output), memory.zeros(lse)};
  const PartialGradients gradients{memory.zeros(output), memory.zeros(lse)};
  merge_backward({&part, 1}, part, {&gradients, 1}, 0, stream);
}

struct Operation {
  const char* name;
  std::function<void(int device, Stream*)> run;
  bool needs_hopper = false;
};

void PrintTo(const Operation& operation, std::ostream* stream) { *stream << operation.name; }

std::vector<Operation> operations() {
  const auto forced = [](const char* kernel) {
    return [=](int device, Stream* stream) { attend(problem_on(device, kernel), stream); };
  };
  return {{"planned", forced("")},
          {"hopper_exact", forced("hopper_exact"), true},
          {"hopper_fast", forced("hopper_fast"), true},
          {"mma_fast", forced("mma_fast")},
          {"general_exact", forced("general_exact")},
          {"masked", attend_with_mask},
          {"checked_lengths",
           [](int device, Stream* stream) { attend_with_length(device, stream, kTokens); }},
          {"merge", merge_two},
          {"merge_backward", differentiate_merge}};
}

int count(const std::vector<Call>& calls, const std::string& name) {
  return static_cast<int>(std::ranges::count(calls, name, &Call::name));
}

class DevicesTest : public WithNvrtc {
 protected:
  void SetUp() override {
    WithNvrtc::SetUp();
    setenv("FOVEAL_CHECK", "1", 1);
    context_stack() = {primary_context(kAmpere)};
    stand_in::take_calls();
  }

  static std::vector<Call> expect_to_run_on(int device, const Operation& operation,
                                            Stream* stream = nullptr) {
    const std::vector<Context*> before = context_stack();
    stand_in::take_calls();
    EXPECT_NO_THROW(operation.run(device, stream)) << "on GPU " << device;
    EXPECT_EQ(context_stack(), before);
    std::vector<Call> calls = stand_in::take_calls();
    EXPECT_GT(count(calls, "cuLaunchKernelEx"), 0);
    for (const Call& call : calls) EXPECT_EQ(call.device, device) << call.name;
    return calls;
  }

  template <class Run>
  static std::string failure_of(ErrorCode code, Run run) {
    const std::vector<Context*> before = context_stack();
    std::string message = message_of(code, run);
    EXPECT_EQ(context_stack(), before);
    return message;
  }
};

class OperationTest : public DevicesTest, public testing::WithParamInterface<Operation> {};

TEST_F(DevicesTest, PiecesKeepToTheLimitWithTheProgramsOfTheWholeCall) {
  AttentionProblem problem = problem_of(on(kHopper, {3, 5, kTokens, 64}), kTokens, Precision::fast);
  problem.kernel = "hopper_fast";
  // Each matrix alone has aligned rows, which another variant would read faster.
  TensorDesc bias = on(kHopper, {3, 5, kTokens, kTokens});
  bias.strides[1] += 1;
  bias.strides[0] += 5;
  problem.extras.bias = bias;
  Memory memory;
  const void* address = memory.zeros(bias);
  attend(problem, nullptr, {.bias = address});
  const int launches = count(stand_in::take_calls(), "cuLaunchKernelEx");
  const size_t libraries = stand_in::loaded_libraries();

  std::vector<int> pieces;
  while (pieces.empty() || pieces.back() < 3 * 5) {
    problem.workspace_limit = AttentionPlan(problem).workspace_bytes() - 1;
    EXPECT_LE(AttentionPlan(problem).workspace_bytes(), problem.workspace_limit);
    attend(problem, nullptr, {.bias = address});
    pieces.push_back(count(stand_in::take_calls(), "cuLaunchKernelEx") / launches);
  }
  EXPECT_EQ(stand_in::loaded_libraries(), libraries);
  EXPECT_EQ(pieces, (std::vector{2, 3, 3 * 2, 3 * 3, 3 * 5}));
}

TEST_P(OperationTest, RunsWhileAGpuOfAnotherGenerationIsCurrent) {
  expect_to_run_on(kHopper, GetParam());
}

TEST_P(OperationTest, RunsWhateverTheThreadHasPushed) {
  Context not_primary{kHopper};
  Context* const own = primary_context(kHopper);
  for (const std::vector<Context*>& stack : std::vector<std::vector<Context*>>{
           {&not_primary}, {own}, {own, primary_context(kOtherHopper)}}) {
    context_stack() = stack;
    expect_to_run_on(kHopper, GetParam());
  }
}

TEST_P(OperationTest, RunsInThreadsWithNoContext) {
  // The first thread loads the kernels, and the second finds them loaded.
  for (int turn = 0; turn < 2; ++turn) {
    std::thread([] { expect_to_run_on(kHopper, GetParam()); }).join();
  }
}

TEST_P(OperationTest, UsesOnlyTheStreamThatItIsGiven) {
  Stream stream{primary_context(kHopper)};
  for (const Call& call : expect_to_run_on(kHopper, GetParam(), &stream)) {
    for (const char* prefix : {"cuLaunch", "cuMem", "cuStream"}) {
      EXPECT_TRUE(!call.name.starts_with(prefix) || call.stream == &stream) << call.name;
    }
  }
}

TEST_P(OperationTest, RunsOnEachGpuInTurnAndLoadsOnceOnEach) {
  for (const bool again : {false, true}) {
    for (const int device : {kAmpere, kHopper, kOtherHopper}) {
      if (device == kAmpere && GetParam().needs_hopper) continue;
      context_stack() = {primary_context(device == kAmpere ? kHopper : kAmpere)};
      const int loads = count(expect_to_run_on(device, GetParam()), "cuKernelGetFunction");
      EXPECT_TRUE(!again || loads == 0) << "on GPU " << device;
    }
  }
}

TEST_P(OperationTest, ReportsAnyFailingCallAndRestoresTheContext) {
  expect_to_run_on(kHopper, GetParam());
  std::vector<Call> earlier;
  for (const Call& call : expect_to_run_on(kHopper, GetParam())) {
    SCOPED_TRACE(concat("call ", earlier.size(), ", ", call.name));
    stand_in::fail_once(call.name, count(earlier, call.name));
    EXPECT_PRED_FORMAT2(IsSubstring, "the stand-in driver refused",
                        failure_of(ErrorCode::backend, [] { GetParam().run(kHopper, nullptr); }));
    earlier.push_back(call);
  }
  expect_to_run_on(kHopper, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Each, OperationTest, testing::ValuesIn(operations()));

TEST_F(DevicesTest, TheKernelSuitsTheTensorsGpu) {
  EXPECT_TRUE(AttentionPlan(problem_on(kHopper)).kernel().starts_with("hopper_"));
  context_stack() = {primary_context(kHopper)};
  EXPECT_EQ(AttentionPlan(problem_on(kAmpere)).kernel(), "mma_exact");
  EXPECT_PRED_FORMAT2(IsSubstring, "the device is sm_80", failure_of(ErrorCode::unsupported, [] {
                        attend(problem_on(kAmpere, "hopper_exact"), nullptr);
                      }));
}

TEST_F(DevicesTest, AFailedLoadRestoresTheContextAndIsNotRemembered) {
  const Operation unplanned{"unplanned", [](int device, Stream* stream) {
                              AttentionProblem problem = problem_on(device, "hopper_exact");
                              problem.scale = 0.5;  // No other test has made this plan.
                              attend(problem, stream);
                            }};
  for (const char* name : {"cuKernelGetFunction", "cuFuncSetAttribute"}) {
    stand_in::fail_once(name);
    EXPECT_PRED_FORMAT2(IsSubstring, "the stand-in driver refused",
                        failure_of(ErrorCode::backend, [&] { unplanned.run(kHopper, nullptr); }));
  }
  expect_to_run_on(kHopper, unplanned);
}

TEST_F(DevicesTest, ABadLengthIsReadFromTheTensorsGpuAndStopsTheCall) {
  EXPECT_PRED_FORMAT2(IsSubstring, "key_lengths[0] is 257",
                      failure_of(ErrorCode::invalid_argument,
                                 [] { attend_with_length(kHopper, nullptr, kTokens + 1); }));
  const std::vector<Call> calls = stand_in::take_calls();
  EXPECT_GT(count(calls, "cuStreamSynchronize"), 0);
  EXPECT_EQ(count(calls, "cuLaunchKernelEx"), 0);
  for (const Call& call : calls) EXPECT_EQ(call.device, kHopper) << call.name;
}

TEST_F(DevicesTest, AStreamOfAnotherGpuIsAnError) {
  Stream stream{primary_context(kAmpere)};
  EXPECT_PRED_FORMAT2(IsSubstring, "launching a kernel failed",
                      failure_of(ErrorCode::backend, [&] { merge_two(kHopper, &stream); }));
}

TEST_F(DevicesTest, AGpuThatIsNotThereIsAnInvalidArgument) {
  EXPECT_PRED_FORMAT2(
      IsSubstring, "there is no cuda:3",
      failure_of(ErrorCode::invalid_argument, [] { attend(problem_on(3), nullptr); }));
  EXPECT_PRED_FORMAT2(IsSubstring, "there is no cuda:3",
                      failure_of(ErrorCode::invalid_argument, [] { merge_two(3, nullptr); }));
}

}  // namespace
}  // namespace foveal
