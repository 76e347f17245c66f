// What `report` gives: where the steps spent their time, and what to change.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/access.hpp"

namespace lockstep {

/// One conclusion of a step report.
struct finding {
  /// "idle-devices", "oversubscribed", "loader-starved", "straggler", "unequal-work", "sparse-gradients",
  /// "communication-bound", "replicated-optimizer", "idle-stages" or "pauses"; or, alone, "healthy" or "unmeasured".
  std::string kind;
  int rank = -1;       ///< The job's rank that it is about, or -1 for all.
  double share = 0;    ///< The figure behind it: the part of a step, or of the devices, that is lost. From 0 to 1.
  std::string text;    ///< What was measured.
  std::string advice;  ///< What to change. It may be empty.
};

/// The same on every rank. It covers the steps so far, and owns its contents. Reading it is local.
class step_report {
 public:
  /// The verdict, most important first. It is never empty.
  const std::vector<finding>& findings() const noexcept { return findings_; }
  /// About ten lines for a person to read, without a last newline. The wording may change.
  const std::string& summary() const noexcept { return summary_; }
  /// The mean step, or 0 if none was timed.
  double step_seconds() const noexcept { return step_seconds_; }

 private:
  friend struct detail::access;

  step_report(std::vector<finding> findings, std::string summary, double step_seconds) noexcept
      : findings_(std::move(findings)), summary_(std::move(summary)), step_seconds_(step_seconds) {}

  std::vector<finding> findings_;
  std::string summary_;
  double step_seconds_;
};

}  // namespace lockstep
