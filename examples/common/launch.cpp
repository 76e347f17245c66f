#include "common/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>
#include <system_error>

#include "lockstep/lockstep.hpp"

namespace trainer {
namespace {

#ifdef TRAINER_HAS_UCX
constexpr bool has_ucx = true;
#else
constexpr bool has_ucx = false;
#endif

// Below this, a rank spends longer on its gradients' traffic than on its samples.
constexpr std::uint64_t least_samples_per_rank = 32;

/// Returns the number of GPUs to use, which is 0 on the CPU.
int choose_device(options& shared, const backends& built) {
  if (shared.device == "cpu") return 0;
  const int gpus = lockstep::available_gpus();
  if (shared.device == "cuda" && gpus == 0) {
    throw std::invalid_argument("--device cuda: no GPU was found; check nvidia-smi, or use --device cpu");
  }
  if (shared.device == "cuda" && !built.cuda) {
    throw std::invalid_argument(std::string("--device cuda: this program was built without ") + built.cuda_needs +
                                "; install them and rebuild");
  }
  shared.device = gpus > 0 && built.cuda ? "cuda" : "cpu";
  return shared.device == "cuda" ? gpus : 0;
}

lockstep::job_options plan_job(const options& shared, int gpus) {
  lockstep::job_options plan;
  plan.threads = shared.threads;
  std::uint64_t ranks = shared.ranks;
  if (ranks == 0) {
    const auto devices = static_cast<std::uint64_t>(gpus > 0 ? gpus : lockstep::available_cores());
    const std::uint64_t shares = std::max<std::uint64_t>(shared.batch_size / least_samples_per_rank, 1);
    ranks = gpus > 0 ? devices : std::min(shares * shared.ranks_per_share + shared.servers, devices);
    ranks = std::max(ranks, shared.servers + 1);
    if (ranks < devices) plan.note = "by default at most one rank per 32 samples of the batch";
    for (; shared.ranks_divide % ranks != 0; --ranks) {
      plan.note = "by default the number of ranks divides " + std::to_string(shared.ranks_divide);
    }
    if (const std::uint64_t multiple = shared.ranks_multiple; ranks % multiple != 0) {
      ranks = std::max(ranks - ranks % multiple, multiple);
      plan.note = "by default the number of ranks is a multiple of " + std::to_string(multiple);
    }
  }
  plan.ranks = static_cast<int>(ranks);
  return plan;
}

/// So that a mistyped path costs no training.
void require_writable(std::filesystem::path path, bool is_folder) {
  std::error_code ignored;
  if (is_folder && !path.has_filename()) path = path.parent_path();
  const std::filesystem::file_status found = std::filesystem::status(path, ignored);
  if (exists(found) && !(is_folder ? is_directory(found) : is_regular_file(found))) {
    throw std::invalid_argument("--save " + path.string() + ": that is not a " + (is_folder ? "folder" : "file"));
  }
  const std::filesystem::path folder = is_directory(found) ? path : path.has_parent_path() ? path.parent_path() : ".";
  if (::access((folder / ".").c_str(), W_OK) != 0) {
    const std::string cause = std::generic_category().message(errno);
    throw std::invalid_argument("--save " + path.string() + ": cannot write in " + folder.string() + ": " + cause);
  }
}

/// MPI's launchers, and srun with a --mpi plug-in, tell a rank its number. Those that torchrun starts under them only
/// inherit that.
bool was_started_by_mpi() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  const std::array names{"PMIX_RANK", "PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK", "PALS_RANKID"};
  return std::any_of(names.begin(), names.end(), is_set) && !is_set("TORCHELASTIC_RUN_ID");
}

int run_rank(lockstep::job& job, const options& shared, const backends& built) {
  if (!shared.checkpoint.empty()) job.catch_sigterm();
  if (job.rank() == 0 && !shared.save.empty()) require_writable(shared.save, shared.weights_are_folders);
  if (shared.device == "cuda") return built.cuda(job);
  if (job.local_size() < job.size() && built.mpi && (was_started_by_mpi() || !has_ucx)) return built.mpi(job);
  return built.host(job);
}

}  // namespace

int launch(int argc, char** argv, command_line& flags, options& shared, const backends& built,
           const std::function<void()>& check) {
  lockstep::job_options plan;
  std::string refusal;
  try {
    if (!flags.parse(argc, argv)) return 0;
    if (!shared.weights_are_folders && !shared.save.empty() && shared.save == shared.checkpoint)
      throw std::invalid_argument("--save names a file and --checkpoint a folder; give them different paths");
    if (check) check();
    plan = plan_job(shared, choose_device(shared, built));
  } catch (const std::exception& failure) {
    refusal = failure.what();
  }
  plan.survive = shared.survives;
  // Under a launcher every rank finds the same bad flag. Thrown inside the job, it is reported once.
  return lockstep::run(argc, argv, plan, [&](lockstep::job& job) {
    if (!refusal.empty()) throw lockstep::error(lockstep::error_kind::usage, refusal);
    if (shared.survives && flags.given("--commit-every") && !job.can_survive() && job.rank() == 0) {
      std::fprintf(stderr, "warning: --commit-every has no effect: %s lockstep-run --min-ranks M\n",
                   was_started_by_mpi() ? "under MPI a job cannot go on without a rank; start it with" : "it needs");
    }
    return run_rank(job, shared, built);
  });
}

}  // namespace trainer
