// Finds the moment when no rank of a service has anything left to do.
//
// A rank that is idle starts again only when a frame arrives. So all is over once two counts in a row, each taken with
// every rank idle, are the same, and as many frames have arrived as were sent.
#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "lockstep/detail/remote/call_table.hpp"

namespace lockstep::detail::rpc {

/// On every member, and blocks.
LOCKSTEP_DETAIL_COLD inline void await_quiescence(group& members, const mailbox& mail, const handler_pool& handlers,
                                                  call_table& calls, call_site site) {
  const auto nap_until = [&](const auto& done) {
    for (long nanoseconds = 50'000; !done(); nanoseconds = std::min(2 * nanoseconds, 20'000'000L)) {
      members.monitor().throw_if_failed();
      const timespec nap{0, nanoseconds};
      ::nanosleep(&nap, nullptr);
    }
  };
  // These have deadlines of their own, which may be longer than the job's.
  nap_until([&] { return calls.is_empty(); });
  members.decide(operation::exchange, {purpose::remote_shutdown, site}, {},
                 [](auto& /*parts*/) { return std::string(); });

  // Nobody waits for what runs now, so the job's deadline applies.
  awake_clock clock;
  const double timeout = members.monitor().timeout_seconds();
  const auto require_time = [&](const std::string& busy) {
    if (clock.now() < timeout) return;
    members.monitor().raise(error(error_kind::timeout, members.job_rank(),
                                  concat("cannot shut its remote::service down: ", seconds_text(timeout),
                                         " after every rank asked for that, ", busy, deadline_hint)));
  };
  const auto count_all = [](const std::vector<std::string>& parts) {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    for (const std::string& each : parts) {
      wire_reader in(each);
      sent += in.get<std::uint64_t>();
      received += in.get<std::uint64_t>();
    }
    return sent == received ? concat(sent) : std::string();
  };
  for (std::string before;;) {
    const std::uint64_t received = mail.received();
    nap_until([&] {
      if (handlers.is_idle() && calls.is_empty()) return true;
      const std::string busy =
          handlers.is_idle() ? "a call is unanswered" : handlers.last_handler() + " has not returned";
      require_time(busy);
      if (clock.now() > patience_for(timeout))
        calls.warn_once("shutdown", "cannot shut its remote::service down yet: " + busy);
      return false;
    });
    const std::string now = members.decide(operation::exchange, {purpose::remote_calls, site},
                                           wire_writer().put(mail.sent()).put(received).bytes(), count_all);
    if (!now.empty() && now == before) return;
    before = now;
    require_time("calls are still being made");
    if (now.empty()) pause_for(0.0005);
  }
}

}  // namespace lockstep::detail::rpc
