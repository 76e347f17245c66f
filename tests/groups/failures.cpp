// What goes wrong between groups. tests/failure and tests/mpi have the same on processes.
#include <doctest/doctest.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "cuda/support.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "support/host_backend.hpp"
#include "support/sanitizers.hpp"
#include "support/scratch_folder.hpp"

namespace test {
namespace {

using lockstep::detail::concat;
using lockstep::detail::pause_for;

/// A worker that waits for work which never comes, as in a pool of OpenMP or BLAS.
class idle_pool {
 public:
  ~idle_pool() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    wake_.notify_one();
    worker_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread worker_{[this] {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return stopping_; });
  }};
};

}  // namespace

TEST_CASE("a deadlock across groups shows each rank's call and line, though an idle pool is there" *
          doctest::skip(test::deadlocks_wait_for_timeout)) {
  std::atomic<int> line{0};
  const std::string message = message_of([&] {
    shared_memory::run(3, [&](auto& world) {
      const idle_pool pool;
      const auto first = world.split(world.rank() == 0 ? 0 : 1);
      const auto second = world.split(world.rank() == 0 ? 0 : 1);
      line = __LINE__;
      if (world.rank() == 1) first.barrier();
      if (world.rank() == 2) second.sum(1.0F);
      world.barrier();
    });
  });
  INFO(message);
  CHECK(message.rfind("deadlock: ranks wait for each other", 0) == 0);
  CHECK(contains(message, "rank 1 waits for rank 2 in barrier at "));
  CHECK(contains(message, concat("failures.cpp:", line + 1, " in the group of ranks 1-2 (split at ")));
  CHECK(contains(message, "rank 2 waits for rank 1 in all_reduce(sum, 1 x fp32) at "));
  CHECK(contains(message, concat("failures.cpp:", line + 2, " in the group")));
}

TEST_CASE("it is no deadlock while a sleeping thread has yet to make the awaited call") {
  shared_memory::run(2, [](auto& world) {
    const auto other = world.split(0);
    if (world.rank() == 0) {
      CHECK(world.sum(1) == 3);
      return other.barrier();
    }
    std::thread late([&] {
      pause_for(2.2);
      world.sum(2);
    });
    other.barrier();
    late.join();
  });
}

TEST_CASE("it is no deadlock while that thread waits for a lock that another rank's thread holds") {
  std::mutex loading;
  shared_memory::run(3, [&](auto& world) {
    const auto first = world.split(world.rank().value() / 2);
    const auto second = first.split(0);
    std::unique_lock held(loading, std::defer_lock);
    if (world.rank() == 2) held.lock();
    world.barrier();
    if (world.rank() == 2) return pause_for(1.5);
    if (world.rank() == 1) {
      CHECK(second.sum(1) == 3);
      return first.barrier();
    }
    std::thread late([&] {
      const std::lock_guard lock(loading);
      second.sum(2);
    });
    first.barrier();
    late.join();
  });
}

TEST_CASE("a deadlock of workers is named while the ranks' own threads wait for futures" *
          doctest::skip(test::deadlocks_wait_for_timeout)) {
  const std::string message = message_of([] {
    shared_memory::run(2, [](auto& world) {
      const auto other = world.split(0);
      std::packaged_task<void()> work([&] { (world.rank() == 0 ? world : other).barrier(); });
      std::future<void> done = work.get_future();
      std::thread worker(std::move(work));
      done.wait();
      worker.join();
      done.get();
    });
  });
  CHECK_MESSAGE(message.rfind("deadlock: ", 0) == 0, message);
}

TEST_CASE_TEMPLATE("a mismatch in a group names the job's ranks and the group, and stops the other groups", Backend,
                   shared_memory, standin_backend) {
  const std::string message = message_of([] {
    Backend::run(4, [](auto& world) {
      const auto group = world.split(world.rank().value() / 2);
      std::vector<float> values(world.rank() == 3 ? 6 : 8);
      group.broadcast(values, lockstep::global_rank(0));
      group.check();
      for (;;) group.barrier();
    });
  });
  INFO(message);
  const std::string cause = message.substr(0, message.find('\n'));
  CHECK((contains(cause, "rank 2") && contains(cause, "rank 3") && !contains(cause, "rank 1")));
  CHECK(contains(cause, "broadcast(6 x fp32, root 2)"));
  CHECK(contains(cause, "in the group of ranks 2-3"));
}

