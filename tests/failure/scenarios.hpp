// Programs that go wrong in the ways that real ones do, for any host transport. The tests start them as processes.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "failure/scenario_support.hpp"
#include "groups/two_models.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"
#include "lockstep/lockstep.hpp"

namespace scenario {

using lockstep::reduce_op;

/// Sums whole numbers that differ by rank, step and position, and says so if any comes back wrong.
template <class World>
void checked_step(World& world, int step, std::size_t count = 8) {
  const auto value = [&](std::size_t i) { return static_cast<float>(i % 61) + static_cast<float>(step % 100); };
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = value(i) * static_cast<float>(world.rank().value() + 1);
  world.all_reduce(values, reduce_op::sum);
  const int weights = world.size() * (world.size() + 1) / 2;
  for (std::size_t i = 0; i < count; ++i) {
    if (values[i] != value(i) * static_cast<float>(weights)) return say(concat("WRONG DATA at step ", step));
  }
}

/// Rank 1 makes `odd` where the others reduce eight floats. Nobody's memory may change.
template <class World, class Odd>
void disagree(World& world, const Odd& odd) {
  std::vector<float> values(8, 1);
  try {
    if (world.rank() == 1) {
      odd(values);
    } else {
      world.all_reduce(values, reduce_op::sum);
    }
    say("WRONG DATA: the call returned");
  } catch (const lockstep::error&) {
    if (values != std::vector<float>(values.size(), 1)) say("WRONG DATA: the tensor changed");
    throw;
  }
}

template <class World>
void train(const World& world, const std::string& mode) {
  const bool odd = world.rank() == 1 && mode != "sound";
  std::vector<float> bias(4, 1);
  std::vector<float> bias_gradient(bias.size());
  std::vector<float> weight(mode == "shapes" && odd ? 12 : 16, 1);
  std::vector<float> weight_gradient(weight.size());
  lockstep::parameters parameters;
  parameters.add("head.bias", bias, bias_gradient);
  parameters.add("head.weight", weight, weight_gradient);
  lockstep::data_parallel replica(world, parameters);
  for (int step = 0; step <= 103; ++step) {
    if (step == 3 && odd) weight[5] += 1;
    replica.synchronize(lockstep::mean_over(1));
  }
}

/// Needs 2 GiB on each rank, so no test runs it unasked.
template <class World>
void move_more_than_int_max(World& world) {
  std::vector<std::uint8_t> bytes((std::size_t{1} << 31U) + 8, static_cast<std::uint8_t>(world.rank().value() + 1));
  const auto expect = [&](int value) {
    if (std::count(bytes.begin(), bytes.end(), value) != bytes.end() - bytes.begin()) say("WRONG DATA past INT_MAX");
  };
  world.broadcast(bytes, lockstep::global_rank(1));
  expect(2);
  world.all_reduce(bytes, reduce_op::sum);
  expect(2 * world.size());
}

/// Ranks 1 and 2 each wait in another group.
template <class World>
void cross(World& world) {
  const World pair = world.split(world.rank() == 0 ? 0 : 1);
  if (world.rank() == 1) pair.barrier();
  checked_step(world, 5);
}

/// Two groups from two threads. Rank 1 starts one of them so late that the others wait in both.
template <class World>
void work_in_two_threads(World& world) {
  const auto work = [&](const World& group, double delay) {
    try {
      pause_for(world.rank() == 1 ? delay : 0);
      for (int step = 0; step < 50; ++step) checked_step(group, step, 3000);
    } catch (const lockstep::error& failure) {
      world.job().fail(failure);
    }
  };
  std::thread beside(work, world.split(0, -world.rank().value()), 0.5);
  work(world, 0.3);
  beside.join();
}

template <class World>
void play(World& world, const std::string& mode) {
  const int rank = world.rank().value();
  const bool odd = rank == 1;
  for (int step = 0; step < 5; ++step) checked_step(world, step);
  say(concat("warmed up ", rank));
  if ((mode == "kill" && odd) || (mode == "kill-first" && rank == 0)) ::raise(SIGKILL);
  if ((mode == "stop" && odd) || (mode == "stop-first" && rank == 0)) ::raise(SIGSTOP);
  if (mode == "exit" && odd) ::_exit(0);
  if (mode == "throw" && odd) throw std::runtime_error("the loss is on fire");
  if ((mode == "return" && odd) || (mode == "return-first" && rank == 0) || (mode == "alone" && rank != 0)) return;
  if (mode == "busy" && odd) pause_for(600);
  if (mode == "steps") {
    if (odd) checked_step(world, 5);
    return world.barrier();
  }
  if (mode == "count") {
    disagree(world, [&](std::vector<float>& values) {
      values.resize(6);
      world.all_reduce(values, reduce_op::sum);
    });
  }
  if (mode == "dtype") {
    std::vector<std::int32_t> integers(8);
    disagree(world, [&](std::vector<float>&) { world.all_reduce(integers, reduce_op::sum); });
  }
  if (mode == "operation") {
    disagree(world, [&](std::vector<float>& values) { world.broadcast(values, lockstep::global_rank(0)); });
  }
  if (mode == "unsent") {
    std::vector<float> values(8);
    if (rank == 0) world.receive(values, lockstep::global_rank(1));
    return;
  }
  if (mode == "crossed") cross(world);
  if (mode == "two-threads") work_in_two_threads(world);
  if (mode == "two-models" && test::two_models::distance_from_one_rank(world) > 1e-12) say("WRONG DATA in a group");
  if (mode == "other-sampler") {
    const lockstep::batch_sampler sampler(world.job(), 100, 10);
    const World group = world.split(rank / 2);
    train(group, "sound");
  }
  if (mode == "both-send") {
    std::vector<float> values(std::size_t{1} << 20U);
    if (rank < 2) world.send(values, lockstep::global_rank(1 - rank));
  }
  if (mode == "shapes" || mode == "drift") train(world, mode);
  if (mode == "huge") move_more_than_int_max(world);
  if (mode == "steady") {
    say(concat("training ", rank));
    for (int step = 0;; ++step, pause_for(0.01)) checked_step(world, step);
  }
  if (mode == "wide") checked_step(world, 5, 200'000);
  if (mode == "large") checked_step(world, 5, std::size_t{8} << 20U);
  for (int step = 0; mode == "soak" && step < 30; ++step) checked_step(world, step, std::size_t{1} << (step % 15));
  if (mode == "forever") {
    if (odd) std::signal(SIGINT, SIG_IGN);
    world.barrier();
    say(concat("training ", rank));
    // Rank 1 is deaf to the library too, as a rank deep in its own work would be.
    for (int step = 0;; ++step) {
      pause_for(odd ? 600 : 0.01);
      checked_step(world, step);
    }
  }
  checked_step(world, 6);
}

/// SCENARIO_SIGNAL="rank signal microseconds" has the kernel signal that rank so long after it starts.
inline void arm_signal() {
  const lockstep::detail::environment_reader environment;
  const std::string order = environment.text("SCENARIO_SIGNAL");
  const auto words = lockstep::detail::split_text(order, ' ');
  if (words.size() != 3 || words[0] != environment.text("RANK")) return;
  signal_after(static_cast<int>(lockstep::detail::parse_integer(words[1]).value()),
               lockstep::detail::parse_integer(words[2]).value());
}

/// Arguments: MODE [RANKS to start [threads]].
template <class Connect>
int main(int argc, char** argv, const Connect& connect) {
  arm_signal();
  std::vector<std::string> words(argv + 1, argv + argc);
  if (!words.empty() && words[0].rfind("--local", 0) == 0) words.erase(words.begin());
  words.resize(3);
  lockstep::job_options options;
  options.ranks = words[1].empty() ? 0 : std::stoi(words[1]);
  options.threads = words[2] == "threads";
  options.quiet = std::getenv("SCENARIO_QUIET") != nullptr;
  options.survive = std::getenv("SCENARIO_SURVIVES") != nullptr;
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    const int rank = job.rank().value();
    say(concat("joined ", rank, " of ", job.size(), ", local ", job.local_rank().value(), " of ", job.local_size(),
               ", pid ", ::getpid()));
    if (words[0] == "meet" || words[0] == "status") return words[0] == "status" && rank == 1 ? 3 : 0;
    if (words[0] == "missing-file") throw lockstep::error(lockstep::error_kind::data, "cannot open train.idx");
    const bool first_attempt = lockstep::detail::environment_reader().text("TORCHELASTIC_RESTART_COUNT") == "0";
    play_and_say(rank, [&] {
      auto world = connect(job);
      play(world, words[0] == "throw-once" && first_attempt ? "throw" : words[0]);
    });
    return 0;
  });
}

}  // namespace scenario
