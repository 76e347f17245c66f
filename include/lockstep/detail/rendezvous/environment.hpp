// Reads what a launcher says about this rank, and refuses what is half set or contradictory.
#pragma once

#include <cstdlib>
#include <functional>
#include <string>
#include <string_view>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/control/status.hpp"
#include "lockstep/detail/rendezvous/slurm.hpp"

namespace lockstep::detail {

enum class launcher_kind : std::uint8_t { none, lockstep, torchrun, by_hand, open_mpi, hydra, other_mpi, slurm };

constexpr int default_master_port = 29500;
constexpr std::size_t longest_token = 1024;
constexpr std::size_t longest_host_name = 255;
constexpr const char* size_advice = "export WORLD_SIZE with their number and MASTER_ADDR with rank 0's host";

struct launch_environment {
  launcher_kind launcher = launcher_kind::none;
  int rank = 0;
  int size = 1;
  int local_rank = -1;        ///< -1 where the launcher does not say.
  int local_size = -1;        ///< Likewise.
  int hosts = -1;             ///< Likewise.
  int first_local_rank = -1;  ///< Where ranks may have been numbered anew: the one that the process was started with.
  std::string master_address;
  bool master_is_first_node = false;  ///< The address is from Slurm's list, and not MASTER_ADDR.
  int master_port = 0;
  bool store_holds_port = false;  ///< torchrun's store listens on the master port.
  bool port_was_chosen = false;   ///< By the user, who should hear if something else has it.
  std::string job_name;           ///< The same on every rank, and different in other jobs.
  std::string token;
  bool ranks_are_hand_set = false;  ///< By RANK and WORLD_SIZE, even if `launcher` has started this process.
  bool is_below_rank = false;       ///< Another job's rank started this process.

  bool has_launcher_per_host() const noexcept {
    return launcher == launcher_kind::lockstep || launcher == launcher_kind::torchrun;
  }
  bool has_torch_variables() const noexcept {
    return has_launcher_per_host() || launcher == launcher_kind::by_hand || ranks_are_hand_set;
  }
  bool under_mpirun() const noexcept {
    return launcher == launcher_kind::open_mpi || launcher == launcher_kind::hydra ||
           launcher == launcher_kind::other_mpi;
  }
};

/// A number such as 600 or 2.5. Not by strtod, which follows the locale and admits NaN.
LOCKSTEP_DETAIL_COLD inline std::optional<double> parse_seconds(std::string_view text) {
  const auto parts = split_text(text, '.');
  const std::string fraction = parts.size() == 2 ? concat(parts[1], "000000").substr(0, 6) : "0";
  const auto whole = parts[0].empty() ? 0 : parse_integer(parts[0]).value_or(-1);
  if (parts.size() > 2 || whole < 0 || text.find_first_not_of("0123456789.") != std::string_view::npos ||
      text.find_first_not_of('.') == std::string_view::npos) {
    return std::nullopt;
  }
  return static_cast<double>(whole) + static_cast<double>(parse_integer(fraction).value_or(0)) / 1e6;
}

/// It must fit the message with which a rank introduces itself.
inline std::string job_name_of(const std::string& id) {
  return id.size() > longest_token ? concat(fold_text(0, id)) : id;
}

/// An IPv6 address may be written in them.
inline std::string without_brackets(const std::string& host) {
  return host.size() > 2 && host.front() == '[' && host.back() == ']' ? host.substr(1, host.size() - 2) : host;
}

/// Gives a variable's value, or null.
using variable_source = std::function<const char*(const char*)>;

class environment_reader {
 public:
  explicit environment_reader(variable_source source = [](const char* name) { return std::getenv(name); })
      : source_(std::move(source)) {}

  const char* value(const char* name) const { return source_(name); }

  /// An empty variable counts as unset.
  std::string text(const char* name) const {
    const char* found = value(name);
    return found == nullptr ? "" : found;
  }

  bool has(const char* name) const { return !text(name).empty(); }

  [[noreturn]] void refuse(const char* name, const std::string& reason) const {
    throw error(error_kind::launch, concat(name, " is '", text(name).substr(0, 200), "', but ", reason));
  }

  /// Launchers nest, so the innermost that is likely comes first.
  LOCKSTEP_DETAIL_COLD launch_environment launch() const {
    launch_environment found;
    const bool torch_variables = has("RANK") && has("WORLD_SIZE");
    if (torch_variables && (has("LOCKSTEP_LAUNCHER_SOCKET") || has("TORCHELASTIC_RUN_ID"))) {
      read_torch(found);
    } else {
      read_cluster_launcher(found);
      if (found.size == 1 && numbers_pods()) return found;
      // A task of that launcher may start several ranks by hand. Anything else that disagrees with it is left over.
      if (torch_variables && (found.size == 1 || parse_integer(text("WORLD_SIZE")) > found.size)) {
        read_torch(found = {});
      }
    }
    check_strays(found);
    if (found.size > 1) read_master(found);
    return found;
  }