TEST_CASE("a rank that leaves is named to its group, and only if that still needs it") {
  const auto run = [](int barriers_of_rank_2) {
    return message_of([&] {
      shared_memory::run(4, [&](auto& world) {
        const auto group = world.split(world.rank().value() / 2);
        if (world.rank().value() < 2) return;
        for (int done = 0; done < (world.rank() == 2 ? barriers_of_rank_2 : 3); ++done) group.barrier();
      });
    });
  };
  CHECK(run(3) == "");
  const std::string message = run(2);
  CHECK_MESSAGE(contains(message, "rank 2: left the job early"), message);
  CHECK(contains(message, "rank 3 went on to barrier"));
}

TEST_CASE("a rank that has destroyed a group is said to have" * doctest::skip(test::deadlocks_wait_for_timeout)) {
  const std::string message = message_of([] {
    shared_memory::run(2, [](auto& world) {
      std::optional group(world.split(0));
      world.rank() == 0 ? group->barrier() : group.reset();
      world.barrier();
    });
  });
  CHECK_MESSAGE(contains(message, "), which that rank has destroyed"), message);
}

TEST_CASE("two threads in one communicator are named") {
  const std::string message = message_of([] {
    shared_memory::run(2, [](auto& world) {
      while (world.rank() == 1 && !monitor_of(world.job()).failed()) pause_for(0.001);
      if (world.rank() == 1) return;
      std::thread first([&] { message_of([&] { world.barrier(); }); });
      while (log_of(world).peek(0).progress.waiting.empty()) pause_for(0.001);
      message_of([copy = world] { copy.barrier(); });
      first.join();
    });
  });
  CHECK_MESSAGE(contains(message, "rank 0: two threads use one communicator at once"), message);
}

TEST_CASE("two groups that save to one checkpoint folder are stopped before the second writes") {
  const scratch_folder folder;
  const auto save = [&](const lockstep::host::communicator& group, const std::string& name, int value) {
    lockstep::checkpoint state(group, folder / name);
    state.add_value("value", value);
    state.save();
  };
  const std::string message = message_of([&] {
    shared_memory::run(4, [&](auto& world) {
      const auto group = world.split(world.rank().value() / 2);
      save(world.split(0), "state", 1);  // It shares ranks with both.
      if (world.rank().value() < 2) save(group, "state", 2);
      world.barrier();
      if (world.rank().value() >= 2) save(group, "./state/", 3);
    });
  });
  CHECK_MESSAGE(contains(message, "the group of ranks 0-1 (split at "), message);
  CHECK(contains(message, " and the group of ranks 2-3 "));
  CHECK(contains(message, "both save to"));
  shared_memory::run(1, [&](auto& world) {
    int value = 0;
    lockstep::checkpoint state(world, folder / "state");
    state.add_value("value", value);
    state.load();
    CHECK(value == 2);
  });
}

TEST_CASE("a split that only some ranks make is a mismatch") {
  const std::string message = message_of([] {
    shared_memory::run(2, [](auto& world) {
      if (world.rank() == 1) world.split(0).barrier();
      world.barrier();
    });
  });
  CHECK_MESSAGE((contains(message, "called split at ") && contains(message, "called barrier at ")), message);
}

TEST_CASE("launches in opposite orders on two GPUs are named, and one order from two threads works") {
  const auto run = [](bool same_order) {
    return message_of([&] {
      standin_backend::run(2, [&](auto& world) {
        const std::array groups{world, world.split(0)};
        const std::array streams{make_stream(), make_stream()};
        std::array values{gpu_array<float>(std::vector<float>{1}), gpu_array<float>(std::vector<float>{2})};
        const auto launch = [&](std::size_t which) {
          groups[which].all_reduce(values[which], lockstep::reduce_op::sum, streams[which].get());
        };
        const std::size_t first = same_order || world.rank() == 0 ? 0 : 1;
        std::thread(launch, first).join();
        launch(1 - first);
        for (const auto& group : groups) group.check();
        CHECK(values[0].read()[0] + values[1].read()[0] == 6);
      });
    });
  };
  CHECK(run(true) == "");
  const std::string message = run(false);
  CHECK_MESSAGE(contains(message, "a GPU runs the calls of all groups in the order of their launch"), message);
}

}  // namespace test
