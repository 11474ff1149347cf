// The public entry points of staging, and what attention checks of its results.
#include "foveal/staging.hpp"

#include <algorithm>

#include "api/plan_support.hpp"
#include "core/overlap.hpp"
#include "core/staged_layout.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/ops/backend.hpp"

namespace foveal {
namespace {

constexpr TensorChecks kCheck("quantize");

const char* name_of(Operand operand) { return field_of(operand).name; }

const StagedLayout& layout_named(const TensorChecks& check, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& layout : staged_layouts()) {
    if (layout->name() == name) return *layout;
    names.push_back(layout->name());
  }
  check.reject("there is no layout \"", name, "\". This release knows ", join(names), ".");
}

void check_mask(const TensorDesc& mask, const StagingProblem& problem) {
  const TensorDesc& tensor = problem.tensor;
  if (problem.operand == Operand::query)
    kCheck.reject("rows of q share no scale, so a mask would do nothing. Leave it out.");
  kCheck.extent("mask", mask);
  kCheck.device("mask", mask, name_of(problem.operand), tensor.device);
  kCheck.dtype("mask", mask, {DType::boolean});
  const std::array<int64_t, 4> whole{tensor.batch(), tensor.heads(), 1, tensor.tokens()};
  if (!std::ranges::equal(mask.shape, whole,
                          [](int64_t own, int64_t all) { return own == 1 || own == all; })) {
    kCheck.reject("mask is ", bracketed(mask.shape), ", which does not broadcast to ",
                  bracketed(whole), ". Pass a mask of keys, with those four axes.");
  }
}

void validate(const StagingProblem& problem) {
  const char* name = name_of(problem.operand);
  kCheck.extent(name, problem.tensor);
  kCheck.floating(name, problem.tensor);
  if (problem.tensor.dim() == 0) kCheck.reject(name, " needs a head dim above 0. Put it last.");
  if (problem.cpu_threads < 0) kCheck.reject("cpu_threads is negative. Pass 0 for every core.");
  if (problem.mask) check_mask(*problem.mask, problem);
}

const StagedLayout& choose_layout(const StagingProblem& problem, const DeviceInfo& device) {
  if (!problem.layout.empty()) static_cast<void>(layout_named(kCheck, problem.layout));
  std::string reasons;
  for (const auto& layout : staged_layouts()) {
    const bool on_device = layout->device_kind() == device.device.kind;
    if (problem.layout.empty() ? !on_device : layout->name() != problem.layout) continue;
    const Refusal reason =
        on_device ? layout->why_not(problem, device) : refuse("is for another kind of device");
    if (!reason) return *layout;
    reasons += concat("  ", layout->name(), ": ", *reason, "\n");
  }
  fail(ErrorCode::unsupported, "quantize: no layout can hold ", name_of(problem.operand), " ",
       describe(problem.tensor), " on ", foveal::name_of(device.device), " (", device.name, ").\n",
       reasons, "Meet one layout's need, or pass the tensor to attention as it is.");
}

/// The words are all that the layout will read of a tensor of that shape.
const StagedLayout& check_words(const TensorChecks& check, Operand operand,
                                const TensorDesc& tensor, const StagedOperand& staged) {
  const char* name = name_of(operand);
  const StagedLayout& layout = layout_named(check, staged.layout);
  const TensorDesc& words = staged.words;
  check.extent(name, tensor);
  check.extent(name, words);
  const std::array<int64_t, 4> shape{tensor.batch(), tensor.heads(), 1,
                                     layout.head_words(operand, tensor.tokens(), tensor.dim())};
  const bool aligned = words.alignment_bytes >= kMaxAlignmentBytes && words.strides[3] == 1 &&
                       stride_bytes(words, 0) % kMaxAlignmentBytes == 0 &&
                       stride_bytes(words, 1) % kMaxAlignmentBytes == 0;
  if (words.dtype != DType::int32 || words.shape != shape || shape[3] == 0 ||
      !(aligned || words.empty())) {
    check.reject("the quantised ", name, " is damaged: ", bracketed(tensor.shape), " in layout ",
                 layout.name(), " needs ", bracketed(shape), " aligned int32, but has ",
                 describe(words), ". Quantise it again.");
  }
  return layout;
}

}  // namespace

const StagedLayoutList& staged_layouts() {
  // Never destroyed: other threads may still be running plans at exit.
  static const StagedLayoutList& table = *[] {
    auto* layouts = new StagedLayoutList(cuda::staged_layouts());
    std::ranges::move(cpu::staged_layouts(), std::back_inserter(*layouts));
    return layouts;
  }();
  return table;
}