  /// `chosen` stands if it is positive.
  LOCKSTEP_DETAIL_COLD double timeout_seconds(double chosen) const {
    constexpr double longest = 1e9;
    if (chosen > 0) return std::min(chosen, longest);
    const std::string value = text("LOCKSTEP_TIMEOUT");
    if (value.empty()) return 600;
    if (const auto seconds = parse_seconds(value); seconds > 0) return std::min(*seconds, longest);
    refuse("LOCKSTEP_TIMEOUT", "it must be a positive number of seconds, such as 600 or 2.5");
  }

  /// The outermost level of OMP_NUM_THREADS, or 0.
  int requested_threads() const {
    const std::string value = text("OMP_NUM_THREADS");
    return static_cast<int>(std::clamp(parse_integer(split_text(value, ',').front()).value_or(0), 0LL, 1LL << 16U));
  }

  std::string token() const {
    if (text("LOCKSTEP_TOKEN").size() <= longest_token) return text("LOCKSTEP_TOKEN");
    throw error(error_kind::launch, concat("LOCKSTEP_TOKEN is longer than ", longest_token, " bytes"));
  }

  /// The shell of `srun -n 4 --pty bash` has the variables of task 0, but no other task runs what is typed there.
  /// Such a shell gives each command a process group of its own.
  bool is_slurm_task() const {
    const bool is_typed =
        has("SLURM_PTY_PORT") && ::getpgrp() != ::getsid(0) && unique_fd(::open("/dev/tty", O_RDONLY | O_CLOEXEC));
    return has("SLURM_STEP_NUM_TASKS") && !is_typed;
  }

  /// The variable with the rank, or null, under a launcher that leaves the size to MPI: prterun, Cray's PALS, or
  /// Hydra with -pmi-port. Slurm's plugins set some of these too, and its tasks may be the daemons of the others.
  LOCKSTEP_DETAIL_COLD const char* rank_without_size() const {
    if (has("OMPI_COMM_WORLD_SIZE")) return nullptr;
    if (has("PMI_ID") && has("PMI_PORT") && !has("PMI_RANK")) return "PMI_ID";
    if (has("PMIX_RANK") && has("PRTE_LAUNCHED")) return "PMIX_RANK";
    if (has("PMI_SIZE") || has("SLURM_STEP_NUM_TASKS")) return nullptr;
    return has("PALS_RANKID") ? "PALS_RANKID" : has("PMIX_RANK") ? "PMIX_RANK" : nullptr;
  }

 private:
  /// Kubeflow's PyTorchJob sets RANK to the pod's number, and WORLD_SIZE to the ranks of all pods if it knows them.
  LOCKSTEP_DETAIL_COLD bool numbers_pods() const {
    const auto count = [&](const char* name) {
      return std::clamp(parse_integer(text(name)).value_or(1), 1LL, 1LL << 20U);
    };
    return has("PET_NNODES") && has("PET_NODE_RANK") && text("RANK") == text("PET_NODE_RANK") && !has("LOCAL_RANK") &&
           (!parse_integer(text("PET_NNODES")) ||
            parse_integer(text("WORLD_SIZE")) == count("PET_NNODES") * count("PET_NPROC_PER_NODE"));
  }

  void require(const char* name, const char* because) const {
    if (has(name)) return;
    throw error(error_kind::launch, concat(because, " is set but ", name, " is not: set ", name, ", or unset ", because,
                                           " to run without a launcher"));
  }

  void require_host_name(const char* name, const std::string& host) const {
    if (host.size() > longest_host_name)
      refuse(name, concat("a host's name has at most ", longest_host_name, " bytes"));
  }

  int number(const char* name, int least, int most, const char* bound = nullptr) const {
    const auto value = parse_integer(text(name));
    if (value && *value >= least && *value <= most) return static_cast<int>(*value);
    refuse(name, concat("it must be a whole number from ", least, " to ", most,
                        bound == nullptr ? "" : concat(", since ", bound, " is ", text(bound))));
  }

  void read_ranks(launch_environment& found, const char* rank, const char* size) const {
    require(size, rank);
    require(rank, size);
    found.size = number(size, 1, most_ranks);
    found.rank = number(rank, 0, found.size - 1, size);
    read_size_from_ = size;
  }

  void read_local_ranks(launch_environment& found, const char* rank, const char* size) const {
    if (has(size)) found.local_size = number(size, 1, found.size, read_size_from_);
    if (has(rank)) {
      found.local_rank =
          has(size) ? number(rank, 0, found.local_size - 1, size) : number(rank, 0, found.size - 1, read_size_from_);
    }
  }

