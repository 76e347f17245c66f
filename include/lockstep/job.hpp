// One rank's membership of a job, whatever started it.
#pragma once

#include <exception>
#include <functional>
#include <string>
#include <string_view>

#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/os/gpu_count.hpp"
#include "lockstep/detail/rendezvous/rendezvous.hpp"
#include "lockstep/detail/trace/recorder.hpp"
#include "lockstep/detail/trace/step_timer.hpp"

namespace lockstep {

struct job_options {
  /// How long start-up or a collective may wait. 0 means LOCKSTEP_TIMEOUT, or else 600.
  double timeout_seconds = 0;
  /// Print no start-up line.
  bool quiet = false;
  /// How many ranks `run` starts when no launcher has. With 0 or 1 this process is the only rank.
  int ranks = 0;
  /// Those ranks are threads of this process.
  bool threads = false;
  /// Appended to the start-up line.
  std::string note;
};

class job;

namespace detail {

/// All that is known of a rank before it meets the others.
struct rank_origin {
  launch_environment launch;
  job_options options;
  voice out;
  std::optional<meeting> met;  ///< Threads are introduced by their parent.
};

inline voice voice_of_process() {
  voice out;
  out.launcher_socket = find_launcher_socket(environment_reader().text("LOCKSTEP_LAUNCHER_SOCKET"));
  return out;
}

inline rank_origin origin_of_process(const job_options& options, int local_rank_flag) {
  fill_standard_descriptors();
  rank_origin origin{environment_reader().launch(), options, voice_of_process(), {}};
  launch_environment& launch = origin.launch;
  // A rank that was started by hand may well outlive its shell.
  if (launch.launcher != launcher_kind::none && launch.launcher != launcher_kind::by_hand) {
    origin.out.launcher_process = ::getppid();
  }
  if (launch.local_rank < 0 && local_rank_flag < launch.size) launch.local_rank = local_rank_flag;
  return origin;
}

/// What the library's other layers see of a job.
struct job_state {
  explicit job_state(rank_origin origin)
      : launch(std::move(origin.launch)),
        options(std::move(origin.options)),
        monitor(calls, launch.rank, launch.size, environment_reader().timeout_seconds(options.timeout_seconds),
                origin.out),
        control(monitor, launch.rank, launch.size),
        ranks_are_threads(origin.met.has_value()) {
    if (origin.met) {
      take_seat(std::move(*origin.met));
    } else if (launch.size == 1) {
      take_seat({{}, assign_seats({introduce(launch)}, 0).front()});
    } else if (rendezvous::needs_mpi(launch)) {
      take_provisional_seat();
    } else {
      origin.out.tell_joining(launch.rank, true);
      take_seat(rendezvous(launch, monitor.timeout_seconds()).meet());
      origin.out.tell_joining(launch.rank, false);
    }
  }

  /// False only under mpirun on several hosts without MASTER_ADDR, until `meet_through`.
  bool has_met() const { return launch.size == 1 || monitor.started(); }

  void meet_through(const outside_broadcast& broadcast) {
    take_seat(rendezvous(launch, monitor.timeout_seconds()).meet_through(broadcast));
  }

  /// Rank 0 prints the start-up line, the first time. `devices` is such as "cpu" or "2 x H100".
  void announce(std::string_view devices, std::string_view transport, int gpus_present = 0) {
    training.devices = devices;
    training.transport = transport;
    training.numbers.gpus = gpus_present;
    if (launch.rank != 0 || options.quiet || std::exchange(announced_, true)) return;
    std::string line =
        concat(counted(launch.size, "rank"), ranks_are_threads ? " (threads)" : "",
               single_host ? "" : concat(" on ", counted(std::max(seat.hosts, 2), "host")), ", ", devices, ", ",
               transport, ", ", counted(threads, "thread"), launch.size > 1 ? " each" : "");
    if (!options.note.empty()) line += "; " + options.note;
    monitor.warn(line + idle_hint(gpus_present));
    if (threads > std::max(seat.cores, 1)) {
      monitor.warn(concat("warning: OMP_NUM_THREADS is ", threads, ", but this host has ",
                          counted(seat.host_cores, "core"), " for ", counted(seat.local_size, "rank"),
                          "; unset it, or set it to ", std::max(seat.cores, 1)));
    }
  }

  /// On several hosts every rank waits for the rest, so that all launchers agree on whether the job succeeded.
  void leave() noexcept {
    std::string words;
    warn_of_failure([&] { words = parting_words != nullptr ? std::exchange(parting_words, nullptr)(*this) : ""; });
    std::vector<std::string> heard = monitor.leave(!single_host || after_success, words);
    if (const auto hear = std::exchange(hear_parting_words, nullptr); hear && launch.rank == 0 && !monitor.failed()) {
      warn_of_failure([&] {
        heard.resize(static_cast<std::size_t>(launch.size));
        heard[0] = std::move(words);
        hear(heard);
      });
    }
    if (after_success && !monitor.failed()) warn_of_failure(std::exchange(after_success, nullptr));
  }

