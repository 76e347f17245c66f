// A `surviving_rank` on the stand-ins, which can count what a job leaves behind, and have mishaps that no card offers.
#pragma once

#include <atomic>
#include <csignal>
#include <memory>
#include <string>

#include "cuda/surviving_rank.hpp"

namespace test {

inline void wait_for_failure(lockstep::job& job) {
  lockstep::detail::poll_until([&] { return monitor_of(job).failed(); });
}

/// If another rank has failed by then, this one stays alive: its death would excuse an error of CUDA's.
inline void die_once_others_have_queued(lockstep::job& job) {
  lockstep::detail::pause_for(0.2);
  monitor_of(job).throw_if_failed();
  std::raise(SIGKILL);
}

/// Process 1 is killed while the others' queues are long: they run out only once the communicator is gone.
inline void lose_a_rank_behind_a_backlog(lockstep::job& job) {
  static std::atomic<bool> may_run{false};
  const std::shared_ptr<void> release(nullptr, [](void*) { may_run = true; });
  const gpu_world world = standin::connect(job);
  const auto stream = make_stream();
  world.barrier();
  succeed(cudaLaunchHostFunc(
      stream.get(), [](void*) { lockstep::detail::poll_until([] { return may_run.load(); }); }, nullptr));
  if (job.rank() == 1) die_once_others_have_queued(job);
  world.barrier(stream.get());
}

/// Process 1 is killed while the others' buckets are queued. Whether they still are once the replica has gone.
inline bool leaves_buckets_queued(lockstep::job& job) {
  const gpu_world world = standin::connect(job);
  const auto slow = make_stream();
  gpu_array<float> value(std::vector<float>(8, 0));
  gpu_array<float> gradient(std::vector<float>(8, 1));
  lockstep::parameters list;
  list.add("w", value, gradient);
  {
    lockstep::data_parallel replica(world, list);
    replica.synchronize(lockstep::mean_over(1));
    world.barrier();
    if (job.rank() == 1) die_once_others_have_queued(job);
    for (int each = 0; each < 12; ++each) delay(slow.get());
    replica.begin(lockstep::mean_over(1), slow.get());
    replica.ready(lockstep::slot(0), slow.get());
    wait_for_failure(job);
  }
  return lockstep::detail::is_pending(cudaStreamQuery(lockstep::detail::comm_of(world).device().queue()));
}

/// In the first job, before a step.
inline void suffer_on_standins(lockstep::job& job, const std::string& mishap, int done) {
  if (done != 3) return;
  if (mishap == "garbage" && job.rank() == 1) standin::die_in_next_send();
  if (mishap == "nccl-error" && job.rank() == 2) standin::break_network(ncclInternalError);
  if (mishap == "nccl-error" && job.rank() == 1) wait_for_failure(job);
  if ((mishap == "sticky-error" || mishap == "own-device") && job.rank() == 1) std::raise(SIGKILL);
}

/// In the first job, once it has failed. That may find a rank in any step.
inline void suffer_after_failure(const lockstep::job& job, const std::string& mishap) {
  if (mishap == "nccl-error" && job.rank() == 1) std::raise(SIGKILL);
  if (mishap == "sticky-error" && job.rank() == 3) standin::fault_gpu();
}

inline int survive_on_standins(int argc, char** argv, const std::string& mishap) {
  surviving_rank rank(mishap);
  int jobs = 0;
  bool left_buckets = false;
  int first_allocations = -1;
  const int status = lockstep::run(argc, argv, surviving_rank::options(), [&](lockstep::job& job) {
    const bool is_first = ++jobs == 1;
    if (is_first && mishap == "backlog") return lose_a_rank_behind_a_backlog(job);
    if (is_first && mishap == "open-step") {
      left_buckets = leaves_buckets_queued(job);
      return;
    }
    rank.require(!left_buckets, "buckets were still queued when their replica had gone");
    lockstep::cuda::options settings;
    if (mishap == "borrowed") settings.nccl = reinterpret_cast<ncclComm_t>(&jobs);  // It is refused unseen.
    if (mishap == "own-device") settings.device = job.local_rank().value();
    gpu_world world = standin::connect(job, settings);
    if (mishap == "own-device" && !is_first) return;
    const standin::census now = standin::take_census();
    if (first_allocations < 0) first_allocations = now.allocations;
    rank.require(now.communicators == 1 && now.allocations == first_allocations, "an earlier job has left something");
    try {
      rank.train(world, [&](int done) {
        if (is_first) suffer_on_standins(job, mishap, done);
      });
    } catch (const lockstep::error&) {
      if (is_first) suffer_after_failure(job, mishap);
      throw;
    }
  });
  rank.require(status != 0 || standin::take_census().allocations == 0, "GPU memory has leaked");
  return status;
}

}  // namespace test
