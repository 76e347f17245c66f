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

enum class launcher_kind : std::uint8_t { none, lockstep, torchrun, by_hand, open_mpi, hydra, slurm };

constexpr int default_master_port = 29500;
constexpr std::size_t longest_token = 1024;
constexpr std::size_t longest_host_name = 255;

struct launch_environment {
  launcher_kind launcher = launcher_kind::none;
  int rank = 0;
  int size = 1;
  int local_rank = -1;  ///< -1 where the launcher does not say.
  int local_size = -1;  ///< Likewise.
  std::string master_address;
  int master_port = 0;
  bool store_holds_port = false;  ///< torchrun's store listens on the master port.
  bool port_was_chosen = false;   ///< By the user, who should hear if something else has it.
  std::string job_name;           ///< The same on every rank, and different in other jobs.
  std::string token;
  int idle_slurm_tasks = 0;    ///< Allocated by sbatch, but not started by srun.
  bool is_below_rank = false;  ///< Another job's rank started this process.

  bool under_mpirun() const noexcept { return launcher == launcher_kind::open_mpi || launcher == launcher_kind::hydra; }
};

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

  /// Launchers nest, so the innermost that is likely comes first.
  LOCKSTEP_DETAIL_COLD launch_environment launch() const {
    launch_environment found;
    const bool torch_variables = has("RANK") && has("WORLD_SIZE");
    if (torch_variables && (has("LOCKSTEP_LAUNCHER_SOCKET") || has("TORCHELASTIC_RUN_ID"))) {
      read_torch(found);
    } else {
      read_cluster_launcher(found);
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
    // Not strtod, which follows the locale and admits NaN.
    const auto parts = split_text(value, '.');
    const std::string fraction = parts.size() == 2 ? concat(parts[1], "000000").substr(0, 6) : "0";
    const auto whole = parts[0].empty() ? 0 : parse_integer(parts[0]).value_or(-1);
    if (parts.size() <= 2 && whole >= 0 && value.find_first_not_of("0123456789.") == std::string::npos) {
      const double seconds = static_cast<double>(whole) + static_cast<double>(*parse_integer(fraction)) / 1e6;
      if (seconds > 0) return std::min(seconds, longest);
    }
    refuse("LOCKSTEP_TIMEOUT", "it must be a positive number of seconds, such as 600 or 2.5");
  }

  /// The outermost level of OMP_NUM_THREADS, or 0.
  int requested_threads() const {
    const std::string value = text("OMP_NUM_THREADS");
    return static_cast<int>(std::clamp(parse_integer(split_text(value, ',').front()).value_or(0), 0LL, 1LL << 16U));
  }

 private:
  bool has(const char* name) const { return !text(name).empty(); }

  [[noreturn]] void refuse(const char* name, const std::string& reason) const {
    throw error(error_kind::launch, concat(name, " is '", text(name).substr(0, 200), "', but ", reason));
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
    } else if (has("MPI_LOCALRANKID") || ((has("PMI_RANK") || has("PMI_SIZE")) && !has("SLURM_STEP_NUM_TASKS"))) {
      found.launcher = launcher_kind::hydra;
      read_ranks(found, "PMI_RANK", "PMI_SIZE");
      read_local_ranks(found, "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
    } else if (has("SLURM_STEP_NUM_TASKS") && !(has("SLURM_PTY_PORT") && typed_at_a_shell())) {
      read_slurm(found);
    } else if (const auto tasks = parse_integer(text("SLURM_NTASKS")); tasks > 1 && tasks <= most_ranks) {
      found.idle_slurm_tasks = static_cast<int>(*tasks);
    }
  }

  /// The shell of `srun -n 4 --pty bash` has the variables of task 0, but no other task runs what is typed there.
  /// Such a shell gives each command a process group of its own.
  static bool typed_at_a_shell() noexcept {
    return ::getpgrp() != ::getsid(0) && unique_fd(::open("/dev/tty", O_RDONLY | O_CLOEXEC));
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
    // Not the restart count, which differs between hosts.
    found.job_name = concat(text("TORCHELASTIC_RUN_ID"), "/", text("MASTER_PORT"));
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
    if (has("MASTER_ADDR")) found.master_address = text("MASTER_ADDR");
    std::string& address = found.master_address;
    if (address.size() > 2 && address.front() == '[' && address.back() == ']') {
      address = address.substr(1, address.size() - 2);
    }
    require_host_name("MASTER_ADDR", address);
    // It must fit the message with which a rank introduces itself.
    if (found.job_name.size() > longest_token) found.job_name = concat(fold_text(0, found.job_name));
    if (has("MASTER_PORT")) found.master_port = number("MASTER_PORT", 1, 65535);
    if (found.master_port == 0) found.master_port = default_master_port;
    found.token = text("LOCKSTEP_TOKEN");
    if (found.token.size() > longest_token) {
      throw error(error_kind::launch, concat("LOCKSTEP_TOKEN is longer than ", longest_token, " bytes"));
    }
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
