// Says where steps spend their time, and what to change. Each communicator has a record of its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/open_span.hpp"
#include "lockstep/step_report.hpp"

namespace lockstep {

enum class activity : std::uint8_t { data, optimizer };

namespace detail {

// A `stream` points at the communicator's stream type.
void start_timing(any_comm& comm);
step_report report_on(any_comm& comm, call_site site);
void mark_step(any_comm& comm, std::size_t samples, const void* stream);

class group_record;
struct open_section {
  group_record* record;
  std::shared_ptr<group_record> kept;  ///< Set where the record is another communicator's.
  open_span span;
};
open_section begin_section(any_comm& comm, activity what, const void* stream) noexcept;
void end_section(const open_section& section, const void* stream) noexcept;

}  // namespace detail

/// Reports on the steps of this communicator's `data_parallel`, or without one, on those that `mark_step` marks. If it
/// has neither, it reports on each group of its ranks that has, and `step_seconds` is the slowest group's.
/// Every rank must call it, between steps. Blocks, and waits for a GPU.
template <class Transport>
step_report report(const communicator<Transport>& world, detail::call_site site = detail::call_site::here()) {
  return detail::report_on(*detail::access::state(world), site);
}

/// For a loop without a `data_parallel`, as one of sparse rows or of plain collectives: tells the step report that a
/// step's gradients have been reduced, from `samples` samples on this rank. Local; it never blocks. Every rank should
/// call it as often. It does nothing on a communicator that has had a `data_parallel`, whose steps count instead.
template <class Transport>
void mark_step(const communicator<Transport>& world, std::size_t samples,
               const detail::call_options<typename Transport::stream_type>& call = {}) {
  const typename Transport::stream_type stream = call.stream.value_or(world.stream());
  detail::mark_step(*detail::access::state(world), samples, &stream);
}

/// Tells the report that its lifetime is spent on getting data, or on the optimizer, rather than on compute:
///
///     { lockstep::timed_section section(world, lockstep::activity::optimizer); update(); }
///
/// It counts in the steps of `world`, or if that makes none, in those that this thread makes in another group. Optional
/// and local; it never blocks. `lockstep::loader` marks its own waiting. On a GPU it times the stream, which like the
/// communicator must outlive it.
template <class Transport>
class timed_section {
 public:
  using stream_type = typename Transport::stream_type;

  timed_section(const communicator<Transport>& world, activity what, const detail::call_options<stream_type>& call = {})
      : stream_(call.stream.value_or(world.stream())),
        section_(detail::begin_section(*detail::access::state(world), what, &stream_)) {}
  timed_section(const timed_section&) = delete;
  timed_section& operator=(const timed_section&) = delete;
  ~timed_section() { detail::end_section(section_, &stream_); }

 private:
  stream_type stream_;
  detail::open_section section_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/report.ipp"
#endif
