// What a `job` owns: the rank's membership, its end of the control connection, its recorder and its hooks.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "lockstep/detail/group/exit_hooks.hpp"
#include "lockstep/detail/group/idle_polls.hpp"
#include "lockstep/detail/group/membership.hpp"
#include "lockstep/detail/group/mpi_exit.hpp"
#include "lockstep/detail/group/rank_origin.hpp"
#include "lockstep/detail/os/sigterm.hpp"
#include "lockstep/detail/rendezvous/larger_job.hpp"
#include "lockstep/detail/rendezvous/rendezvous.hpp"
#include "lockstep/detail/trace/recorder.hpp"

namespace lockstep::detail {

/// Its groups own it too, so they may outlive the job. The bodies that are not here are in api/runtime.ipp.
class job_runtime : public std::enable_shared_from_this<job_runtime> {
 public:
  /// Blocks until every rank has joined, unless only MPI can tell the ranks where rank 0 is.
  LOCKSTEP_DETAIL_COLD explicit job_runtime(rank_origin origin)
      : membership_(std::move(origin.launch), origin.met.has_value()),
        settings_(std::move(origin.settings)),
        handover_(std::move(origin.handover)),
        survival_(std::move(origin.survival)),
        monitor_(membership_.rank(), membership_.size(),
                 environment_reader().timeout_seconds(settings_.timeout_seconds), with_sigterm(origin.out)) {
    start_report(origin.out);
    try {
      meet(origin);
    } catch (const error& failure) {
      // A rank that was turned away is none of this job's.
      report_->note_failure(fault_of(failure, -1), failure.kind() != error_kind::launch);
      report_->conclude();
      throw;
    }
  }

  const detail::membership& membership() const noexcept { return membership_; }
  detail::membership& membership() noexcept { return membership_; }
  detail::monitor& monitor() noexcept { return monitor_; }
  detail::recorder& recorder() noexcept { return recorder_; }
  detail::exit_hooks& exit_hooks() noexcept { return exit_hooks_; }
  detail::idle_polls& idle_polls() noexcept { return idle_polls_; }
  /// The address of this rank's control connection to another host. Empty if it has none.
  const std::string& outward_address() const noexcept { return outward_address_; }
  const std::string& note() const noexcept { return settings_.note; }
  /// Only where the ranks are threads.
  thread_handover& handover() const noexcept { return *handover_; }
  /// Null unless the program has opted in, and its launcher has --min-ranks.
  survivor* survival() const noexcept { return survival_.get(); }

  /// False only under mpirun on several hosts without MASTER_ADDR, until `meet_through`.
  bool has_met() const { return membership_.size() == 1 || monitor_.started(); }

  LOCKSTEP_DETAIL_COLD void meet_through(const outside_broadcast& broadcast);

  /// Before `leave`: what the rank ends with, for the report.
  void note_status(int status) noexcept { status_ = status; }

  /// An owner for a group. It also keeps the `job` that `run` made, to which a communicator refers.
  std::shared_ptr<job_runtime> share() {
    const std::shared_ptr<void> handle = handle_.lock();
    return handle ? std::shared_ptr<job_runtime>(handle, this) : shared_from_this();
  }
  void set_handle(const std::shared_ptr<void>& job) noexcept { handle_ = job; }

  LOCKSTEP_DETAIL_COLD void catch_sigterm() noexcept {
    if (monitor_.failed() || sigterm_.is_catching()) return;
    sigterm_.start();
    monitor_.notify_launcher(rank_notice::kind::catches_sigterm);
  }
  bool catches_sigterm() const noexcept { return sigterm_.is_catching(); }
  /// Whether this process has had SIGTERM since it began to catch it. Any thread may ask, at every step.
  bool sigterm_received() const noexcept { return sigterm_.received(); }

  /// 1 for the job's first `connect`, then 2, and so on.
  std::uint64_t number_connection() noexcept { return ++connections_; }

  /// The object of this name that all of the rank's groups share. It is made if nobody owns one.
  template <class Shared, class... Arguments>
  std::shared_ptr<Shared> shared(const std::string& name, Arguments&&... arguments) {
    const std::lock_guard lock(shared_mutex_);
    auto found = std::static_pointer_cast<Shared>(shared_[name].lock());
    if (!found) shared_[name] = found = std::make_shared<Shared>(std::forward<Arguments>(arguments)...);
    return found;
  }

  /// Rank 0 prints the start-up line, the first time. `setting` is such as "cpu, MPI" or "2 x H100, NCCL 2.28.9".
  LOCKSTEP_DETAIL_COLD void announce(std::string_view setting, int gpus_present) {
    const detail::membership& own = membership_;
    if (own.rank() != 0 || settings_.quiet || announced_.exchange(true)) return;
    monitor_.warn(concat(counted(own.size(), "rank"), own.ranks_are_threads() ? " (threads)" : "",
                         own.single_host() ? "" : concat(" on ", counted(own.hosts(), "host")), ", ", setting, ", ",
                         counted(own.threads(), "thread"), own.size() > 1 ? " each" : "",
                         own.gpu_node() < 0 ? "" : concat(", rank 0 with its GPU on NUMA node ", own.gpu_node()),
                         note().empty() ? "" : "; ", note(), idle_hint(gpus_present)));
    if (own.threads() > own.cores()) {
      monitor_.warn(concat("warning: OMP_NUM_THREADS is ", own.threads(), ", but this host has ",
                           counted(own.host_cores(), "core"), " for ", counted(own.local_size(), "rank"),
                           "; unset it, or set it to ", own.cores()));
    }
  }

