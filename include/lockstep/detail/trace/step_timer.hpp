// Times the steps that the record wants, with a device's events, and reads them once the device has passed them.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "lockstep/detail/base/data_waits.hpp"
#include "lockstep/detail/base/open_span.hpp"
#include "lockstep/detail/os/fork.hpp"
#include "lockstep/detail/trace/step_record.hpp"

namespace lockstep::detail {

/// A device's events, by number. A `stream` points at the device's stream type; null is the device's own queue.
/// Nothing here blocks.
class event_clock {
 public:
  /// False if it recorded nothing, as under a graph's capture.
  virtual bool record(std::size_t event, const void* stream) noexcept = 0;
  /// False until both have been reached.
  virtual bool read(std::size_t from, std::size_t to, float& seconds) noexcept = 0;

 protected:
  ~event_clock() = default;
};

/// Gets a lock that is held for moments, and gives up on one whose holder is stuck.
inline std::unique_lock<std::mutex> try_briefly(std::mutex& mutex) {
  for (int turn = 0; turn < 1000; ++turn) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
  }
  return {};
}

/// What a timer knows besides its record. Plain data.
struct step_counts {
  std::uint64_t steps = 0;  ///< That have ended.
  std::array<std::uint64_t, most_timed_models> of_model{};
  bool times_data = false;  ///< Whether a wait for data was ever marked.
};

/// Thread-safe. In a step that is not timed, each operation but `end_step` is one atomic load.
class step_timer {
 public:
  /// Two for each span, the step's own included.
  static constexpr std::size_t events_for(std::size_t steps, std::size_t spans) noexcept { return 2 * steps * spans; }

  /// Starts timing with `clock`: up to `spans` spans of a step, and `steps` steps not yet read.
  void attach(event_clock& clock, std::size_t steps, std::size_t spans) {
    const std::lock_guard lock(mutex_);
    record_.reserve();
    unread_ = std::vector<unread_step>(steps);
    for (unread_step& each : unread_) each.spans.reserve(spans);
    most_spans_ = spans;
    clock_ = &clock;
  }

  /// Stops timing, before the clock is destroyed. What was recorded stays.
  void detach() noexcept {
    const std::lock_guard lock(mutex_);
    read_finished_steps();
    timing_.store(false, std::memory_order_relaxed);
    read_ = begun_ = 0;
    clock_ = nullptr;
  }

  open_span open(span_kind kind, const void* stream, std::size_t bytes = 0) noexcept {
    if (!timing()) return {};
    const std::lock_guard lock(mutex_);
    return open_locked(kind, stream, bytes);
  }

  /// A span that is still open when its step ends is left out, but for the reduction, which ends with it.
  void close(open_span span, const void* stream) noexcept {
    if (span.step == 0) return;
    const std::lock_guard lock(mutex_);
    close_locked(span, stream);
  }

  void add_weight(double weight) noexcept {
    if (!timing()) return;
    const std::lock_guard lock(mutex_);
    if (timing()) current().sample.weight += static_cast<float>(weight);
  }

  /// For `end_step`: 0 for the group's first model, then 1, and so on.
  std::size_t number_model() noexcept {
    const std::lock_guard lock(mutex_);
    return std::min(models_++, most_timed_models - 1);
  }

  /// Ends one step and begins the next. Returns how many have ended.
  std::uint64_t end_step(const void* stream, std::size_t model = 0) noexcept {
    const std::lock_guard lock(mutex_);
    if (clock_ == nullptr) return steps_;
    ++steps_of_model_[model];
    if (timing()) current().sample.model = model;
    if (timing() && clock_->record(event_of(begun_, 0) + 1, stream)) ++begun_;
    timing_.store(false, std::memory_order_relaxed);
    if (read_ != begun_) read_finished_steps();
    const std::uint64_t next = ++steps_ + 1;
    // A host that runs far ahead of its GPU leaves steps out rather than wait.
    if (record_.wants(next) && begun_ - read_ < unread_.size()) begin_step(next, stream);
    return steps_;
  }

  /// How many steps have ended.
  std::uint64_t steps() noexcept {
    const std::lock_guard lock(mutex_);
    return steps_;
  }

  /// Copies all that the device has finished.
  step_counts read(std::vector<step_sample>& samples, std::vector<step_span>& timeline) {
    const std::lock_guard lock(mutex_);
    read_finished_steps();
    return copy_to(samples, timeline);
  }

  /// `read` for another thread, while steps go on. It neither enters the driver nor waits for a step that is in there,
  /// and holds the lock for two copies of a few KiB.
  std::optional<step_counts> glance(std::vector<step_sample>& samples, std::vector<step_span>& timeline) {
    samples.reserve(step_record::sample_capacity);
    timeline.reserve(step_record::timeline_capacity);
    const std::unique_lock lock = try_briefly(mutex_);
    if (!lock) return std::nullopt;
    return copy_to(samples, timeline);
  }

