// One rank's membership of a job, whatever started it, and the whole of a program's `main`.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/access.hpp"
#include "lockstep/detail/base/data_waits.hpp"
#include "lockstep/detail/base/sampler_record.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

namespace detail {
class job_runtime;
}  // namespace detail

struct job_options {
  /// How long start-up or a collective may wait. 0 means LOCKSTEP_TIMEOUT, or else 600.
  double timeout_seconds = 0;
  /// Print no start-up line.
  bool quiet = false;
  /// How many ranks `run` starts when no launcher has. With 0 or 1 this process is the only rank. Under Kubeflow and
  /// SageMaker it counts this host's ranks of a job on all of their hosts, unless PET_NPROC_PER_NODE gives a number.
  int ranks = 0;
  /// Those ranks are threads of this process.
  bool threads = false;
  /// Appended to the start-up line.
  std::string note;
  /// Under `lockstep-run --min-ranks`, `run` calls the body again when a rank is lost, in the same process and with a
  /// new job of the ranks that remain. The body then gets its state back from `checkpoint::load`. Only `run` reads it.
  bool survive = false;
};

/// Every rank makes one. A communicator, replica or checkpoint that outlives it can be destroyed, and throws if used.
/// A process that a rank forks is no member: its calls throw, and nothing that it destroys affects the job.
class job {
 public:
  /// Joins the job of whichever launcher started this process, or is a job of one. Blocks until every rank has
  /// joined. Throws at the deadline, and if the launcher's variables contradict each other.
  explicit job(const job_options& options = {});

  /// The same, and removes torch.distributed.launch's --local-rank from the arguments.
  job(int& argc, char** argv, const job_options& options = {});

  job(const job&) = delete;
  job& operator=(const job&) = delete;

  /// Leaves the job, or fails it if an exception is passing. Rank 0, a rank that catches SIGTERM, and any rank of a
  /// job on several hosts block until the others have left or the job has failed.
  ~job();

  // These five are local, and do not block.
  global_rank rank() const noexcept { return rank_; }
  int size() const noexcept;

  /// Among the ranks of this host. The job spans hosts exactly when `local_size() != size()`.
  lockstep::local_rank local_rank() const noexcept;
  int local_size() const noexcept;

  /// How many threads this rank should compute with: OMP_NUM_THREADS, or else its share of the cores.
  /// `cuda::connect` may lower that share.
  int threads() const noexcept;

  /// Whether `job_options::survive` is in force, which takes `lockstep-run --min-ranks`. The same on every rank. Local.
  bool can_survive() const noexcept;

  /// Fails the job: the cause is printed once, and every rank's current or next call throws it. Any one rank may
  /// call it, from any thread. It does not block, and does nothing if the job has already failed.
  void fail(const std::exception& cause) noexcept;

  /// From now until the job ends, SIGTERM does not end this process. Instead `step_result::stop_requested()` becomes
  /// true on every rank at the same step; save, and return 143. The earlier disposition is restored when the job ends.
  /// Local, and it does not block. Every rank that may get the signal calls it; a second call does nothing.
  void catch_sigterm() noexcept;

  /// Whether this rank has caught one, for a rank that takes no steps, such as a server. Ranks hear of it at different
  /// times, so agree on it before you act. Local, and it does not block.
  bool sigterm_received() const noexcept;

 private:
  friend struct detail::access;
  friend auto data_wait_listener_of(const job& owner) noexcept { return owner.recorder(); }
  friend const auto& sampler_record_of(const job& owner) noexcept { return owner.samplers_; }

  job(std::in_place_t /*tag*/, std::shared_ptr<detail::job_runtime> runtime);
  std::shared_ptr<detail::data_wait_listener> recorder() const noexcept;
  global_rank find_rank() const noexcept;

  std::shared_ptr<detail::job_runtime> state_;
  global_rank rank_ = find_rank();
  std::shared_ptr<detail::sampler_record> samplers_ = std::make_shared<detail::sampler_record>();
  int exceptions_at_start_ = std::uncaught_exceptions();
};

namespace detail {

using rank_body = std::function<int(job&)>;
using rank_starter = int(int argc, char** argv, const job_options& options, const rank_body& body);

int start_ranks(int argc, char** argv, const job_options& options, const rank_body& body);
/// `starter` is `start_ranks`. A program without options passes null, and so does not compile a launcher.
int run_program(int argc, char** argv, const job_options& options, const rank_body& body,
                rank_starter* starter) noexcept;

template <class Body>
rank_body with_status(Body& body) noexcept {
  static_assert(std::is_invocable_v<Body&, job&>, "the body of lockstep::run must take a lockstep::job&");
  return [&body](job& member) -> int {
    if constexpr (std::is_void_v<std::invoke_result_t<Body&, job&>>) {
      body(member);
      return 0;
    } else {
      return body(member);
    }
  };
}

/// Joins every rank, then throws the first cause: the very exception, if a rank's body threw it. With
/// `options.quiet` it prints nothing at all.
void run_on_threads(int ranks, const job_options& options, const std::function<void(job&)>& body);

}  // namespace detail

/// Runs `body(job&)` on every rank, and returns the status for `main` to return: the body's own if it returns an
/// int, and non-zero if the job failed, whose cause has then been printed once. It blocks, and does not throw.
///
/// Under a launcher, this process is one rank. Otherwise it starts `options.ranks` copies of this program with the
/// same arguments and waits for them, so whatever `main` does before `run` happens in each of those too. With
/// `options.threads` the ranks are threads, which call `body` at the same time. A program may call `run` again, as in a
/// sweep, and each body runs once: see docs/launching.md. A forked child that returns from `body` exits there.
template <class Body>
int run(int argc, char** argv, const job_options& options, Body&& body) {
  return detail::run_program(argc, argv, options, detail::with_status(body), detail::start_ranks);
}

template <class Body>
int run(int argc, char** argv, Body&& body) {
  return detail::run_program(argc, argv, {}, detail::with_status(body), nullptr);
}

/// The processors that this process may use, within its affinity mask and its cgroup's quota. At least 1. Local.
int available_cores();

/// The NVIDIA GPUs that this process may use: 0 without a driver, or if it does not answer within a minute.
/// It leaves CUDA uninitialised in this process. Local.
int available_gpus();

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/job.ipp"
#endif
