// The whole of a program's `main`: start or join the ranks, run the body on each, and report a failure once.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <type_traits>
#include <vector>

#include "lockstep/detail/launch/supervisor.hpp"
#include "lockstep/job.hpp"

namespace lockstep {
namespace detail {

using rank_body = std::function<int(job&)>;

struct rank_end {
  int status = 0;
  std::exception_ptr thrown;
  std::optional<fault> cause;
};

inline rank_end run_rank(job& member, const rank_body& body) {
  rank_end end;
  try {
    end.status = body(member);
  } catch (const std::exception& failure) {
    end.thrown = std::current_exception();
    member.fail(failure);
  } catch (...) {
    end.thrown = std::current_exception();
    member.fail(error(error_kind::rank_lost, "threw something that is not a std::exception"));
  }
  // Rank 0 may wait long for the others, and its output should not.
  std::fflush(stdout);
  job_state& state = state_of(member);
  // The other hosts' launchers cannot see this status, and must agree on whether to restart.
  if (end.status != 0 && !state.single_host) {
    member.fail(error(error_kind::rank_lost, concat("returned status ", end.status)));
  }
  state.leave();
  if (state.monitor.failed()) {
    end.cause = state.monitor.cause();
    if (end.status == 0) end.status = 1;
  }
  return end;
}

/// Jobs for `ranks` threads of this process, already connected.
inline std::vector<std::unique_ptr<job>> make_thread_jobs(int ranks, const job_options& options, voice out) {
  if (ranks < 1 || ranks > most_ranks)
    throw error(error_kind::usage, concat("a job has from 1 to ", most_ranks, " ranks"));
  const auto count = static_cast<std::size_t>(ranks);
  launch_environment launch;
  launch.size = ranks;
  const auto seats = assign_seats(std::vector<rank_hello>(count, introduce(launch)), 0);
  std::vector<meeting> meetings(count);
  for (std::size_t rank = 1; rank < count; ++rank) {
    fd_pair ends = make_socket_pair();
    meetings[0].links.emplace_back(std::move(ends.first));
    meetings[rank].links.emplace_back(std::move(ends.second));
  }
  std::vector<std::unique_ptr<job>> jobs;
  for (std::size_t rank = 0; rank < count; ++rank, ++launch.rank) {
    meetings[rank].seat = seats[rank];
    jobs.push_back(std::make_unique<job>(rank_origin{launch, options, out, std::move(meetings[rank])}));
  }
  return jobs;
}

/// Rank 0 is the calling thread.
inline std::vector<rank_end> run_thread_ranks(int ranks, const job_options& options, voice out, const rank_body& body) {
  const auto jobs = make_thread_jobs(ranks, options, out);
  std::vector<rank_end> ends(jobs.size());
  std::vector<std::thread> threads;
  try {
    for (std::size_t rank = 1; rank < jobs.size(); ++rank) {
      threads.emplace_back([&, rank] { ends[rank] = run_rank(*jobs[rank], body); });
    }
  } catch (const std::system_error& failure) {
    jobs[0]->fail(error(error_kind::system, concat("cannot start a thread for every rank: ", failure.what())));
  }
  ends[0] = run_rank(*jobs[0], body);
  for (std::thread& thread : threads) thread.join();
  return ends;
}

/// Joins every rank, then throws the first cause: the very exception, if a rank's body threw it. With
/// `options.quiet` it prints nothing at all.
inline void run_on_threads(int ranks, const job_options& options, const std::function<void(job&)>& body) {
  voice out;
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
  constexpr const char* link = "/proc/self/exe";
  std::array<char, 4096> path{};
  const bool named = ::readlink(link, path.data(), path.size() - 1) > 0 && ::access(path.data(), X_OK) == 0;
  return named ? path.data() : link;
}

/// MPICH's launcher lets a job run on when a rank fails outside MPI, so one that is busy or stopped would stay for
/// ever. This asks it to end them, once those that can have had a moment to unwind.
inline void abort_through_hydra() noexcept {
  const auto fd = static_cast<int>(parse_integer(environment_reader().text("PMI_FD")).value_or(-1));
  std::fflush(nullptr);
  pause_for(1);
  constexpr std::string_view request = "cmd=abort exitcode=1\n";
  ::send(fd, request.data(), request.size(), MSG_NOSIGNAL);
}

inline int run_program(int argc, char** argv, const job_options& options, const rank_body& body) noexcept {
  try {
    std::vector<char*> words(argv, argv + argc);
    rank_origin origin = origin_of_process(options, strip_local_rank(argc, words.data()));
    if (options.ranks < 0) throw error(error_kind::usage, concat("cannot start ", options.ranks, " ranks"));
    if (origin.launch.launcher != launcher_kind::none || options.ranks <= 1) {
      job member(std::move(origin));
      const rank_end end = run_rank(member, body);
      if (end.cause && member.size() > 1 && state_of(member).launch.launcher == launcher_kind::hydra) {
        std::atexit(abort_through_hydra);
      }
      return end.status;
    }
    if (options.threads) {
      int status = 0;
      for (const rank_end& end : run_thread_ranks(options.ranks, options, {}, body)) {
        if (status == 0) status = end.status;
      }
      return status;
    }
    launch_plan plan;
    plan.timeout_seconds = options.timeout_seconds;
    plan.program = own_executable();
    plan.arguments.assign(words.begin(), words.begin() + argc);
    plan.local_size = options.ranks;
    return supervise(std::move(plan));
  } catch (const std::exception& failure) {
    voice_of_process().tell(failure.what(), true);
    return 1;
  }
}

}  // namespace detail

/// Runs `body(job&)` on every rank, and returns the status for `main` to return: the body's own if it returns an
/// int, and non-zero if the job failed, whose cause has then been printed once.
///
/// Under a launcher, this process is one rank. Otherwise it starts `options.ranks` copies of this program with the
/// same arguments and waits for them, so whatever `main` does before `run` happens in each of those too. With
/// `options.threads` the ranks are threads, which call `body` at the same time.
template <class Body>
int run(int argc, char** argv, const job_options& options, Body&& body) {
  static_assert(std::is_invocable_v<Body&, job&>, "the body of lockstep::run must take a lockstep::job&");
  return detail::run_program(argc, argv, options, [&body](job& member) -> int {
    if constexpr (std::is_void_v<std::invoke_result_t<Body&, job&>>) {
      body(member);
      return 0;
    } else {
      return body(member);
    }
  });
}

template <class Body>
int run(int argc, char** argv, Body&& body) {
  return run(argc, argv, job_options{}, std::forward<Body>(body));
}

}  // namespace lockstep
