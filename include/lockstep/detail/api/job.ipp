// The bodies of job.hpp.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "lockstep/detail/api/runtime.ipp"
#include "lockstep/detail/launch/run_calls.hpp"
#include "lockstep/detail/os/gpu_count.hpp"
#include "lockstep/detail/report/last_word.hpp"

namespace lockstep {
namespace detail {

inline job_settings settings_of(const job_options& options) {
  return {options.timeout_seconds, options.quiet, options.note};
}

struct rank_end {
  int status = 0;
  std::exception_ptr thrown;
  std::optional<fault> cause;
  int returned = 0;  ///< By the body, whatever became of the job.
};

/// What follows `run` in `main` is the rank's business, so a child that it has forked ends where its body does.
[[noreturn]] LOCKSTEP_DETAIL_COLD inline void exit_forked_child(const rank_end& end, const std::string& thrown) {
  if (end.thrown) print_notice(concat("process ", ::getpid(), ", which a rank has forked, ends: ", thrown));
  std::fflush(stdout);
  ::_exit(end.thrown ? 1 : end.status);
}

LOCKSTEP_DETAIL_COLD inline void warn_of_lost_steps(job_runtime& runtime) {
  const survivor* const survival = runtime.survival();
  if (survival == nullptr || !survival->has_trained() || !survival->place().stored.empty() ||
      runtime.membership().rank() != 0)
    return;
  runtime.monitor().warn(
      "warning: the failed job had committed nothing, so training begins again, and whatever outlives the body gets "
      "its steps twice; call checkpoint::commit every few steps");
}

LOCKSTEP_DETAIL_COLD inline void note_steps(job_runtime& runtime) {
  if (runtime.survival() == nullptr) return;
  for (const auto& each : runtime.recorder().records()) {
    if (const auto record = each->glance(); record && record->facts.steps != 0) runtime.survival()->note_training();
  }
}

LOCKSTEP_DETAIL_COLD inline rank_end run_rank(std::shared_ptr<job_runtime> state, const rank_body& body) {
  job_runtime& runtime = *state;
  const std::shared_ptr<job> member = access::make_unique<job>(std::in_place, std::move(state));
  runtime.set_handle(member);
  if (runtime.membership().ranks_are_threads()) runtime.monitor().set_rank_thread();
  warn_of_lost_steps(runtime);
  rank_end end;
  std::string thrown = "threw something that is not a std::exception";
  try {
    end.status = end.returned = body(*member);
  } catch (const std::exception& failure) {
    end.thrown = std::current_exception();
    thrown = failure.what();
    member->fail(failure);
  } catch (...) {
    end.thrown = std::current_exception();
    member->fail(error(error_kind::rank_lost, thrown));
  }
  if (runtime.monitor().is_forked()) exit_forked_child(end, thrown);
  // Rank 0 may wait long for the others, and its output should not.
  std::fflush(stdout);
  const bool stops = end.status == stopped_status;
  // The other hosts' launchers cannot see this status, and must agree on whether to restart or go on.
  if (end.status != 0 && !stops && (!runtime.membership().single_host() || runtime.survival() != nullptr)) {
    member->fail(error(error_kind::rank_lost, concat("returned status ", end.status)));
  }
  runtime.note_status(end.status);
  runtime.leave(stops);
  if (runtime.monitor().failed()) {
    end.cause = runtime.monitor().cause();
    note_steps(runtime);
    if (end.status == 0 || stops) end.status = 1;
  }
  runtime.monitor().end();
  return end;
}

/// Rank 0 is the calling thread.
LOCKSTEP_DETAIL_COLD inline std::vector<rank_end> run_thread_ranks(int ranks, const job_options& options, notifier out,
                                                                   const rank_body& body) {
  std::vector<rank_origin> origins = origins_of_threads(ranks, settings_of(options), out);
  std::vector<std::shared_ptr<job_runtime>> runtimes(origins.size());
  for (std::size_t rank = 0; rank < origins.size(); ++rank) {
    runtimes[rank] = std::make_shared<job_runtime>(std::move(origins[rank]));
  }
  std::vector<rank_end> ends(origins.size());
  const auto run = [&](std::size_t rank) { ends[rank] = run_rank(std::move(runtimes[rank]), body); };
  std::vector<std::thread> threads(origins.size());
  try {
    for (std::size_t rank = 1; rank < threads.size(); ++rank) threads[rank] = std::thread([&run, rank] { run(rank); });
  } catch (const std::system_error& failure) {
    runtimes[0]->monitor().report(
        error(error_kind::system, concat("cannot start a thread for every rank: ", failure.what())));
  }
  run(0);
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  return ends;
}

LOCKSTEP_DETAIL_API void run_on_threads(int ranks, const job_options& options, const std::function<void(job&)>& body) {
  notifier out;
  out.silent = options.quiet;
  const auto ends = run_thread_ranks(ranks, options, out, [&](job& member) {
    body(member);
    return 0;
  });
  for (const rank_end& end : ends) {
    if (!end.cause) continue;
    const auto thrower = static_cast<std::size_t>(end.cause->thrown_on);
    if (thrower < ends.size() && ends[thrower].thrown) std::rethrow_exception(ends[thrower].thrown);
    throw end.cause->as_error();
  }
}

/// By its real path where it still has one, so that `ps` shows the ranks under the program's name.
inline std::string own_executable() {
  constexpr const char* self = "/proc/self/exe";
  std::array<char, 4096> path{};
  const bool named = ::readlink(self, path.data(), path.size() - 1) > 0 && ::access(path.data(), X_OK) == 0;
  return named ? path.data() : self;
}

/// Output that a full disk has swallowed must not pass for success. A pipe that its reader has closed may.
LOCKSTEP_DETAIL_COLD inline int checked_for_lost_output(int status) {
  struct stat facts{};
  if (std::ferror(stdout) == 0 || ::fstat(STDOUT_FILENO, &facts) != 0) return status;
  const bool is_full_device = S_ISCHR(facts.st_mode) && ::write(STDOUT_FILENO, "", 0) < 0 && errno == ENOSPC;
  if (!S_ISREG(facts.st_mode) && !is_full_device) return status;
  print_notice("some output could not be written to stdout: its disk is full, or the file is over a limit");
  std::clearerr(stdout);
  return status == 0 ? 1 : status;
}

inline run_calls::request request_of(const job_options& options) noexcept {
  return options.threads && options.ranks > 1 ? -options.ranks : options.ranks;
}

/// Kubeflow's number counts for more than the program's, as a launcher's does.
LOCKSTEP_DETAIL_COLD inline int ranks_to_start(const launch_environment& launch, const job_options& options) {
  if (launch.launcher != launcher_kind::none) return 0;
  const auto settings = cluster_settings(launch);
  const int given = settings ? read_ranks_per_host(*settings) : 0;
  return given > 0 ? given : options.ranks;
}

LOCKSTEP_DETAIL_API int start_ranks(int argc, char** argv, const job_options& options, const rank_body& body) {
  launch_plan plan;
  const launch_environment launch = origin_of_process({}, -1).launch;
  plan.local_size = ranks_to_start(launch, options);
  if (const auto settings = cluster_settings(launch)) plan.hosts = host_plan_reader(*settings).read();
  if (options.threads && plan.hosts.most_hosts == 1) {
    warn_of_larger_job({plan.local_size, 1, 1}, plan.hosts);
    int status = 0;
    for (const rank_end& end : run_thread_ranks(plan.local_size, options, {}, body)) {
      if (status == 0 || (status == stopped_status && end.status != 0)) status = end.status;
    }
    return checked_for_lost_output(status);
  }
  run_calls& calls = run_calls::of_process();
  plan.timeout_seconds = options.timeout_seconds;
  plan.program = own_executable();
  for (int i = 0; i < argc; ++i) plan.arguments.emplace_back(argv[i]);
  plan.run_calls = calls.begin_launch(run_calls::name_of(body.target_type()));
  launch_result result = reporting::supervise_with_report(std::move(plan));
  if (result.calls.empty() && result.status == 0 && calls.has_calls_to_skip()) {
    throw error(error_kind::launch,
                "the ranks ended before they reached this call of run; they run main again, which must make the same "
                "calls there, where available_cores() is only a rank's share");
  }
  if (result.calls.empty()) result.calls.push_back(0);
  result.calls.back() = result.status;
  return calls.end_launch(request_of(options), std::move(result.calls));
}

LOCKSTEP_DETAIL_COLD inline rank_end run_process_rank(rank_origin origin, const rank_body& body) {
  const bool shares_hydra = origin.launch.launcher == launcher_kind::hydra && origin.launch.size > 1;
  rank_end end = run_rank(std::make_shared<job_runtime>(with_other_hosts(std::move(origin))), body);
  if (end.cause && shares_hydra) set_hydra_abort_at_exit(true);
  end.status = checked_for_lost_output(end.status);
  return end;
}

/// Runs the body in one job after another, until one of them ends well or the launcher has no further one.
LOCKSTEP_DETAIL_COLD inline int run_surviving_rank(const rank_origin& started, const rank_body& body) {
  const auto survival = std::make_shared<survivor>(started.out.survival_socket);
  started.out.tell_joining(started.launch.rank, false);
  for (rank_end end;;) {
    const survival_message::kind word = survival->await_job();
    if (word == survival_message::kind::finished && survival->place().facts.number == 0) {
      print_notice(
          "warning: this process replaces a lost rank, so it skips a call of run that is over, and lacks whatever that "
          "body left in memory");
    }
    if (word == survival_message::kind::finished) return end.returned;
    if (word != survival_message::kind::placed) return 1;
    try {
      end = run_process_rank(
          {survival->launch_from(started.launch), started.settings, started.out, std::nullopt, nullptr, survival},
          body);
    } catch (const error& failure) {
      end = {1, nullptr, fault_of(failure, -1)};
      started.out.tell(*end.cause, true);
    }
    if (!end.cause) survival->tell_finished();
    if (!end.cause || is_beyond_recovery(*end.cause)) return end.status;
  }
}

LOCKSTEP_DETAIL_COLD inline void opt_in_to_survival(rank_origin& origin) {
  origin.out.survival_socket = find_launcher_socket(taken_ranks().own_variables().text(survival_socket_variable));
  if (!origin.launch.under_mpirun()) return;
  origin.out.loss_hint = "; under MPI a job cannot go on without a rank, but under lockstep-run --min-ranks it can";
}

LOCKSTEP_DETAIL_COLD inline int run_self_started_rank(rank_origin origin, const std::string& history,
                                                      run_calls::request asked, const rank_body& body) {
  run_calls& calls = run_calls::of_process();
  if (const auto status = calls.skip_or_enter(history, run_calls::name_of(body.target_type()), asked)) return *status;
  if (const auto last = calls.last_status()) origin.out.notify(origin.launch.rank, rank_notice::kind::calls_run, *last);
  calls.note_end(1, true);  // Stands if the job cannot start.
  const rank_end end = run_process_rank(std::move(origin), body);
  calls.note_end(end.status, end.cause.has_value());
  return end.status;
}

LOCKSTEP_DETAIL_API int run_program(int argc, char** argv, const job_options& options, const rank_body& body,
                                    rank_starter* starter) noexcept {
  const run_calls::request asked = request_of(options);
  int status = 1;
  try {
    std::vector<char*> words(argv, argv + argc);
    rank_origin origin = origin_of_process(settings_of(options), strip_local_rank(argc, words.data()));
    const std::string history = environment_reader().text(run_calls_variable);
    const bool is_self_started = !history.empty() && origin.out.is_child_of_launcher();
    if (options.ranks < 0) throw error(error_kind::usage, concat("cannot start ", options.ranks, " ranks"));
    if (is_self_started) return run_self_started_rank(std::move(origin), history, asked, body);
    if (options.survive) opt_in_to_survival(origin);
    if (const auto finished = run_calls::of_process().take_finished(asked)) {
      status = *finished;
    } else if (origin.out.survival_socket >= 0) {
      status = run_surviving_rank(origin, body);
    } else if (starter != nullptr && ranks_to_start(origin.launch, options) > 1) {
      status = starter(argc, words.data(), options, body);
    } else {
      status = run_process_rank(std::move(origin), body).status;
    }
  } catch (const std::exception& failure) {
    notifier_of_process().tell(failure.what(), true);
  }
  // A rank refuses such a call before it counts it.
  if (options.ranks >= 0) run_calls::of_process().record(run_calls::name_of(body.target_type()), asked, status);
  return status;
}

}  // namespace detail

LOCKSTEP_DETAIL_API job::job(std::in_place_t /*tag*/, std::shared_ptr<detail::job_runtime> runtime)
    : state_(std::move(runtime)) {}

LOCKSTEP_DETAIL_API job::job(const job_options& options)
    : state_(std::make_shared<detail::job_runtime>(
          detail::with_other_hosts(detail::origin_of_process(detail::settings_of(options), -1)))) {}

LOCKSTEP_DETAIL_API job::job(int& argc, char** argv, const job_options& options)
    : state_(std::make_shared<detail::job_runtime>(detail::with_other_hosts(
          detail::origin_of_process(detail::settings_of(options), detail::strip_local_rank(argc, argv))))) {}

LOCKSTEP_DETAIL_API job::~job() {
  if (size() > 1 && std::uncaught_exceptions() > exceptions_at_start_) {
    fail(error(error_kind::rank_lost, "left the job with an exception; pass it to job.fail() to show it here"));
  }
  if (std::uncaught_exceptions() > exceptions_at_start_) state_->note_status(1);
  state_->leave(state_->catches_sigterm());
  if (!state_->monitor().is_forked()) state_->monitor().end();
}

LOCKSTEP_DETAIL_API global_rank job::find_rank() const noexcept { return global_rank(state_->membership().rank()); }
LOCKSTEP_DETAIL_API int job::size() const noexcept { return state_->membership().size(); }
LOCKSTEP_DETAIL_API local_rank job::local_rank() const noexcept {
  return lockstep::local_rank(state_->membership().local_rank());
}
LOCKSTEP_DETAIL_API int job::local_size() const noexcept { return state_->membership().local_size(); }
LOCKSTEP_DETAIL_API int job::threads() const noexcept { return state_->membership().threads(); }
LOCKSTEP_DETAIL_API std::shared_ptr<detail::data_wait_listener> job::recorder() const noexcept {
  return {state_, &state_->recorder()};
}

LOCKSTEP_DETAIL_API bool job::can_survive() const noexcept { return state_->survival() != nullptr; }

LOCKSTEP_DETAIL_API void job::fail(const std::exception& cause) noexcept {
  detail::fault found = detail::fault_of(cause, size() > 1 ? rank().value() : -1);
  found.thrown_on = rank().value();
  state_->monitor().report(found);
}

LOCKSTEP_DETAIL_API void job::catch_sigterm() noexcept { state_->catch_sigterm(); }

LOCKSTEP_DETAIL_API bool job::sigterm_received() const noexcept { return state_->sigterm_received(); }

LOCKSTEP_DETAIL_API int available_cores() { return detail::count_cores(); }
LOCKSTEP_DETAIL_API int available_gpus() { return detail::count_gpus(); }

}  // namespace lockstep
