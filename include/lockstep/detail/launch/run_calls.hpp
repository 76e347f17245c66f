// A program may call `run` several times, as in a sweep, and the ranks that it starts for itself begin at `main`. So
// that each body runs once, they skip the calls that were made before they started, and go on through later ones for as
// long as those ask for the same number of ranks. Their parent then returns from those calls at once.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <typeinfo>
#include <vector>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// Set by a parent for the ranks that it starts: the body of the call that starts them, then ",body=status" for each
/// earlier call.
constexpr const char* run_calls_variable = "LOCKSTEP_RUN_CALLS";

/// Which call of `run` this is, is a fact about the process. Thread-safe.
class LOCKSTEP_DETAIL_EXPORT run_calls {
 public:
  /// What a call asks for: its number of ranks, negated if they are threads. With 0 it takes whatever job there is.
  using request = int;

  /// Tells the bodies of a program apart, so that a call which only the parent makes does not stand for another.
  static std::string name_of(const std::type_info& body) { return concat(fold_text(0, body.name()) % 1000000007); }

  static run_calls& of_process() {
    static auto* const calls = new run_calls;  // A static object's destructor may call `run`.
    return *calls;
  }

  // In the parent.

  /// The status of this call, if ranks have made it already.
  LOCKSTEP_DETAIL_COLD std::optional<int> take_finished(request asked) {
    const std::lock_guard lock(mutex_);
    if (next_finished_ == finished_.size()) return std::nullopt;
    const int status = finished_[next_finished_++];
    if (asked == request_ || (asked == 0 && status != 0)) return status;
    if (asked != 0) next_finished_ = finished_.size();
    return std::nullopt;
  }

  LOCKSTEP_DETAIL_COLD void record(const std::string& body, request asked, int status) {
    const std::lock_guard lock(mutex_);
    history_ += concat(",", body, "=", asked == 0 ? std::string(repeat) : concat(status));
    skipped_ += asked == 0 ? 0 : 1;
  }

  bool has_calls_to_skip() {
    const std::lock_guard lock(mutex_);
    return skipped_ != 0;
  }

  /// The variable's value for ranks that start now.
  LOCKSTEP_DETAIL_COLD std::string begin_launch(const std::string& body) {
    const std::lock_guard lock(mutex_);
    if (skipped_ != 0 && !std::exchange(has_warned_, true)) {
      print_notice(concat("warning: this call of run starts new ranks, which skip the ", counted(skipped_, "call"),
                          " before it, and so lack whatever an earlier body left in memory"));
    }
    return body + history_;
  }

  /// Takes the status of each call that those ranks made, and gives the first.
  LOCKSTEP_DETAIL_COLD int end_launch(request asked, std::vector<int> statuses) {
    const std::lock_guard lock(mutex_);
    request_ = asked;
    finished_ = std::move(statuses);
    next_finished_ = 1;
    if (finished_.size() > 1 && finished_.back() != 0) std::atexit(exit_with_unclaimed_failure);
    return finished_.front();
  }

  // In a rank that a parent has started.

  /// The status to return if this call is to be skipped. Ends the process at a call that needs other ranks, and at any
  /// call after a job has failed, since the launcher then ends these ranks.
  LOCKSTEP_DETAIL_COLD std::optional<int> skip_or_enter(std::string_view history, const std::string& body,
                                                        request asked) {
    std::unique_lock lock(mutex_);
    if (!has_caught_up_) {
      const std::string key = concat(",", body, "=");
      if (const std::size_t found = history.find(key, history_read_); found != std::string_view::npos) {
        const std::string_view rest = history.substr(history_read_ = found + key.size());
        const std::string_view entry = rest.substr(0, rest.find(','));
        if (entry == repeat) return std::nullopt;
        return static_cast<int>(parse_integer(entry).value_or(0));
      }
      if (history.substr(0, history.find(',')) != body) return std::nullopt;  // The parent never made this call.
    }
    // Not the parent's number: that may come from `available_cores`, of which a rank has fewer.
    if (!std::exchange(has_caught_up_, true)) {
      request_ = asked;
    } else if (has_failed_ || (asked != 0 && asked != request_)) {
      lock.unlock();
      std::exit(last_status_);
    }
    return std::nullopt;
  }

  /// The status of this rank's last call, unless the call in hand is one that the parent made before it started ranks.
  std::optional<int> last_status() {
    const std::lock_guard lock(mutex_);
    return has_caught_up_ ? std::optional(last_status_) : std::nullopt;
  }

  void note_end(int status, bool job_failed) {
    const std::lock_guard lock(mutex_);
    last_status_ = status;
    has_failed_ = job_failed;
  }

 private:
  /// In place of a status, for a call that the ranks make too, like the rest of `main`.
  static constexpr std::string_view repeat = "r";

  /// The ranks may have failed in a call that the parent never makes, as when a body's result decides on it.
  static void exit_with_unclaimed_failure() noexcept {
    const run_calls& calls = of_process();
    if (calls.next_finished_ == calls.finished_.size() || calls.finished_.back() == 0) return;
    std::fflush(nullptr);
    ::_exit(calls.finished_.back());
  }

  std::mutex mutex_;
  request request_ = 0;  ///< Of the call that started the ranks.

  std::string history_;
  std::size_t skipped_ = 0;
  bool has_warned_ = false;
  std::vector<int> finished_;
  std::size_t next_finished_ = 0;

  std::size_t history_read_ = 0;
  bool has_caught_up_ = false;
  bool has_failed_ = false;
  int last_status_ = 0;

  fork_hook on_fork_{[this] {
    renew(mutex_);
    next_finished_ = finished_.size();
  }};
};

}  // namespace lockstep::detail
