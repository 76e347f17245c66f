// Notices when a scheduler has given a job more than it uses, as when each host of a job trains alone.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/host_plan.hpp"
#include "lockstep/detail/rendezvous/listening.hpp"
#include "lockstep/detail/rendezvous/taken_ranks.hpp"

namespace lockstep::detail {

struct formed_job {
  int ranks = 1;
  int hosts = 1;
  int copies = 1;  ///< How many of an outer launcher's processes it is made of: its ranks, or its hosts' launchers.
  bool standalone = false;
};

constexpr std::string_view join_hosts_advice =
    "to train one model on all hosts, start lockstep-run on each, with --nnodes, --rdzv-backend c10d and "
    "--rdzv-endpoint";

inline std::string size_warning(const std::string& fact, formed_job job, std::string_view fix) {
  return concat("warning: ", fact, ", but this job has ", counted(job.ranks, "rank"), " on ",
                counted(job.hosts, "host"), "; ", fix);
}

/// Among every `stride`th of the words. PBS lists a host once for each of its slots, and LSF may repeat one too.
LOCKSTEP_DETAIL_COLD inline long long count_hosts_in(std::string text, std::size_t stride = 1) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c == '\n' || c == '\r' || c == '\t'; }, ' ');
  std::string_view last;
  std::string seen = "\n";
  long long hosts = 0;
  std::size_t words = 0;
  for (const std::string_view name : split_text(text, ' ')) {
    if (name.empty() || words++ % stride != 0) continue;
    if (name == std::exchange(last, name) || seen.find(concat("\n", name, "\n")) != std::string::npos) continue;
    seen += concat(name, "\n");
    ++hosts;
  }
  return hosts;
}

/// LSB_MCPU_HOSTS is such as "a 8 b 8". Under IBM's CSM it begins with a node that only launches.
LOCKSTEP_DETAIL_COLD inline long long count_lsf_hosts(const environment_reader& variables) {
  return count_hosts_in(variables.text("LSB_MCPU_HOSTS"), 2) - (variables.has("CSM_ALLOCATION_ID") ? 1 : 0);
}

/// A warning that names the variable, or nothing.
LOCKSTEP_DETAIL_COLD inline std::string larger_job_warning(const environment_reader& variables, formed_job job) {
  const auto number = [&](const char* name) {
    return parse_integer(split_text(variables.text(name), ':').front()).value_or(0);
  };
  const auto warning = [&](const std::string& fact, std::string_view fix) { return size_warning(fact, job, fix); };
  const auto setting = [&](const char* name) { return concat(name, " is ", variables.text(name).substr(0, 200)); };
  constexpr std::string_view leave_to_variables =
      "to train one model on all of them, start it with lockstep-run, without --standalone or --nnodes";

  if (number("PET_NNODES") > job.hosts) return warning(setting("PET_NNODES"), leave_to_variables);
  if (static_cast<long long>(parse_host_list(variables.text("SM_HOSTS")).size()) > job.hosts) {
    return warning(setting("SM_HOSTS"), leave_to_variables);
  }
  // A step that takes a part of its allocation was asked for.
  const bool is_step = variables.is_slurm_task();
  if (!is_step && job.ranks == 1 && number("SLURM_NTASKS") > 1) {
    return warning(concat("Slurm allocated ", number("SLURM_NTASKS"), " tasks"),
                   "start the program with srun to use them");
  }
  if (!is_step && number("SLURM_JOB_NUM_NODES") > job.hosts) {
    return warning(setting("SLURM_JOB_NUM_NODES"), "start it with srun to use the other nodes");
  }
  for (const char* name :
       {is_step ? "SLURM_STEP_NUM_NODES" : "", "AWS_BATCH_JOB_NUM_NODES", "FLUX_JOB_NNODES", "NHOSTS"}) {
    if (number(name) > job.hosts) return warning(setting(name), join_hosts_advice);
  }
  if (const long long hosts = count_hosts_in(read_system_file(variables.text("PBS_NODEFILE"))); hosts > job.hosts) {
    return warning(concat("PBS_NODEFILE lists ", hosts, " hosts"), join_hosts_advice);
  }
  if (const long long hosts = count_lsf_hosts(variables); hosts > job.hosts) {
    return warning(concat("LSB_MCPU_HOSTS lists ", hosts, " hosts"), join_hosts_advice);
  }
  // On several hosts, PET_NODE_RANK has been checked, or only orders them.
  for (const char* name : {"NODE_RANK", job.hosts == 1 && !job.standalone ? "PET_NODE_RANK" : ""}) {
    if (number(name) >= job.hosts) return warning(setting(name), join_hosts_advice);
  }
  constexpr std::string_view separate = "the others are separate jobs, each with a model of its own";
  for (const char* name : {is_step ? "SLURM_STEP_NUM_TASKS" : "", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "FLUX_JOB_SIZE",
                           "JSM_NAMESPACE_SIZE", "MV2_COMM_WORLD_SIZE"}) {
    if (number(name) > job.copies) return warning(setting(name), separate);
  }
  for (const char* name : {"RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID"}) {
    if (number(name) >= job.copies && job.hosts == 1) return warning(setting(name), separate);
  }
  if (const char* name = variables.rank_without_size();
      name != nullptr && job.copies == 1 && !variables.has("WORLD_SIZE")) {
    return warning(concat(name, " is set by a launcher that does not say how many ranks it has started"), size_advice);
  }
  if (variables.has("PET_NNODES") && number("PET_NPROC_PER_NODE") > job.ranks / job.hosts && job.copies == job.ranks) {
    return warning(setting("PET_NPROC_PER_NODE"),
                   "lockstep-run without --nproc-per-node starts that many on each host");
  }
  return number("WORLD_SIZE") > job.ranks ? warning(setting("WORLD_SIZE"), join_hosts_advice) : "";
}

/// A warning if the settings of a job on one host are those of a job on several, as when --nnodes is forgotten.
LOCKSTEP_DETAIL_COLD inline std::string lone_host_warning(const host_plan& plan, formed_job job) {
  if (plan.most_hosts > 1) return {};
  constexpr std::string_view fix = "to train one model on all hosts, give each their number in --nnodes";
  if (plan.index > 0) return size_warning(concat("--node-rank is ", plan.index), job, fix);
  const std::string& host = plan.endpoint;
  if (host.empty() || plan.leads.value_or(false) || host == this_host_name() || is_own_address(resolve_host(host, 0))) {
    return {};
  }
  return size_warning(concat("the endpoint, ", host, ", is not this host"), job, fix);
}

/// Not even `quiet` silences it. What a scheduler has given to a rank is no concern of a program that the rank starts.
LOCKSTEP_DETAIL_COLD inline void warn_of_larger_job(formed_job job, const host_plan& plan = {}) {
  job.standalone = plan.standalone;
  std::string warning = taken_ranks().any() ? "" : larger_job_warning(environment_reader(), job);
  if (warning.empty()) warning = lone_host_warning(plan, job);
  if (!warning.empty()) print_notice(warning);
}

}  // namespace lockstep::detail
