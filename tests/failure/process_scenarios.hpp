// Programs that fork, start other programs, call `run` again, are pre-empted, or keep things beyond their job.
#pragma once

#include <spawn.h>
#include <sys/wait.h>

#include <optional>

#include "failure/scenarios.hpp"
#include "support/internals.hpp"

namespace scenario {

using shared_floats = std::vector<float, lockstep::host::allocator<float>>;
using replica_type = lockstep::data_parallel<lockstep::host::transport>;

inline std::string variable(const char* name) { return lockstep::detail::environment_reader().text(name); }

inline int status_of_child(pid_t child) {
  int raw = 0;
  while (::waitpid(child, &raw, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
}

/// It is announced as ranks are, so that `ranks_are_gone` covers it.
inline pid_t fork_idle_worker() {
  const pid_t worker = ::fork();
  if (worker == 0) {
    for (;;) ::pause();
  }
  say(concat("joined as a worker, pid ", worker));
  return worker;
}

template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
  } catch (const lockstep::error& failure) {
    return concat(failure.kind() == lockstep::error_kind::usage ? "refused: " : "failed: ", failure.what());
  }
  return "WRONG: it was allowed";
}

inline int fetch_index(std::uint64_t index) { return static_cast<int>(index); }
inline std::size_t count_samples(std::vector<int>&& samples) { return std::vector(std::move(samples)).size(); }

inline auto make_loader(const lockstep::job& job) {
  const auto batches = lockstep::batch_sampler(job, 1000, 10).epoch(0);
  using loader_type =
      lockstep::loader<std::decay_t<decltype(batches)>, decltype(&fetch_index), decltype(&count_samples)>;
  return std::make_unique<loader_type>(job, batches, fetch_index, count_samples, lockstep::loader_options{2, 4});
}

/// Steps until any rank has had SIGTERM. Rank 0 then saves for longer than a failed job's ranks are left alone.
inline int be_preempted(lockstep::job& job, const std::string& variant) {
  const test::side_channel everyone(job);
  job.catch_sigterm();
  const pid_t worker = variant == "worker" ? fork_idle_worker() : 0;
  everyone.broadcast();
  say(concat("training ", job.rank().value()));
  for (bool stops = false; !stops || variant == "deaf"; pause_for(0.01)) {
    const auto flags = everyone.all_gather(lockstep::detail::access::state(job)->sigterm_received() ? "stop" : "");
    stops = std::count(flags.begin(), flags.end(), "stop") != 0;
  }
  say(concat("saving ", job.rank().value()));
  if (variant == "full" && job.rank() == 0) throw lockstep::error(lockstep::error_kind::data, "the disk is full");
  for (int slice = 0; job.rank() == 0 && slice < 15; ++slice) pause_for(0.1);
  if (worker != 0 && ::waitpid(worker, nullptr, WNOHANG) != 0) say("WRONG: the worker did not outlast the signal");
  if (worker != 0 && job.rank() == 0 && ::kill(worker, SIGTERM) == 0)
    say(concat("ended with ", status_of_child(worker)));
  say(concat("saved ", job.rank().value()));
  return 143;
}

/// Rank 1 forks children that misbehave in each way, while a step is under way and another thread is busy.
inline int fork_children(lockstep::job& job) {
  auto world = lockstep::host::connect(job);
  const lockstep::host::allocator<float> allocator(world);
  shared_floats gradient(100'000, 1, allocator);
  std::vector<float> weight(gradient.size());
  lockstep::parameters parameters;
  parameters.add("w", weight, gradient);
  replica_type replica(world, parameters);
  const auto loader = make_loader(job);
  replica.begin(lockstep::mean_over(1));
  if (job.rank() == 1) {
    std::atomic<bool> busy{true};
    auto beside = std::make_unique<std::thread>([&] {
      while (busy) lockstep::detail::make_pipe();
    });
    for (int round = 0; round < 40; ++round) {
      const pid_t child = ::fork();
      if (child != 0) {
        const int expected = round % 4 == 1 ? 1 : 5;
        if (const int status = status_of_child(child); status != expected) say(concat("WRONG status ", status));
        continue;
      }
      std::ignore = beside.release();
      if (round % 4 == 0) return 5;
      if (round % 4 == 1) throw std::runtime_error("the worker is on fire");
      if (round % 4 == 2) {
        say(refusal_of([&] { world.barrier(); }));
        say(refusal_of([&] { replica.finish(); }));
        say(refusal_of([&] { lockstep::host::connect(job); }));
        say(refusal_of([&] { loader->next(); }));
        job.fail(std::runtime_error("WRONG: a worker has failed the job"));
        return 5;
      }
      gradient = shared_floats(allocator);
      const shared_floats own(100'000, 9, allocator);
      std::exit(own.back() == 9 ? 5 : 6);
    }
    busy = false;
    beside->join();
  }
  replica.finish();
  const shared_floats next(100'000, allocator);
  if (gradient != shared_floats(gradient.size(), 1)) say("WRONG DATA in the gradient");
  checked_step(world, 0);
  say(concat("done ", job.rank().value()));
  return 0;
}

/// Rank 0 runs `command` in each of the usual ways, between two collectives.
inline void run_programs(lockstep::job& job, std::string command) {
  auto world = lockstep::host::connect(job);
  world.barrier();
  if (job.rank() == 0) {
    std::string shell = "/bin/sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), command.data(), nullptr};
    say(concat("system gave ", std::system(command.c_str())));            // NOLINT(*-command-processor, *-env33-c)
    say(concat("popen gave ", ::pclose(::popen(command.c_str(), "w"))));  // NOLINT(*-command-processor, *-env33-c)
    pid_t child = 0;
    ::posix_spawn(&child, shell.c_str(), nullptr, nullptr, arguments.data(), environ);
    say(concat("spawn gave ", status_of_child(child)));
    child = ::fork();
    if (child == 0) ::_exit(::execv(shell.c_str(), arguments.data()));
    say(concat("exec gave ", status_of_child(child)));
  }
  checked_step(world, 0);
  say(concat("finished ", job.rank().value(), ", RANK is '", variable("RANK"), "'"));
}

/// A trial for each word of a list such as "2,2f,3s,2t": its ranks, and whether it fails, returns a status or has
/// threads.
inline int sweep(int argc, char** argv, const std::string& trials) {
  int trial = 0;
  std::string statuses;
  for (const std::string_view word : lockstep::detail::split_text(trials, ',')) {
    if (word == "parent-ends" && variable("RANK").empty()) return 0;
    if (word == "ranks-end" && !variable("RANK").empty()) return 0;
    lockstep::job_options options;
    options.ranks = 1;
    if (word == "parent-prepares" && variable("RANK").empty())
      lockstep::run(argc, argv, options, [](lockstep::job&) { say("prepared"); });
    if (word.size() > 2) continue;
    options.ranks = word[0] - '0';
    options.threads = word.back() == 't';
    options.quiet = true;
    statuses += concat(" ", lockstep::run(argc, argv, options, [&](lockstep::job& job) {
                         auto world = lockstep::host::connect(job);
                         world.barrier();
                         if (job.rank() == 0) say(concat("trial ", trial, " on ", job.size()));
                         if (word.back() == 'f' && job.rank() == 1) throw std::runtime_error("this trial diverges");
                         world.barrier();
                         return word.back() == 's' ? 3 : 0;
                       }));
    ++trial;
  }
  if (variable("RANK").empty()) say("statuses" + statuses);
  return 0;
}

/// Everything is declared in `main`, and the replica is left in the middle of a step.
inline int outlive(int argc, char** argv, const lockstep::job_options& options) {
  std::vector<float> weight(4);
  std::optional<shared_floats> gradient;
  std::optional<lockstep::host::communicator> world;
  std::optional<replica_type> idle;
  std::optional<replica_type> busy;
  decltype(make_loader(world->job())) loader;
  const int status = lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    world = lockstep::host::connect(job);
    loader = make_loader(job);
    gradient.emplace(4, 1.0F, lockstep::host::allocator<float>(*world));
    lockstep::parameters parameters;
    parameters.add("w", weight, *gradient);
    idle.emplace(*world, parameters).synchronize(lockstep::mean_over(1));
    busy.emplace(world->split(0), parameters).begin(lockstep::mean_over(1));
    world->barrier();
  });
  if (!world) return status;
  say(refusal_of([&] { world->barrier(); }));
  say(refusal_of([&] { std::ignore = world->split(0); }));
  say(refusal_of([&] { idle->synchronize(lockstep::mean_over(1)); }));
  gradient->resize(100'000, 2);
  say(concat("rank ", world->job().rank().value(), " keeps ", gradient->front() + gradient->back()));
  busy.reset();
  idle.reset();
  world.reset();
  if (loader->next() == nullptr) return 2;
  return status;
}

/// As the shim of a C program, which keeps its job in a static and cannot catch.
inline int exit_from_c(int rank) {
  static const struct slow_exit {
    ~slow_exit() { pause_for(0.2); }
  } slow;
  static lockstep::job job;
  static const auto world = lockstep::host::connect(job);
  world.barrier();
  if (job.rank() == rank) std::exit(7);
  world.barrier();
  return 0;
}

/// The modes that `main` in scenarios.hpp lacks. They take their argument from SCENARIO_ARGUMENT.
inline std::optional<int> play_with_processes(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const std::string argument = variable("SCENARIO_ARGUMENT");
  lockstep::job_options options;
  const auto run = [&](const std::function<int(lockstep::job&)>& body) {
    return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
      say(concat("joined ", job.rank().value(), " of ", job.size(), ", pid ", ::getpid()));
      return body(job);
    });
  };
  if (argc > 2) options.ranks = static_cast<int>(lockstep::detail::parse_integer(argv[2]).value_or(0));
  options.threads = argc > 3;
  if (mode == "preempted") return run([&](lockstep::job& job) { return be_preempted(job, argument); });
  if (mode == "forks") return run(fork_children);
  if (mode == "sweep") return sweep(argc, argv, argument);
  if (mode == "outlives") return outlive(argc, argv, options);
  if (mode == "exit-from-c") return exit_from_c(std::stoi(argument));
  if (mode == "prints") return run([](lockstep::job&) { return std::puts("result") < 0 ? 2 : 0; });
  if (mode == "programs") return run([&](lockstep::job& job) { return run_programs(job, argument), 0; });
  if (mode == "worker") {
    return run([&](lockstep::job& job) {
      auto world = lockstep::host::connect(job);
      if (job.rank() == 1) fork_idle_worker();
      world.barrier();
      if (job.rank() == 1 && argument != "survives") ::raise(SIGKILL);
      world.barrier();
      return 0;
    });
  }
  if (mode != "twice") return std::nullopt;
  // Two jobs, then a third in another program that takes this one's place.
  for (int round = 0; round < 2; ++round) run([](lockstep::job&) { return 0; });
  return ::execl(argv[0], argv[0], "sound", nullptr);
}

}  // namespace scenario