void validate_staged(const AttentionProblem& problem) {
  const TensorChecks& check = kAttentionChecks;
  for (const OperandField& field : kOperandFields) {
    const auto& staged = problem.staged.*field.staged;
    if (!staged) continue;
    const TensorDesc& tensor = problem.*field.tensor;
    check_words(check, field.operand, tensor, *staged);
    check.floating(field.name, tensor);
    check.device("its words", staged->words, field.name, tensor.device);
    const Precision needed =
        field.operand == Operand::value ? Precision::fast : Precision::balanced;
    if (problem.precision < needed) {
      check.reject(field.name, " is quantised, so precision=\"", foveal::name_of(problem.precision),
                   "\" cannot be kept. Pass precision=\"", foveal::name_of(needed), "\".");
    }
    if (staged->masked && !problem.extras.mask) {
      check.reject(field.name, " was quantised under a mask, and lacks the keys that it hid. ",
                   "Pass that mask here too.");
    }
  }
}

Refusal why_not_staged(const Kernel& kernel, const AttentionProblem& problem) {
  for (const OperandField& field : kOperandFields) {
    const auto& staged = problem.staged.*field.staged;
    const Precision least = field.operand == Operand::value ? Precision::fast : Precision::balanced;
    if (!staged || (kernel.precision() >= least && kernel.staged_layout() == staged->layout))
      continue;
    return refuse("cannot read ", field.name, ", which was quantised for ", staged->layout,
                  "'s 8-bit kernels; dequantize() it, and quantise it again here");
  }
  return std::nullopt;
}

struct StagingPlan::State {
  StagingProblem problem;
  StagedOperand result;
  std::unique_ptr<Stager> stager;  ///< Null if there is nothing to compute.
};

StagingPlan::StagingPlan(const StagingProblem& problem)
    : state_(cached_state<State>(problem, [&] {
        validate(problem);
        const TensorDesc& tensor = problem.tensor;
        const DeviceInfo& device = info_of(tensor.device);
        const StagedLayout& layout = choose_layout(problem, device);
        const TensorDesc words = words_for(layout, problem.operand, tensor);
        return State{problem,
                     {layout.name(), words, problem.mask.has_value()},
                     tensor.empty() ? nullptr : layout.prepare(problem, device)};
      })) {}

const StagedOperand& StagingPlan::result() const { return state_->result; }

size_t StagingPlan::workspace_bytes() const {
  return state_->stager ? state_->stager->workspace_bytes() : 0;
}

void StagingPlan::run(const StagingBuffers& buffers, void* stream) const {
  if (!state_->stager) return;
  const StagingProblem& problem = state_->problem;
  kCheck.address("the words", buffers.words, kMaxAlignmentBytes);
  if (workspace_bytes() > 0) kCheck.address("the workspace", buffers.workspace, kMaxAlignmentBytes);
  const auto check_input = [&](const char* name, const std::optional<TensorDesc>& tensor,
                               const void* address) {
    if (!tensor && address != nullptr)
      kCheck.reject(name, " was given to a plan made without it. Describe it in the problem.");
    if (!tensor) return;
    kCheck.address(name, address, tensor->alignment_bytes);
    if (may_overlap(*tensor, address, result().words, buffers.words))
      kCheck.reject("the words share memory with ", name, ". Give them their own.");
  };
  check_input(name_of(problem.operand), problem.tensor, buffers.tensor);
  check_input("mask", problem.mask, buffers.mask);
  state_->stager->run(buffers, stream);
}

void dequantize(Operand operand, const std::array<int64_t, 4>& shape, const StagedOperand& staged,
                const void* words, float* numbers) {
  constexpr TensorChecks kOwnCheck("dequantize");
  const TensorDesc tensor = dense_floats({}, shape);
  const StagedLayout& layout = check_words(kOwnCheck, operand, tensor, staged);
  kOwnCheck.device("the words", staged.words, "the result", tensor.device);
  if (tensor.empty()) return;
  kOwnCheck.address("the words", words, kMaxAlignmentBytes);
  kOwnCheck.address("the result", numbers, sizeof(float));
  for (int64_t head = 0; head < tensor.batch() * tensor.heads(); ++head) {
    const int64_t offset = head / tensor.heads() * stride_bytes(staged.words, 0) +
                           head % tensor.heads() * stride_bytes(staged.words, 1);
    layout.dequantize(operand, tensor.tokens(), tensor.dim(),
                      static_cast<const std::byte*>(words) + offset,
                      numbers + head * tensor.strides[1]);
  }
}

}  // namespace foveal