  /// On several hosts every rank waits for the rest, so that all launchers agree on whether the job succeeded. So does
  /// one that `stops` for SIGTERM, since other launchers end a job at the first status that is not 0, and
  /// one that may be needed to go on without another.
  LOCKSTEP_DETAIL_COLD void leave(bool stops = false) noexcept {
    if (monitor_.is_forked()) return;
    const int status = status_ == 0 && sigterm_received() ? stopped_status : status_;
    exit_hooks_.leave(monitor_, *report_, status, stops || !membership_.single_host() || survival_ != nullptr);
    stuck_rank_guard_.note_leaving();
    sigterm_.stop();
  }

 private:
  notifier with_sigterm(notifier out) const noexcept {
    out.sigterm = &sigterm_;
    return out;
  }

  LOCKSTEP_DETAIL_COLD void start_report(const notifier& out);

  LOCKSTEP_DETAIL_COLD void meet(rank_origin& origin) {
    const launch_environment& launch = membership_.launch();
    if (origin.met) {
      join(std::move(*origin.met));
    } else if (survival_ && launch.size > 1) {
      // Another launcher may be waiting for a silent host before it places its ranks.
      const double timeout = monitor_.timeout_seconds() + deadline_margin;
      join(rendezvous(launch, timeout, [this] { survival_->require_standing_job(); }).meet());
    } else if (launch.size == 1) {
      origin.out.tell_joining(launch.rank, false);
      join({{}, assign_ranks({introduce(launch)}, 0).front()});
    } else if (rendezvous::needs_mpi(launch)) {
      rank_assignment guess;
      guess.host_cores = count_cores();
      guess.cores = guess.host_cores / std::max(launch.local_size, 1);
      membership_.assign(guess);
    } else {
      origin.out.tell_joining(launch.rank, true);
      try {
        join(rendezvous(launch, monitor_.timeout_seconds()).meet());
      } catch (const error& failure) {
        stuck_rank_guard_.note_failure(failure.kind());
        throw;
      }
      origin.out.tell_joining(launch.rank, false);
    }
  }

  LOCKSTEP_DETAIL_COLD void join(meeting met) {
    membership_.assign(met.assignment);
    const detail::membership& own = membership_;
    // Our launcher, and `run` for threads, see the environment as it was before the ranks' variables were set.
    if (own.rank() == 0 && !own.ranks_are_threads() && own.launch().launcher != launcher_kind::lockstep) {
      warn_of_larger_job({own.size(), own.hosts(), own.launch().has_launcher_per_host() ? own.hosts() : own.size()});
    }
    if (own.size() == 1) return;
    for (std::size_t link = 0; link < met.links.size() && !own.single_host() && outward_address_.empty(); ++link)
      outward_address_ = outward_address_of(met.links[link].interest().fd);
    monitor_.start(std::move(met.links), met.assignment.printing_rank, met.assignment.backup_printing_rank);
  }

  LOCKSTEP_DETAIL_COLD std::string idle_hint(int gpus_present) const {
    const launch_environment& launch = membership_.launch();
    if (launch.is_below_rank && launch.launcher == launcher_kind::none) {
      return concat("; a rank of another job started it, so it ignores that launcher unless ", taken_ranks_variable,
                    " is unset");
    }
    if (survival_ && survival_->place().facts.recoveries != 0) return {};
    const int devices = gpus_present > 0 ? gpus_present : membership_.host_cores();
    if (gpus_present > 0 ? devices <= membership_.local_size() : launch.size > 1 || devices == 1) return {};
    return concat("; this host has ", counted(devices, gpus_present > 0 ? "GPU" : "core"),
                  ": for a rank on each, start it with lockstep-run --nproc-per-node ", devices);
  }

  detail::membership membership_;
  const job_settings settings_;
  const std::shared_ptr<thread_handover> handover_;
  const std::shared_ptr<survivor> survival_;
  sigterm_catcher sigterm_;
  // The monitor's thread uses these two.
  detail::recorder recorder_;
  std::unique_ptr<report_agent> report_;
  detail::monitor monitor_;
  stuck_rank_guard stuck_rank_guard_{monitor_, membership_.launch()};
  detail::idle_polls idle_polls_{monitor_};
  std::string outward_address_;
  detail::exit_hooks exit_hooks_;
  int status_ = 0;
  std::atomic<std::uint64_t> connections_{0};
  std::atomic<bool> announced_{false};
  std::mutex shared_mutex_;
  std::map<std::string, std::weak_ptr<void>> shared_;
  std::weak_ptr<void> handle_;

  /// A forked child never destroys this, since the monitor's threads may have been changing it.
  std::shared_ptr<job_runtime> self_in_child_;
  fork_hook on_fork_{[this] {
    if (monitor_.belongs_to_one_process()) self_in_child_ = weak_from_this().lock();
  }};
};

}  // namespace lockstep::detail
