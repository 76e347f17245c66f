// The members of a rank's runtime that bring in the coordinator, the rendezvous and the report's files. With separate
// compilation, a file that compiles another transport then does not compile those again.
#pragma once

#include "lockstep/detail/group/job_runtime.hpp"
#include "lockstep/detail/report/agent.hpp"

namespace lockstep::detail {

LOCKSTEP_DETAIL_API void monitor::start(std::vector<control_link> links, int printing_rank, int backup_printing_rank) {
  const std::lock_guard lock(mutex_);
  if (started_ || first_cause_) return;
  notifier_.printing_rank = printing_rank;
  notifier_.backup_printing_rank = backup_printing_rank;
  wake_ = checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event descriptor");
  if (rank_ == 0) {
    fd_pair ends = make_socket_pair();
    link_ = control_link(std::move(ends.first));
    links[0] = control_link(std::move(ends.second));
    // A job of one gives its writer the records itself.
    const auto feed = report_ != nullptr && size_ > 1 ? report_->feed() : nullptr;
    coordinator_ = std::make_unique<coordinator>(std::move(links), timeout_, notifier_, feed);
    hub_thread_ = start_service_thread("hub", [this] { coordinator_->serve(); });
  } else {
    link_ = std::move(links.front());
  }
  thread_ = start_service_thread("watch", [this] { watch(); });
  watcher_ = thread_.get_id();
  started_ = true;
}

LOCKSTEP_DETAIL_API void job_runtime::meet_through(const outside_broadcast& broadcast) {
  join(rendezvous(membership_.launch(), monitor_.timeout_seconds()).meet_through(broadcast));
}

LOCKSTEP_DETAIL_API void job_runtime::start_report(const notifier& out) {
  report_ =
      std::make_unique<reporting::rank_agent>(membership_, recorder_, survival(), monitor_.timeout_seconds(), out);
  monitor_.set_report_agent(*report_);
}

}  // namespace lockstep::detail
