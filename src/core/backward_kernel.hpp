// What a back end offers for the backward pass. With P = exp(score - lse), and r dropout's gain or
// 0:
//
//   row term = dO · O - d lse         dV = (P r)' dO
//   d score  = P (r dO · V - row term)    d sink = -sum of exp(sink - lse) * row term
//
// A hidden score has no gradient. A key that no query sees, a query that sees no key and a token of
// no sequence get gradients of 0, and the first and last of these affect no others, even as NaN.
#pragma once

#include "core/kernel.hpp"
#include "foveal/backward.hpp"

namespace foveal {

class BackwardLauncher {
 public:
  virtual ~BackwardLauncher() = default;
  [[nodiscard]] virtual size_t workspace_bytes() const = 0;
  /// As Launcher::run(). The gradients' memory may hold anything beforehand.
  virtual void run(const BackwardBuffers& buffers, void* stream) const = 0;
};

/// A row of the backward table. Its name is its forward family's, followed by "_backward".
class BackwardKernel {
 public:
  BackwardKernel(std::string name, DeviceKind device_kind)
      : name_(std::move(name)), device_kind_(device_kind) {}
  virtual ~BackwardKernel() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DeviceKind device_kind() const { return device_kind_; }

  /// Pure.
  [[nodiscard]] virtual Refusal why_not(const BackwardProblem&, const DeviceInfo&) const = 0;

  /// Whether it can compute again the very INT8 scores of its family's balanced kernel. Pure.
  [[nodiscard]] virtual bool repeats_int8_scores(const BackwardProblem&, const DeviceInfo&) const {
    return false;
  }

  /// Called only if why_not() has no objection, and the batch and the heads are not empty. The
  /// queries or the keys may be. The forward call's precision is that of the kernel which made the
  /// output and the log-sum-exp: exact, or balanced if repeats_int8_scores().
  [[nodiscard]] virtual std::unique_ptr<BackwardLauncher> prepare(const BackwardProblem&,
                                                                  const DeviceInfo&) const = 0;

  /// As Kernel::workspace_bound(). The precision, the batch and the heads are as for prepare().
  [[nodiscard]] virtual size_t workspace_bound(const BackwardProblem& largest,
                                               const DeviceInfo&) const = 0;

 private:
  std::string name_;
  DeviceKind device_kind_;
};

/// Fastest first.
using BackwardKernelList = std::vector<std::unique_ptr<const BackwardKernel>>;

}  // namespace foveal