  LOCKSTEP_DETAIL_COLD void read_cluster_launcher(launch_environment& found) const {
    if (has("OMPI_COMM_WORLD_RANK") || has("OMPI_COMM_WORLD_SIZE")) {
      found.launcher = launcher_kind::open_mpi;
      read_ranks(found, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
      read_local_ranks(found, "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
      found.job_name = concat(text("PMIX_NAMESPACE"), "/", text("OMPI_MCA_ess_base_jobid"), "/",
                              text("OMPI_MCA_orte_precondition_transports"));
    } else if (const char* const rank = rank_without_size()) {
      read_other_mpi(found, rank);
    } else if (has("MPI_LOCALRANKID") || ((has("PMI_RANK") || has("PMI_SIZE")) && !has("SLURM_STEP_NUM_TASKS"))) {
      found.launcher = launcher_kind::hydra;
      read_ranks(found, "PMI_RANK", "PMI_SIZE");
      read_local_ranks(found, "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
    } else if (is_slurm_task()) {
      read_slurm(found);
    }
  }

  /// The user gives the size, in WORLD_SIZE. Without it, a rank 0 may well be the only one.
  LOCKSTEP_DETAIL_COLD void read_other_mpi(launch_environment& found, const char* rank) const {
    const bool is_hydra = std::string_view(rank) == "PMI_ID";
    const char* const local_size = has("LOCAL_WORLD_SIZE") ? "LOCAL_WORLD_SIZE"
                                   : is_hydra              ? "MPI_LOCALNRANKS"
                                                           : "PALS_LOCAL_SIZE";
    const char* const local_rank = has("LOCAL_RANK") ? "LOCAL_RANK"
                                   : is_hydra        ? "MPI_LOCALRANKID"
                                                     : "PALS_LOCAL_RANKID";
    if (has("RANK") && has("WORLD_SIZE") && text("RANK") != text(rank) && text("WORLD_SIZE") != "1") return;
    if (!has("WORLD_SIZE") || text("WORLD_SIZE") == "1") {
      if (text(rank) == "0" && parse_integer(text(local_size)).value_or(1) == 1) return;
      refuse(rank, concat("the launcher that set it does not say how many ranks it has started: ", size_advice,
                          is_hydra ? ", or leave out -pmi-port" : ", or use mpirun"));
    }
    // A script may have started other ranks beside this one, whose RANK is not the launcher's. All must meet alike.
    found.ranks_are_hand_set = has("RANK") && has("MASTER_ADDR") && has("MASTER_PORT");
    if (found.ranks_are_hand_set) read_torch(found);
    found.launcher = is_hydra ? launcher_kind::hydra : launcher_kind::other_mpi;
    if (found.ranks_are_hand_set) return;
    read_ranks(found, rank, "WORLD_SIZE");
    read_local_ranks(found, local_rank, local_size);
    // Until the ranks have met, they would not know whether they share a host.
    if (found.local_size < 0) require("MASTER_ADDR", "WORLD_SIZE");
    found.job_name = concat(text("PMIX_NAMESPACE"), "/", text("PALS_APID"));
  }

  LOCKSTEP_DETAIL_COLD void read_torch(launch_environment& found) const {
    found.launcher = has("LOCKSTEP_LAUNCHER_SOCKET") ? launcher_kind::lockstep
                     : has("TORCHELASTIC_RUN_ID")    ? launcher_kind::torchrun
                                                     : launcher_kind::by_hand;
    read_ranks(found, "RANK", "WORLD_SIZE");
    read_local_ranks(found, "LOCAL_RANK", "LOCAL_WORLD_SIZE");
    found.store_holds_port = text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    // Container images set these for a world of one, which is then free to start ranks of its own.
    if (found.size == 1 && found.launcher == launcher_kind::by_hand) found.launcher = launcher_kind::none;
    if (found.size == 1) return;
    require("MASTER_ADDR", "WORLD_SIZE");
    require("MASTER_PORT", "WORLD_SIZE");
    found.port_was_chosen = found.launcher == launcher_kind::by_hand;
    if (const auto hosts = parse_integer(text("GROUP_WORLD_SIZE"));
        found.has_launcher_per_host() && hosts <= found.size) {
      found.hosts = static_cast<int>(std::max(hosts.value_or(-1), -1LL));
    }
    // Not the restart count, which differs between hosts, nor the port, which may be forwarded to another.
    found.job_name = text("TORCHELASTIC_RUN_ID");
  }

  LOCKSTEP_DETAIL_COLD void read_slurm(launch_environment& found) const {
    read_ranks(found, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
    // One task, as in an interactive shell, is free to start ranks of its own.
    if (found.size == 1) return;
    found.launcher = launcher_kind::slurm;
    for (const char* name : {"SLURM_JOB_ID", "SLURM_NODEID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}) {
      require(name, "SLURM_STEP_NUM_TASKS");
    }
    const auto tasks = slurm_tasks_on(text("SLURM_STEP_TASKS_PER_NODE"), number("SLURM_NODEID", 0, found.size - 1));
    if (!tasks || *tasks < 1 || *tasks > found.size) {
      refuse("SLURM_STEP_TASKS_PER_NODE", concat("it must give the tasks of node ", text("SLURM_NODEID"),
                                                 " (SLURM_NODEID), in a form such as 2(x3),1"));
    }
    found.local_size = static_cast<int>(*tasks);
    found.local_rank = number("SLURM_LOCALID", 0, found.local_size - 1, "SLURM_STEP_TASKS_PER_NODE");
    found.job_name = concat(text("SLURM_JOB_ID"), ".", text("SLURM_STEP_ID"));
    // Below the range from which Linux takes the ports of outgoing connections.
    found.master_port = 20000 + static_cast<int>(fold_text(0, found.job_name) % 12000);
    if (found.local_size == found.size || has("MASTER_ADDR")) return;
    require("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS");
    const auto first = first_slurm_node(text("SLURM_STEP_NODELIST"));
    if (!first) refuse("SLURM_STEP_NODELIST", "it must be a list of hosts, such as node[01-04],login");
    require_host_name("SLURM_STEP_NODELIST", *first);
    found.master_address = *first;
    found.master_is_first_node = true;
    require_task0_on(found, *first);
  }

  /// It may be elsewhere under --distribution=arbitrary. The tasks of a node are numbered in the order of their ranks.
  LOCKSTEP_DETAIL_COLD void require_task0_on(const launch_environment& found, const std::string& first) const {
    const bool is_on_first = has("SLURMD_NODENAME") ? text("SLURMD_NODENAME") == first : text("SLURM_NODEID") == "0";
    if (found.rank == 0 ? is_on_first : !is_on_first || found.local_rank != 0) return;
    throw error(error_kind::launch,
                concat("Slurm's task 0 is not on ", first, ", the first node of SLURM_STEP_NODELIST, where the others ",
                       "look for it: export MASTER_ADDR with the name of its node",
                       found.rank == 0 ? ", " + this_host_name() : ""));
  }

  /// Batch scripts often export RANK or WORLD_SIZE. That is harmless while they agree with the launcher.
  LOCKSTEP_DETAIL_COLD void check_strays(const launch_environment& found) const {
    const auto check = [&](const char* name, const char* partner, int value) {
      if (!has(name) || parse_integer(text(name)) == value) return;
      if (read_size_from_ == nullptr) require(partner, name);
      refuse(name, concat("the launcher that set ", read_size_from_, " makes it ", value, ": unset ", name));
    };
    check("WORLD_SIZE", "RANK", found.size);
    check("RANK", "WORLD_SIZE", found.rank);
    if (read_size_from_ == nullptr && parse_integer(text("LOCAL_RANK")) > 0) require("RANK", "LOCAL_RANK");
  }

  LOCKSTEP_DETAIL_COLD void read_master(launch_environment& found) const {
    if (has("MASTER_ADDR")) found.master_address = without_brackets(text("MASTER_ADDR"));
    require_host_name("MASTER_ADDR", found.master_address);
    found.job_name = job_name_of(found.job_name);
    if (has("MASTER_PORT")) found.master_port = number("MASTER_PORT", 1, 65535);
    if (found.master_port == 0) found.master_port = default_master_port;
    found.token = token();
  }

  variable_source source_;
  mutable const char* read_size_from_ = nullptr;  ///< For messages.
};

/// Removes the --local-rank or --local_rank that torch.distributed.launch adds, and returns its value or -1.
LOCKSTEP_DETAIL_COLD inline int strip_local_rank(int& argc, char** argv) noexcept {
  int local_rank = -1;
  int kept = std::min(argc, 1);
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    const std::string_view flag = word.substr(0, word.find('='));
    std::optional<long long> value;
    if (flag == "--local-rank" || flag == "--local_rank") {
      if (flag != word) {
        value = parse_integer(word.substr(flag.size() + 1));
      } else if (i + 1 < argc && parse_integer(argv[i + 1])) {
        value = parse_integer(argv[++i]);
      }
    }
    if (value) {
      local_rank = static_cast<int>(std::clamp<long long>(*value, -1, most_ranks));
    } else {
      argv[kept++] = argv[i];
    }
  }
  if (kept < argc) argv[kept] = nullptr;
  argc = kept;
  return local_rank;
}

}  // namespace lockstep::detail