  const launch_environment launch;
  const job_options options;
  call_log calls;
  detail::monitor monitor;
  detail::control control;
  rank_seat seat;
  std::uint64_t connections = 0;  ///< How many communicators have been made.
  int threads = 1;
  bool single_host = true;
  bool ranks_are_threads;
  bool oversubscribed = false;  ///< This host has more ranks than cores.
  int spare_cores = 0;          ///< This rank's cores beyond its compute threads.
  /// Runs once every rank has left without a fault. It is for what would block otherwise, such as MPI_Finalize.
  std::function<void()> after_success;
  std::optional<subscription> idle_polling;  ///< Of MPI, which may owe the others a message after its last call.
  mutable step_timer timer;
  training_facts training;
  /// A rank's parting words go to rank 0 with its notice that it is leaving, so they need no collective.
  std::string (*parting_words)(job_state&) = nullptr;
  void (*hear_parting_words)(const std::vector<std::string>&) = nullptr;

 private:
  template <class Action>
  void warn_of_failure(const Action& action) const noexcept {
    try {
      action();
    } catch (const std::exception& failure) {
      monitor.warn(concat("warning: ", failure.what()));
    }
  }

  void adopt(const rank_seat& given) {
    seat = given;
    // The launcher's word stands, so that one machine can play several hosts.
    if (launch.local_size > 0) seat.local_size = launch.local_size;
    if (launch.local_rank >= 0) seat.local_rank = launch.local_rank;
    seat.local_rank %= seat.local_size;
    single_host = seat.local_size == launch.size;
    oversubscribed = seat.cores == 0;
    const int requested = environment_reader().requested_threads();
    threads = requested > 0 ? requested : std::max(seat.cores, 1);
    spare_cores = std::max(seat.cores - threads, 0);
  }

  void take_seat(meeting met) {
    adopt(met.seat);
    if (launch.size > 1) monitor.start(std::move(met.links), seat.speaker, seat.deputy);
  }

  void take_provisional_seat() {
    rank_seat guess;
    guess.host_cores = available_cores();
    guess.cores = guess.host_cores / std::max(launch.local_size, 1);
    adopt(guess);
  }

  std::string idle_hint(int gpus_present) const {
    if (launch.idle_slurm_tasks > launch.size) {
      return concat("; Slurm allocated ", launch.idle_slurm_tasks, " tasks: start the program with srun to use them");
    }
    const int devices = gpus_present > 0 ? gpus_present : seat.host_cores;
    if (gpus_present > 0 ? devices <= seat.local_size : launch.size > 1 || devices == 1) return {};
    return concat("; this host has ", counted(devices, gpus_present > 0 ? "GPU" : "core"),
                  ": for a rank on each, start it with lockstep-run --nproc-per-node ", devices);
  }

  bool announced_ = false;
};

job_state& state_of(job& owner) noexcept;

}  // namespace detail

/// Every rank makes one, and keeps it for longer than its communicators.
class job {
 public:
  /// Joins the job of whichever launcher started this process, or is a job of one. Blocks until every rank has
  /// joined, and throws at the deadline.
  explicit job(const job_options& options = {}) : job(detail::origin_of_process(options, -1)) {}

  /// The same, and removes torch.distributed.launch's --local-rank from the arguments.
  job(int& argc, char** argv, const job_options& options = {})
      : job(detail::origin_of_process(options, detail::strip_local_rank(argc, argv))) {}

  explicit job(detail::rank_origin origin) : state_(std::move(origin)) {}

  job(const job&) = delete;
  job& operator=(const job&) = delete;

  /// Leaves the job, or fails it if an exception is passing. Rank 0, and any rank of a job on several hosts, blocks
  /// until the others have left or the job has failed.
  ~job() {
    if (size() > 1 && std::uncaught_exceptions() > exceptions_at_start_) {
      fail(error(error_kind::rank_lost, "left the job with an exception; pass it to job.fail() to show it here"));
    }
    state_.leave();
  }

  global_rank rank() const noexcept { return global_rank(state_.launch.rank); }
  int size() const noexcept { return state_.launch.size; }

  /// Among the ranks of this host. The job spans hosts exactly when `local_size() != size()`.
  lockstep::local_rank local_rank() const noexcept { return lockstep::local_rank(state_.seat.local_rank); }
  int local_size() const noexcept { return state_.seat.local_size; }

  /// How many threads this rank should compute with: OMP_NUM_THREADS, or else its share of the cores.
  int threads() const noexcept { return state_.threads; }

  /// Fails the job: the cause is printed once, and every rank's current or next call throws it. Any one rank may
  /// call it, from any thread. It does not block, and does nothing if the job has already failed.
  void fail(const std::exception& cause) noexcept {
    detail::fault found = detail::fault_of(cause, size() > 1 ? rank().value() : -1);
    found.thrown_on = rank().value();
    state_.monitor.complain(found);
  }

 private:
  friend detail::job_state& detail::state_of(job& owner) noexcept;
  friend detail::span_listener* span_listener_of(const job& owner) noexcept { return &owner.state_.timer; }

  detail::job_state state_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

inline detail::job_state& detail::state_of(job& owner) noexcept { return owner.state_; }

}  // namespace lockstep
