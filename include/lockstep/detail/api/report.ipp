// The bodies of report.hpp.
#pragma once

#include "lockstep/detail/report/gather.hpp"

namespace lockstep::detail {

LOCKSTEP_DETAIL_API void start_timing(any_comm& comm) { comm.start_timing(); }

LOCKSTEP_DETAIL_API step_report report_on(any_comm& comm, call_site site) {
  return reporting::gather_report(comm, site);
}

LOCKSTEP_DETAIL_API void mark_step(any_comm& comm, std::size_t samples, const void* stream) {
  if (comm.record().has_replica() || comm.capturing(stream)) return;
  if (!comm.is_timed()) start_timing(comm);
  step_timer& timer = comm.record().timer();
  timer.add_weight(static_cast<double>(samples));
  if (is_spot_check(timer.end_step(stream))) comm.note_memory(0);
}

LOCKSTEP_DETAIL_API open_section begin_section(any_comm& comm, activity what, const void* stream) noexcept {
  open_section section{&comm.record(), nullptr, {}};
  if (!comm.is_timed()) {
    section.kept = comm.group().job().recorder().timing_this_thread(comm.memory());
    if (section.kept) section.record = section.kept.get();
  }
  section.span = section.record->timer().open(what == activity::data ? span_kind::data : span_kind::optimizer, stream);
  return section;
}

LOCKSTEP_DETAIL_API void end_section(const open_section& section, const void* stream) noexcept {
  section.record->timer().close(section.span, stream);
}

}  // namespace lockstep::detail
