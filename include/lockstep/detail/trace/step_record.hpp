// The bounded record of where one rank's steps spent their time. The timer writes it; the report reads it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/base/span.hpp"

namespace lockstep::detail {

/// Later models of a group count with the last of these.
inline constexpr std::size_t most_timed_models = 8;

enum class span_kind : std::uint32_t {
  step,           ///< From the end of one gradient reduction to the end of the next.
  data,           ///< Waiting for a batch.
  optimizer,      ///< Marked by the program.
  reduction,      ///< The caller is in `finish` or `synchronize`.
  gradient_call,  ///< A call between ranks that may run beside backward.
  call,           ///< Any other call between ranks. The caller waits for it.
  queue,          ///< The caller waits for gradient calls, before the reduction.
};

/// Plain data. Times are seconds from the start of the step.
struct step_span {
  std::uint32_t step = 0;
  span_kind kind = span_kind::step;
  float begin = 0;
  float end = 0;
  float bytes = 0;

  float seconds() const noexcept { return end - begin; }
  bool is_call() const noexcept { return kind == span_kind::gradient_call || kind == span_kind::call; }
};

/// Plain data. Times are in seconds; what is left of `total` after the next four is compute.
struct step_sample {
  std::uint64_t step = 0;
  float total = 0;
  float data = 0;
  float optimizer = 0;
  float between = 0;  ///< From the step's start until it asks for a batch, but for what is counted elsewhere.
  float blocked = 0;  ///< In communication, waiting for slower ranks included.
  float hidden = 0;   ///< Communication that ran beside backward.
  float latency = 0;  ///< The quickest call.
  float calls = 0;
  float bytes = 0;
  float weight = 0;         ///< Samples or tokens; 0 where only the device knows.
  std::uint64_t model = 0;  ///< Which of its group's models ended it, from 0.
};

/// Adds up a step's spans, which are in the order in which they began.
inline void add_up(span<const step_span> spans, step_sample& sample) noexcept {
  float reduction_at = sample.total;
  for (const step_span& each : spans) {
    if (each.kind == span_kind::reduction) reduction_at = each.begin;
  }
  const auto calls_within = [&](float begin, float end, span_kind kind) {
    float seconds = 0;
    for (const step_span& each : spans) {
      if (each.kind == kind) seconds += std::max(std::min(each.end, end) - std::max(each.begin, begin), 0.F);
    }
    return seconds;
  };
  sample.blocked = sample.total - reduction_at + calls_within(0, reduction_at, span_kind::call);
  sample.hidden = calls_within(0, reduction_at, span_kind::gradient_call);
  for (const step_span& each : spans) {
    if (each.kind != span_kind::queue || each.begin >= reduction_at) continue;
    sample.blocked += each.seconds();
    sample.hidden = std::max(sample.hidden - calls_within(each.begin, each.end, span_kind::gradient_call), 0.F);
  }

  float marked_until = 0;  // marks may nest
  bool has_asked = false;
  for (const step_span& each : spans) {
    if (each.is_call() && (sample.latency == 0 || each.seconds() < sample.latency)) sample.latency = each.seconds();
    if (each.kind != span_kind::data && each.kind != span_kind::optimizer) continue;
    const float begin = std::max(each.begin, marked_until);
    marked_until = std::max(begin, std::min(each.end, reduction_at));
    if (each.kind == span_kind::data && !has_asked) {
      has_asked = true;
      sample.between = std::max(begin - sample.optimizer - calls_within(0, begin, span_kind::call), 0.F);
    }
    const float own = marked_until - begin - calls_within(begin, marked_until, span_kind::call);
    (each.kind == span_kind::data ? sample.data : sample.optimizer) += std::max(own, 0.F);
  }
}

/// Keeps an even sample of the steps: whenever it is full it halves the share that it wants, so a long job times
/// ever fewer. A hash of the step's number chooses, so all ranks choose alike and no period of the program's is missed.
class step_record {
 public:
  static constexpr std::size_t sample_capacity = 256;
  static constexpr std::size_t timeline_capacity = 1024;

  /// After this, nothing allocates.
  void reserve() {
    samples_.reserve(sample_capacity);
    timeline_.reserve(timeline_capacity);
  }

  bool wants(std::uint64_t step) const noexcept { return (mix(step) & thinning_) == 0; }

  /// At most half of `timeline_capacity` spans.
  void add(const step_sample& sample, span<const step_span> spans) noexcept {
    if (thinning_ == 0) extend_timeline(spans);
    if (wants(sample.step)) samples_.push_back(sample);
    while (samples_.size() == sample_capacity) {
      thinning_ = 2 * thinning_ + 1;
      const auto unwanted = [this](const step_sample& each) { return !wants(each.step); };
      samples_.erase(std::remove_if(samples_.begin(), samples_.end(), unwanted), samples_.end());
    }
  }

  /// In the order of their steps.
  const std::vector<step_sample>& samples() const noexcept { return samples_; }
  /// The latest spans from the time when every step was timed. A step's own span comes before those inside it.
  const std::vector<step_span>& timeline() const noexcept { return timeline_; }

 private:
  void extend_timeline(span<const step_span> spans) noexcept {
    if (timeline_.size() + spans.size() > timeline_capacity) {
      timeline_.erase(timeline_.begin(), timeline_.end() - timeline_capacity / 2);
    }
    for (const step_span& each : spans) timeline_.push_back(each);
  }

  std::vector<step_sample> samples_;
  std::vector<step_span> timeline_;
  std::uint64_t thinning_ = 0;
};

}  // namespace lockstep::detail