  /// Whether the calling thread is in a step that is being timed.
  bool times_this_thread() noexcept {
    if (!timing()) return false;
    const std::lock_guard lock(mutex_);
    return stepping_thread_ == std::this_thread::get_id();
  }

  // On the device's queue a wait for data counts only once the last step is done: a host that is ahead starves nothing.
  void begin_data_wait(const data_wait& wait) noexcept {
    if (!timing()) return;
    const std::lock_guard lock(mutex_);
    if (!timing() || data_span_.step == current().sample.step) return;  // One loader may feed another.
    const open_span opened = open_locked(span_kind::data, nullptr, 0);
    if (opened.step == 0) return;
    data_span_ = opened;
    data_wait_ = &wait;
  }

  void end_data_wait(const data_wait& wait) noexcept {
    if (!timing()) return;
    const std::lock_guard lock(mutex_);
    if (data_wait_ == &wait) close_locked(std::exchange(data_span_, {}), nullptr);
  }

 private:
  static constexpr float still_open = -1;

  struct unread_step {
    step_sample sample;
    std::vector<step_span> spans;
  };

  bool timing() const noexcept { return timing_.load(std::memory_order_relaxed); }
  unread_step& current() noexcept { return unread_[begun_ % unread_.size()]; }
  std::size_t event_of(std::size_t turn, std::size_t span) const noexcept {
    return events_for(turn % unread_.size(), most_spans_) + 2 * span;
  }

  step_counts copy_to(std::vector<step_sample>& samples, std::vector<step_span>& timeline) const {
    samples = record_.samples();
    timeline = record_.timeline();
    return {steps_, steps_of_model_, times_data_};
  }

  void close_locked(open_span span, const void* stream) noexcept {
    if (!timing() || current().sample.step != span.step) return;
    if (clock_->record(event_of(begun_, span.index) + 1, stream)) current().spans[span.index].end = 0;
  }

  void begin_step(std::uint64_t step, const void* stream) noexcept {
    if (!clock_->record(event_of(begun_, 0), stream)) return;
    current().sample = {step};
    current().spans.clear();
    current().spans.push_back({static_cast<std::uint32_t>(step), span_kind::step});
    stepping_thread_ = std::this_thread::get_id();
    timing_.store(true, std::memory_order_relaxed);
  }

  open_span open_locked(span_kind kind, const void* stream, std::size_t bytes) noexcept {
    if (!timing()) return {};
    // A thread that fetches ahead may wait as long as it likes.
    if (kind == span_kind::data && std::this_thread::get_id() != stepping_thread_) return {};
    times_data_ = times_data_ || kind == span_kind::data;
    unread_step& step = current();
    const step_span opened{step.spans[0].step, kind, 0, still_open, static_cast<float>(bytes)};
    if (opened.is_call()) step.sample.calls += 1;
    step.sample.bytes += opened.bytes;
    const std::size_t index = step.spans.size();
    if (index + (kind == span_kind::reduction ? 0 : 1) >= most_spans_) return {};
    if (!clock_->record(event_of(begun_, index), stream)) {
      timing_.store(false, std::memory_order_relaxed);
      return {};
    }
    step.spans.push_back(opened);
    return {step.sample.step, static_cast<std::uint32_t>(index)};
  }

  void read_finished_steps() noexcept {
    for (; read_ != begun_; ++read_) {
      auto& [sample, spans] = unread_[read_ % unread_.size()];
      const std::size_t start = event_of(read_, 0);
      if (!clock_->read(start, start + 1, sample.total)) return;
      spans[0].end = sample.total;
      std::size_t kept = 1;
      for (std::size_t index = 1; index < spans.size(); ++index) {
        step_span each = spans[index];
        if (each.kind == span_kind::reduction) {
          each.end = sample.total;
        } else if (each.end < 0 || !clock_->read(start, start + 2 * index + 1, each.end)) {
          continue;
        }
        if (!clock_->read(start, start + 2 * index, each.begin)) continue;
        // Events of different streams need not be in order.
        each.end = std::min(std::max(each.end, 0.F), sample.total);
        each.begin = std::min(std::max(each.begin, 0.F), each.end);
        spans[kept++] = each;
      }
      add_up({spans.data(), kept}, sample);
      record_.add(sample, {spans.data(), kept});
    }
  }

  std::mutex mutex_;
  std::atomic<bool> timing_{false};
  event_clock* clock_ = nullptr;
  std::vector<unread_step> unread_;
  std::size_t most_spans_ = 0;
  std::size_t begun_ = 0;  // timed steps that have ended; the current one is next in the ring
  std::size_t read_ = 0;
  std::uint64_t steps_ = 0;
  std::array<std::uint64_t, most_timed_models> steps_of_model_{};
  std::size_t models_ = 0;
  bool times_data_ = false;
  std::thread::id stepping_thread_;
  open_span data_span_;
  const data_wait* data_wait_ = nullptr;
  step_record record_;
  /// The progress thread may hold the lock at a fork, and the child's destructors take it.
  fork_hook on_fork_{[this] { renew(mutex_); }};
};

}  // namespace lockstep::detail
