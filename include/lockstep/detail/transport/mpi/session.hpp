// A job's use of MPI: starting it if the program has not, checking that it agrees with the job on who the ranks are,
// and keeping to the thread level that it has granted.
#pragma once

#include <mpi.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/transport/mpi/watchdog.hpp"

namespace lockstep::detail {

inline void check_mpi(monitor& job, int code, const char* function) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  job.raise(error(error_kind::system, concat(function, " failed: ", text.data())));
}

inline bool mpi_is_finalized() noexcept {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// One for each job of more than one rank, shared by all of its groups, and kept until the job ends.
class mpi_session {
 public:
  /// On every rank. Afterwards MPI runs, `ranks` is known to match the job, and the job's monitor is watching.
  static std::shared_ptr<mpi_session> join(job_runtime& job, MPI_Comm ranks) {
    if (mpi_is_finalized()) {
      job.monitor().raise(error(error_kind::launch,
                                "MPI has been finalized, and cannot start twice: a program that runs several jobs must "
                                "call MPI_Init_thread and MPI_Finalize itself"));
    }
    auto session = job.shared<mpi_session>("MPI", job);
    require_same_ranks(job, ranks);
    if (!job.has_met()) meet(job, ranks);
    if (!session->is_kept_.exchange(true)) keep(session, job);
    return session;
  }

  /// For a job of one, which does not start MPI. If the program has, MPI may know of a launcher that the job does not.
  static void require_no_other_ranks(job_runtime& job, MPI_Comm ranks) {
    int started = 0;
    MPI_Initialized(&started);
    if (started == 0 || mpi_is_finalized() || ranks == MPI_COMM_NULL || job.membership().ranks_are_threads()) return;
    int size = 0;
    check_mpi(job.monitor(), MPI_Comm_size(ranks, &size), "MPI_Comm_size");
    if (size == 1) return;
    job.monitor().raise(error(
        error_kind::launch,
        concat("the MPI communicator has ", size, " ranks, but this is a job of one, since no variable that lockstep ",
               "knows describes them: export RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or pass MPI_COMM_SELF")));
  }

  explicit mpi_session(job_runtime& job) : monitor_(job.monitor()) {
    int started = 0;
    MPI_Initialized(&started);
    if (started == 0) start(job);
    MPI_Query_thread(&thread_level_);
  }

  bool allows_threads() const noexcept { return thread_level_ == MPI_THREAD_MULTIPLE; }

  /// A group may be dropped on any thread. Where MPI does not allow that now, MPI_Finalize frees the communicator.
  void free(MPI_Comm ranks) noexcept {
    if (ranks == MPI_COMM_NULL || monitor_.failed() || mpi_is_finalized()) return;
    if (!allows_threads() && (!is_main_thread() || !try_to_take())) return;
    MPI_Comm_free(&ranks);
    give_back();
  }

  /// After a failure, a group has left transfers behind whose memory may be gone. Any MPI call could write there.
  void abandon() noexcept { is_abandoned_ = true; }
  bool is_abandoned() const noexcept { return is_abandoned_; }

  /// Held around a group's MPI calls. It fails the job where MPI does not allow this thread in now.
  class turn {
   public:
    explicit turn(mpi_session& session) : session_(session.allows_threads() ? nullptr : &session) {
      if (session_ != nullptr) session_->enter();
    }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() {
      if (session_ != nullptr) session_->give_back();
    }

   private:
    mpi_session* session_;
  };

 private:
  /// MPI deletes the attributes of MPI_COMM_SELF first of all in MPI_Finalize, which the program may call at any time.
  struct finalize_gate {
    std::mutex mutex;
    bool closed = false;

    static int close(MPI_Comm /*self*/, int /*key*/, void* attribute, void* /*extra*/) {
      const std::unique_ptr<std::shared_ptr<finalize_gate>> gate(
          static_cast<std::shared_ptr<finalize_gate>*>(attribute));
      const std::lock_guard lock((*gate)->mutex);
      (*gate)->closed = true;
      return MPI_SUCCESS;
    }
  };

  void start(job_runtime& job) {
    const launch_environment& launch = job.membership().launch();
    if (!launch.under_mpirun() && launch.launcher != launcher_kind::slurm) {
      monitor_.raise(error(error_kind::launch,
                           "lockstep::mpi::connect needs ranks that MPI has started, and MPI did not start these: use "
                           "lockstep::ucx::connect, or start the program with mpirun or with srun --mpi=pmix"));
    }
    int provided = 0;
    const mpi_watchdog deadline(monitor_, "MPI_Init_thread");
    check_mpi(monitor_, MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
    // MPI_Finalize waits for every rank, so after a failure it would never return.
    job.exit_hooks().after_success([&watcher = monitor_] {
      const mpi_watchdog last_deadline(watcher, "MPI_Finalize");
      if (!mpi_is_finalized()) MPI_Finalize();
    });
  }

  static void require_same_ranks(job_runtime& job, MPI_Comm ranks) {
    int rank = -1;
    int size = 0;
    if (ranks != MPI_COMM_NULL) {
      check_mpi(job.monitor(), MPI_Comm_rank(ranks, &rank), "MPI_Comm_rank");
      check_mpi(job.monitor(), MPI_Comm_size(ranks, &size), "MPI_Comm_size");
    }
    if (rank == job.membership().rank() && size == job.membership().size()) return;
    job.monitor().raise(error(
        error_kind::launch,
        concat("is one of ", job.membership().size(), " in the job, but rank ", rank, " of ", size,
               " in the MPI communicator: use the mpirun of the MPI library that the program was built with, or srun "
               "--mpi=pmix, and a communicator of all ranks in the same order")));
  }

  static void meet(job_runtime& job, MPI_Comm ranks) {
    job.meet_through([&](std::string& address) {
      const mpi_watchdog deadline(job.monitor(), "the MPI_Bcast by which the ranks meet");
      auto length = static_cast<int>(address.size());
      check_mpi(job.monitor(), MPI_Bcast(&length, 1, MPI_INT, 0, ranks), "MPI_Bcast");
      address.resize(static_cast<std::size_t>(length));
      check_mpi(job.monitor(), MPI_Bcast(address.data(), length, MPI_CHAR, 0, ranks), "MPI_Bcast");
    });
  }

  /// For the rest of the job. The polls also move the program's own messages while it waits in one of our calls.
  static void keep(const std::shared_ptr<mpi_session>& session, job_runtime& job) {
    job.exit_hooks().keep(session);
    const auto gate = std::make_shared<finalize_gate>();
    int key = MPI_KEYVAL_INVALID;
    check_mpi(job.monitor(), MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize_gate::close, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(job.monitor(), MPI_Comm_set_attr(MPI_COMM_SELF, key, new std::shared_ptr<finalize_gate>(gate)),
              "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
    session->idle_polling_ = job.idle_polls().add([gate, &own = *session] {
      const std::lock_guard lock(gate->mutex);
      if (!gate->closed) own.poll();
    });
  }

  /// Where MPI allows this thread in now.
  void poll() noexcept {
    const auto probe = [] {
      int found = 0;
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
    };
    if (allows_threads() || user_.load() == std::this_thread::get_id()) return probe();
    // At that level a thread of the program's may be in MPI, whatever thread this is.
    if (thread_level_ == MPI_THREAD_SERIALIZED || !is_main_thread() || !try_to_take()) return;
    probe();
    give_back();
  }

  static bool is_main_thread() noexcept {
    int is_main = 1;
    MPI_Is_thread_main(&is_main);
    return is_main != 0;
  }

  bool try_to_take() noexcept {
    std::thread::id nobody;
    return user_.compare_exchange_strong(nobody, std::this_thread::get_id());
  }
  void give_back() noexcept { user_ = std::thread::id(); }

  void enter() {
    constexpr const char* fix = "; ask MPI_Init_thread for MPI_THREAD_MULTIPLE, or use all groups from the main thread";
    const char* const granted = thread_level_ == MPI_THREAD_SERIALIZED ? "MPI_THREAD_SERIALIZED"
                                : thread_level_ == MPI_THREAD_FUNNELED ? "MPI_THREAD_FUNNELED"
                                                                       : "MPI_THREAD_SINGLE";
    if (!try_to_take()) {
      monitor_.raise(
          error(error_kind::usage,
                concat("two threads use MPI communicators at once, but MPI has granted only ", granted, fix)));
    }
    if (thread_level_ == MPI_THREAD_SERIALIZED || has_warned_ || is_main_thread()) return;
    has_warned_ = true;
    monitor_.warn(concat(
        "warning: a thread other than the main one uses an MPI communicator, but MPI has granted only ", granted, fix));
  }

  monitor& monitor_;
  int thread_level_ = MPI_THREAD_SINGLE;
  std::atomic<bool> is_kept_{false};
  std::atomic<bool> is_abandoned_{false};
  std::atomic<std::thread::id> user_{std::thread::id()};  // only where MPI does not allow threads
  bool has_warned_ = false;
  subscription idle_polling_;
};

}  // namespace lockstep::detail
