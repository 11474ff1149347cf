// What a back end offers to the planner.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/device_info.hpp"
#include "core/text.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// A reason, worded to follow "<kernel name>: ", or nothing if there is no objection.
using Refusal = std::optional<std::string>;

template <class... Parts>
Refusal refuse(const Parts&... parts) {
  return concat(parts...);
}

/// The launches of one kernel for one problem.
class Launcher {
 public:
  virtual ~Launcher() = default;
  [[nodiscard]] virtual size_t workspace_bytes() const = 0;
  /// Does not allocate, compile or synchronise, and may be called from many threads at once.
  virtual void run(const AttentionBuffers& buffers, void* stream) const = 0;
};

/// A row of the kernel table. It sees only valid problems, on its own kind of device.
class Kernel {
 public:
  Kernel(std::string name, DeviceKind device_kind, Precision precision)
      : name_(std::move(name)), device_kind_(device_kind), precision_(precision) {}
  virtual ~Kernel() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DeviceKind device_kind() const { return device_kind_; }
  /// The strictest promise that it keeps.
  [[nodiscard]] Precision precision() const { return precision_; }

  /// Why it cannot run the problem. Pure: it touches no device.
  [[nodiscard]] virtual Refusal why_not(const AttentionProblem&, const DeviceInfo&) const = 0;

  /// Why a stricter kernel would be faster. Pure. Ignored if the kernel is forced or the only one.
  [[nodiscard]] virtual Refusal why_slower(const AttentionProblem&, const DeviceInfo&) const = 0;

  /// Whether it can take Q·K on FP8 inputs as they are, rather than round them to INT8.
  [[nodiscard]] virtual bool multiplies_fp8() const { return false; }

  /// The name of the StagedLayout that an 8-bit kernel reads: by default its family's.
  [[nodiscard]] virtual std::string staged_layout() const {
    return name_.substr(0, name_.rfind('_'));
  }

  /// Called only if why_not() has no objection and the output is not empty.
  [[nodiscard]] virtual std::unique_ptr<Launcher> prepare(const AttentionProblem&,
                                                          const DeviceInfo&) const = 0;

  /// At least the workspace of its launcher for any problem that foveal::workspace_bound() covers
  /// and that it can run, whether or not it can run `largest`, whose output is not empty. Pure.
  [[nodiscard]] virtual size_t workspace_bound(const AttentionProblem& largest,
                                               const DeviceInfo&) const = 0;

 private:
  std::string name_;
  DeviceKind device_kind_;
  Precision precision_;
};

/// Fastest first.
using KernelList = std::vector<std::unique_ptr<const Kernel>>;

}  // namespace foveal
