// A launcher's variables describe one rank, but every process below it inherits them. The first process to join a job
// with them takes that rank, and says so in one more variable. To the processes below that one, they are then unset.
// A wrapper script takes nothing, and a process keeps its rank across `exec` and from one job to the next.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/environment.hpp"

namespace lockstep::detail {

/// "pid:hash," for each kind of launcher: who took the rank, and what its variables were.
constexpr const char* taken_ranks_variable = "LOCKSTEP_RANK_TAKEN";

/// Like `setenv`, but other threads may read the environment or start programs meanwhile: no list is changed or freed.
LOCKSTEP_DETAIL_COLD inline void export_variable(const char* name, const std::string& value) {
  struct environment {
    const environment* earlier;
    std::string setting;
    std::vector<char*> entries;
  };
  static std::atomic<environment*> latest{nullptr};
  const std::string prefix = concat(name, "=");
  auto* const made = new environment{latest, prefix + value, {}};
  latest = made;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::string_view(*entry).substr(0, prefix.size()) != prefix) made->entries.push_back(*entry);
  }
  made->entries.push_back(made->setting.data());
  made->entries.push_back(nullptr);
  __atomic_store_n(&environ, made->entries.data(), __ATOMIC_RELEASE);
}

class taken_ranks {
 public:
  LOCKSTEP_DETAIL_COLD explicit taken_ranks(environment_reader all = environment_reader(), pid_t self = ::getpid())
      : all_(std::move(all)) {
    const std::string marks = all_.text(taken_ranks_variable);
    auto earlier = split_text(marks, ',');
    earlier.resize(launchers.size());
    for (std::size_t kind = 0; kind < launchers.size(); ++kind) {
      std::uint64_t hash = 0;
      bool is_set = false;
      for (const std::string_view name : split_text(launchers[kind].variables, ' ')) {
        const std::string value = all_.text(std::string(name).c_str());
        hash = fold_text(hash, value + "\n");
        is_set = is_set || !value.empty();
      }
      for (const std::string_view name : split_text(launchers[kind].job_variables, ' ')) {
        hash = fold_text(hash, all_.text(std::string(name).c_str()) + "\n");
      }
      // Variables that have changed come from a launcher that the rank has started.
      const std::string own = concat(self, ":", hash);
      const bool is_taken = split_text(earlier[kind], ':').back() == concat(hash) && earlier[kind] != own;
      if (is_taken) hidden_ += concat(launchers[kind].variables, " ");
      if (is_set) marks_ += is_taken ? std::string(earlier[kind]) : own;
      marks_ += ",";
    }
  }

  /// Whether this process is below one that has taken a rank.
  bool any() const noexcept { return hidden_.size() > 1; }

  /// The environment without the variables of those ranks. It borrows this object.
  environment_reader own_variables() const {
    return environment_reader([this](const char* name) {
      return hidden_.find(concat(" ", name, " ")) == std::string::npos ? all_.value(name) : nullptr;
    });
  }

  /// The value that says that this process has taken whatever rank was free.
  const std::string& marks() const noexcept { return marks_; }

  void take() const {
    if (all_.text(taken_ranks_variable) != marks_) export_variable(taken_ranks_variable, marks_);
  }

 private:
  struct launcher_variables {
    std::string_view variables;      ///< Those that make a process a rank.
    std::string_view job_variables;  ///< Those that only tell one job from another.
  };

  static constexpr std::array<launcher_variables, 7> launchers{{
      {"LOCKSTEP_LAUNCHER_SOCKET LOCKSTEP_SURVIVAL_SOCKET", ""},
      {"RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE TORCHELASTIC_RUN_ID",
       "MASTER_ADDR MASTER_PORT TORCHELASTIC_ERROR_FILE"},
      {"OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE OMPI_MCA_ess_base_jobid"},
      {"PMI_RANK PMI_SIZE MPI_LOCALRANKID", "PMI_FD PMI_PORT"},
      {"SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_PROCID SLURM_JOB_ID SLURM_STEP_ID"},
      {"PMIX_RANK PALS_RANKID PMI_ID", "PMIX_NAMESPACE PALS_APID PMI_PORT"},
      {"PET_NNODES SM_HOSTS", "PET_NODE_RANK SM_CURRENT_HOST"},
  }};

  environment_reader all_;
  std::string hidden_ = " ";
  std::string marks_;
};

}  // namespace lockstep::detail
