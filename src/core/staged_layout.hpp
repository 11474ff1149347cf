// What a family of 8-bit kernels offers for operands that are quantised beforehand.
#pragma once

#include <array>

#include "core/kernel.hpp"
#include "core/problem.hpp"
#include "foveal/staging.hpp"

namespace foveal {

class Stager {
 public:
  virtual ~Stager() = default;
  [[nodiscard]] virtual size_t workspace_bytes() const = 0;
  /// As Launcher::run(). It writes every word, so equal inputs give equal files.
  virtual void run(const StagingBuffers& buffers, void* stream) const = 0;
};

/// Users store the words, so what they mean changes only with kStagedFormatVersion.
class StagedLayout {
 public:
  StagedLayout(std::string name, DeviceKind device_kind)
      : name_(std::move(name)), device_kind_(device_kind) {}
  virtual ~StagedLayout() = default;

  /// "cuda" for every GPU, and on CPUs the family's, such as "cpu_avx2".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DeviceKind device_kind() const { return device_kind_; }

  /// Pure.
  [[nodiscard]] virtual Refusal why_not(const StagingProblem&, const DeviceInfo&) const = 0;

  /// Of one head: a positive multiple of 4, or 0 if the layout has no such head dim. Pure.
  [[nodiscard]] virtual int64_t head_words(Operand, int64_t tokens, int64_t dim) const = 0;

  /// Called only if why_not() has no objection, and the tensor is not empty. The heads of the
  /// result follow each other without a gap.
  [[nodiscard]] virtual std::unique_ptr<Stager> prepare(const StagingProblem&,
                                                        const DeviceInfo&) const = 0;

  /// One head, to dense rows. It runs on any host.
  virtual void dequantize(Operand, int64_t tokens, int64_t dim, const void* words,
                          float* numbers) const = 0;

 private:
  std::string name_;
  DeviceKind device_kind_;
};

/// Fastest first.
using StagedLayoutList = std::vector<std::unique_ptr<const StagedLayout>>;

[[nodiscard]] const StagedLayoutList& staged_layouts();

/// One of q, k and v of a problem.
struct OperandField {
  Operand operand;
  const char* name;
  TensorDesc AttentionProblem::* tensor;
  std::optional<StagedOperand> StagedOperands::* staged;
  const void* AttentionBuffers::* address;
};

inline constexpr std::array kOperandFields{
    OperandField{Operand::query, "q", &AttentionProblem::query, &StagedOperands::query,
                 &AttentionBuffers::query},
    OperandField{Operand::key, "k", &AttentionProblem::key, &StagedOperands::key,
                 &AttentionBuffers::key},
    OperandField{Operand::value, "v", &AttentionProblem::value, &StagedOperands::value,
                 &AttentionBuffers::value}};

[[nodiscard]] inline const OperandField& field_of(Operand operand) {
  return kOperandFields.at(static_cast<size_t>(operand));
}

/// Dense, on the tensor's device.
[[nodiscard]] inline TensorDesc words_for(const StagedLayout& layout, Operand operand,
                                          const TensorDesc& tensor) {
  const int64_t count = layout.head_words(operand, tensor.tokens(), tensor.dim());
  TensorDesc words = dense_floats(tensor.device, {tensor.batch(), tensor.heads(), 1, count});
  words.dtype = DType::int32;
  return words;
}

/// The part of validate() that concerns staged operands.
void validate_staged(const AttentionProblem& problem);

/// Objects unless the kernel reads every staged operand of a valid problem.
[[nodiscard]] Refusal why_not_staged(const Kernel& kernel, const AttentionProblem& problem);

}  // namespace foveal
