// What a launcher is asked to do, what came of it, and the variables that it gives each rank.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/launch/placement.hpp"
#include "lockstep/detail/launch/relay.hpp"
#include "lockstep/detail/launch/run_calls.hpp"
#include "lockstep/detail/rendezvous/host_meeting.hpp"
#include "lockstep/detail/rendezvous/taken_ranks.hpp"

namespace lockstep::detail {

struct rank_stream {
  int stream;  ///< STDOUT_FILENO or STDERR_FILENO.
  int rank;
  int local_rank;
  int restarts;
  int first_local_rank;  ///< The one that the process was started with.
};

/// Nothing for a stream that the rank is to inherit. It is asked again when the rank gets another number.
using output_router = std::function<std::optional<output_route>(const rank_stream&)>;

struct launch_plan {
  std::string program;
  std::vector<std::string> arguments;  ///< From argv[0].
  int local_size = 1;
  host_plan hosts;
  bool bind = true;
  output_router output;          ///< Without one, ranks write straight to ours, and stay in our process group.
  double timeout_seconds = 0;    ///< As in `job_options`.
  double shutdown_seconds = 30;  ///< Between a forwarded SIGTERM or SIGHUP and SIGKILL.
  std::string run_calls;         ///< Only where `run` starts the ranks: the value of `run_calls_variable`.
};

struct launch_result {
  int status = 0;  ///< To exit with.
  bool may_restart = false;
  std::vector<int> calls;  ///< Where `run` starts the ranks: the status of each call of it that all of them made.
  int interruption = 0;    ///< The signal that stopped the launcher, if one did.
  std::string failure;     ///< Why the job failed, if it did.
  /// This launcher has the last word on the job: it is the lowest that is left, and no others can have gone on.
  bool had_first_rank = false;
};

/// torchrun's variables, and our own that do not name a descriptor.
LOCKSTEP_DETAIL_COLD inline std::vector<std::string> rank_variables(const launch_plan& plan, const host_place& place,
                                                                    const std::string& master_address, int local_rank,
                                                                    const launcher_share& share, int restarts) {
  std::vector<std::string> variables{concat("RANK=", place.first_rank + local_rank),
                                     concat("WORLD_SIZE=", place.size),
                                     concat("LOCAL_RANK=", local_rank),
                                     concat("LOCAL_WORLD_SIZE=", plan.local_size),
                                     concat("GROUP_RANK=", place.index),
                                     concat("GROUP_WORLD_SIZE=", place.hosts),
                                     concat("ROLE_NAME=", plan.hosts.role),
                                     concat("ROLE_RANK=", place.first_role_rank + local_rank),
                                     concat("ROLE_WORLD_SIZE=", place.role_size),
                                     concat("MASTER_ADDR=", master_address),
                                     concat("MASTER_PORT=", plan.hosts.port),
                                     concat("TORCHELASTIC_RESTART_COUNT=", restarts),
                                     concat("TORCHELASTIC_MAX_RESTARTS=", plan.hosts.max_restarts),
                                     concat("TORCHELASTIC_RUN_ID=", plan.hosts.run_id),
                                     "TORCHELASTIC_USE_AGENT_STORE=False",
                                     concat(taken_ranks_variable, "="),
                                     concat(run_calls_variable, "=", plan.run_calls),
                                     concat(launcher_share_variable, "=", share.encode())};
  if (!plan.bind) variables.push_back(concat(no_bind_variable, "=1"));
  // OpenBLAS and MKL follow this too, unless the user has set their own variables.
  if (share.threads != 0) variables.push_back(concat("OMP_NUM_THREADS=", share.threads));
  return variables;
}

}  // namespace lockstep::detail
