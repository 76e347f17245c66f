// Runs one host's part of a job: meets the other hosts, starts the ranks, and restarts them. `run` and lockstep-run
// share it.
#pragma once

#include <optional>

#include "lockstep/detail/launch/attempt.hpp"
#include "lockstep/detail/rendezvous/host_meeting.hpp"
#include "lockstep/detail/rendezvous/larger_job.hpp"

namespace lockstep::detail {

/// A port that is free now, for programs that serve MASTER_PORT themselves. Ours do not, on one host.
inline int spare_port() {
  const socket_result bound = bind_to(resolve_host("127.0.0.1", 0, AI_NUMERICHOST).at(0));
  return bound.socket ? local_address_of(bound.socket.get()).port() : default_master_port;
}

/// Nothing, with the number in `interruption`, if a signal ends the wait. The first process of a container gets none
/// that it does not handle.
LOCKSTEP_DETAIL_COLD inline std::optional<met_hosts> meet_hosts(const launch_plan& plan, const signal_inbox& signals,
                                                                int restarts, int& interruption) {
  struct interrupted {};
  const auto check = [&] {
    while (const auto signal = signals.next()) {
      interruption = signal->number;
      if (interruption == SIGTSTP) ::raise(SIGSTOP);
      for (const int fatal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
        if (interruption == fatal) throw interrupted();
      }
    }
  };
  try {
    return host_meeting(plan.hosts, plan.local_size, restarts < plan.hosts.max_restarts, plan.timeout_seconds, check)
        .meet();
  } catch (const interrupted&) {
    print_notice(concat("stopped by ", signal_text(interruption), " while it waited for the other hosts"));
    return std::nullopt;
  }
}

/// Calls its second argument, which starts the ranks and waits for them, and gives the result.
using attempt_wrapper = std::function<launch_result(const host_place&, const std::function<launch_result()>&)>;

/// Runs the plan to its end, restarts included. The hosts meet anew for each, so one may have been replaced.
LOCKSTEP_DETAIL_COLD inline launch_result supervise(launch_plan&& plan, const attempt_wrapper& around) {
  host_plan& hosts = plan.hosts;
  if (plan.local_size < 1 || plan.local_size > most_ranks - (hosts.least_hosts - 1)) {
    throw error(error_kind::launch, concat("a job has from 1 to ", most_ranks, " ranks"));
  }
  fill_standard_descriptors();
  if (hosts.port != 0 && hosts.most_hosts == 1) require_free_port(hosts.address, hosts.port);
  if (hosts.port == 0) hosts.port = spare_port();
  if (hosts.run_id.empty()) hosts.run_id = hosts.most_hosts == 1 ? concat(random_word()) : "none";
  plan.timeout_seconds = environment_reader().timeout_seconds(plan.timeout_seconds);
  const signal_inbox signals;
  for (int restarts = 0;; ++restarts) {
    if (restarts > 0) print_notice(concat("restarting the job (", restarts, " of ", hosts.max_restarts, ")"));
    int interruption = 0;
    auto met = meet_hosts(plan, signals, restarts, interruption);
    if (!met) return {128 + interruption, false, {}, interruption, {}, false};
    if (restarts == 0 && met->place.index == 0)
      warn_of_larger_job({met->place.size, met->place.hosts, met->place.hosts}, hosts);
    const auto attempt = [&] { return launch_attempt(plan, signals, restarts, std::move(*met)).wait(); };
    launch_result result = around(host_place(met->place), attempt);
    if (!result.may_restart) return result;
  }
}

}  // namespace lockstep::detail
