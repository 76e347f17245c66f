// Says where a job's steps spend their time, and what to change.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/report/summary.hpp"

namespace lockstep {

class step_report;

namespace detail::reporting {
step_report report_on(const breakdown& job);
}  // namespace detail::reporting

/// The same on every rank. It covers the job's steps so far, and owns its contents.
class step_report {
 public:
  /// The verdict, most important first. It is never empty.
  const std::vector<finding>& findings() const noexcept { return findings_; }
  /// About ten lines for a person to read, without a last newline. The wording may change.
  const std::string& summary() const noexcept { return summary_; }
  /// The mean step, or 0 if none was timed.
  double step_seconds() const noexcept { return step_seconds_; }

 private:
  friend step_report detail::reporting::report_on(const detail::reporting::breakdown&);

  LOCKSTEP_DETAIL_COLD explicit step_report(const detail::reporting::breakdown& job)
      : findings_(detail::reporting::verdict::on(job)),
        summary_(detail::reporting::summary_of(job, findings_)),
        step_seconds_(job.mean.total) {}

  std::vector<finding> findings_;
  std::string summary_;
  double step_seconds_;
};

namespace detail::reporting {

inline step_report report_on(const breakdown& job) { return step_report(job); }

LOCKSTEP_DETAIL_COLD inline step_report gather_report(job_state& state) {
  rank_record own = take_record(state);
  own.timeline.clear();
  return report_on(break_down(decode(state.control.all_gather(encode(own)))));
}

}  // namespace detail::reporting

/// Reports on the steps of a `data_parallel`, or without one, on those that `mark_step` marks.
/// Every rank must call it, between steps. Blocks, and waits for a GPU.
template <class Transport>
step_report report(const communicator<Transport>& world) {
  detail::channel_of(world).check();
  return detail::reporting::gather_report(detail::state_of(world.job()));
}

enum class activity : std::uint8_t { data, optimizer };

/// Tells the report that its lifetime is spent on getting data, or on the optimizer, rather than on compute:
///
///     { lockstep::timed_section section(world, lockstep::activity::optimizer); update(); }
///
/// Optional and local; it never blocks. `lockstep::loader` marks its own waiting. On a GPU it times the stream, which
/// like the communicator must outlive it.
template <class Transport>
class timed_section {
 public:
  using stream_type = typename Transport::device_type::stream_type;

  timed_section(const communicator<Transport>& world, activity what, const detail::call_options<stream_type>& call = {})
      : timer_(detail::state_of(world.job()).timer), stream_(call.stream.value_or(world.stream())) {
    span_ = timer_.open(&detail::channel_of(world).clock(),
                        what == activity::data ? detail::span_kind::data : detail::span_kind::optimizer, &stream_);
  }
  timed_section(const timed_section&) = delete;
  timed_section& operator=(const timed_section&) = delete;
  ~timed_section() { timer_.close(span_, &stream_); }

 private:
  detail::step_timer& timer_;
  stream_type stream_;
  detail::open_span span_{};
};

}  // namespace lockstep
