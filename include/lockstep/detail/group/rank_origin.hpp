// All that is known of a rank before it meets the others.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/group/survivor.hpp"
#include "lockstep/detail/group/thread_handover.hpp"
#include "lockstep/detail/launch/other_hosts.hpp"
#include "lockstep/detail/rendezvous/handshake.hpp"
#include "lockstep/detail/rendezvous/host_meeting.hpp"
#include "lockstep/detail/rendezvous/taken_ranks.hpp"

namespace lockstep::detail {

/// As in `job_options`.
struct job_settings {
  double timeout_seconds = 0;
  bool quiet = false;
  std::string note;
};

struct rank_origin {
  launch_environment launch;
  job_settings settings;
  notifier out;
  std::optional<meeting> met;                           ///< Ranks that are threads are connected by their parent.
  std::shared_ptr<thread_handover> handover = nullptr;  ///< Only they have one.
  std::shared_ptr<survivor> survival = nullptr;         ///< Only in a job that can go on without a rank.
};

inline notifier notifier_of_process() {
  notifier out;
  out.launcher_socket = find_launcher_socket(taken_ranks().own_variables().text("LOCKSTEP_LAUNCHER_SOCKET"));
  return out;
}

/// `local_rank_flag` is the value of --local-rank, or -1.
LOCKSTEP_DETAIL_COLD inline rank_origin origin_of_process(const job_settings& settings, int local_rank_flag) {
  fill_standard_descriptors();
  const taken_ranks taken;
  rank_origin origin{taken.own_variables().launch(), settings, notifier_of_process(), {}};
  launch_environment& launch = origin.launch;
  launch.is_below_rank = taken.any();
  if (launch.launcher != launcher_kind::none) taken.take();
  // A rank that was started by hand may well outlive its shell.
  const bool has_launcher = launch.launcher != launcher_kind::none && launch.launcher != launcher_kind::by_hand;
  if (has_launcher && origin.out.launcher_socket < 0) origin.out.launcher_process = ::getppid();
  if (launch.local_rank < 0 && local_rank_flag < launch.size) launch.local_rank = local_rank_flag;
  return origin;
}

/// The settings of Kubeflow or SageMaker, if one of them has started this process with no launcher between.
LOCKSTEP_DETAIL_COLD inline std::optional<launch_settings> cluster_settings(const launch_environment& launch) {
  if (launch.launcher != launcher_kind::none || launch.is_below_rank || !describes_hosts(environment_reader())) {
    return std::nullopt;
  }
  return launch_settings(environment_reader());
}

/// Under those two, makes this process the only rank of its host. It blocks until the hosts have met.
LOCKSTEP_DETAIL_COLD inline rank_origin with_other_hosts(rank_origin origin) {
  const auto settings = cluster_settings(origin.launch);
  if (!settings) return origin;
  const host_plan plan = host_plan_reader(*settings).read();
  if (plan.most_hosts == 1) return origin;
  // Once for all of the process's jobs, as a launcher on another host meets once for all of its ranks' jobs.
  static const met_hosts* const met = [&] {
    const double timeout = environment_reader().timeout_seconds(origin.settings.timeout_seconds);
    met_hosts hosts = host_meeting(plan, 1, false, timeout, [] {}).meet();
    other_hosts(std::move(hosts.links), hosts.place.index == 0).leave();
    return new met_hosts{hosts.place, hosts.master_address, {}};
  }();
  taken_ranks().take();
  launch_environment& launch = origin.launch;
  launch.launcher = launcher_kind::by_hand;
  launch.rank = met->place.first_rank;
  launch.size = met->place.size;
  launch.local_rank = 0;
  launch.local_size = 1;
  launch.hosts = met->place.hosts;
  launch.master_address = met->master_address;
  launch.master_port = plan.port;
  launch.job_name = job_name_of(plan.run_id.empty() ? "none" : plan.run_id);
  launch.token = plan.token;
  return origin;
}

/// For `ranks` threads of this process.
LOCKSTEP_DETAIL_COLD inline std::vector<rank_origin> origins_of_threads(int ranks, const job_settings& settings,
                                                                        notifier out) {
  if (ranks < 1 || ranks > most_ranks)
    throw error(error_kind::usage, concat("a job has from 1 to ", most_ranks, " ranks"));
  launch_environment launch;
  launch.size = ranks;
  std::vector<rank_origin> origins(static_cast<std::size_t>(ranks));
  const auto assignments = assign_ranks(std::vector<rank_hello>(origins.size(), introduce(launch)), 0);
  const auto handover = std::make_shared<thread_handover>();
  for (std::size_t rank = 0; rank < origins.size(); ++rank, ++launch.rank) {
    origins[rank] = {launch, settings, out,
                     meeting{std::vector<control_link>(rank == 0 ? origins.size() : 1), assignments[rank]}, handover};
    if (rank == 0) continue;
    fd_pair ends = make_socket_pair();
    origins[0].met->links[rank] = control_link(std::move(ends.first));
    origins[rank].met->links[0] = control_link(std::move(ends.second));
  }
  return origins;
}

}  // namespace lockstep::detail
