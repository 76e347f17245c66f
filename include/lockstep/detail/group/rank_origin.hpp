// All that is known of a rank before it meets the others.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/group/thread_handover.hpp"
#include "lockstep/detail/rendezvous/handshake.hpp"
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
