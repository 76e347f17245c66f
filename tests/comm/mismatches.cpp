#include <doctest/doctest.h>

#include <atomic>

#include "support/host_backend.hpp"

namespace {

using lockstep::global_rank;
using lockstep::reduce_op;

/// Runs a job in which every rank must throw, and gives the first cause.
std::string failure_of(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
  std::atomic<int> thrown{0};
  std::string message = test::message_of([&] {
    test::shared_memory::run(ranks, [&](lockstep::host::communicator& world) {
      try {
        body(world);
      } catch (const lockstep::error&) {
        ++thrown;
        throw;
      }
    });
  });
  CHECK(thrown == ranks);
  return message;
}

}  // namespace

TEST_CASE("different counts name the odd rank and both calls, and return no data") {
  const std::string message = failure_of(3, [](auto& world) {
    std::vector<float> data(world.rank() == 0 ? 6 : 8, 1);
    const std::string own = test::message_of([&] { world.all_reduce(data, reduce_op::sum); });
    CHECK(data == std::vector<float>(data.size(), 1));
    // If heartbeats show the difference before the third rank arrives, nobody can know which rank is the odd one.
    const bool names_a_pair = own.find(" called ") == std::string("rank N").size();
    CHECK_MESSAGE(test::contains(own, names_a_pair ? "rank 0 called all_reduce(sum, 6" : "rank 0: called"), own);
    world.barrier();
  });
  CHECK_MESSAGE(test::contains(message, "6 x fp32"), message);
  CHECK(test::contains(message, "8 x fp32"));
  CHECK(test::contains(message, "mismatches.cpp:"));
}

TEST_CASE("uneven counts that differ between ranks are a mismatch") {
  const std::string message = failure_of(2, [](auto& world) {
    const std::vector<std::size_t> parts =
        world.rank() == 0 ? std::vector<std::size_t>{1, 2} : std::vector<std::size_t>{2, 1};
    std::vector<int> mine(1);
    std::vector<int> all(3);
    world.all_gather(mine, all, parts);
  });
  CHECK_MESSAGE(test::contains(message, "layout"), message);
}

TEST_CASE("an all_to_all names the pair that disagrees") {
  const std::string message = failure_of(3, [](auto& world) {
    const std::size_t expected = world.rank() == 2 ? 2 : 1;
    std::vector<int> out(3);
    std::vector<int> in(2 + expected);
    world.all_to_all(out, {1, 1, 1}, in, {1, expected, 1});
  });
  CHECK_MESSAGE(test::contains(message, "rank 1: sends 1 elements to rank 2, which expects 2"), message);
}

TEST_CASE("a receive of another size fails both sides") {
  const std::string message = failure_of(2, [](auto& world) {
    std::vector<int> data(world.rank() == 0 ? 4 : 5);
    world.rank() == 0 ? world.send(data, global_rank(1)) : world.receive(data, global_rank(0));
  });
  CHECK_MESSAGE(test::contains(message, "send(4 x int32, peer 1)"), message);
}

TEST_CASE("a receive in another layout fails both sides") {
  const std::string message = failure_of(2, [](auto& world) {
    std::vector<int> data(6);
    const lockstep::tensor_view flat = lockstep::host_view(data.data(), 6);
    world.rank() == 0 ? world.send(flat.with_shape({2, 3}), global_rank(1))
                      : world.receive(flat.with_shape({2, 3}, {1, 2}), global_rank(0));
    world.barrier();
  });
  CHECK_MESSAGE(test::contains(message, "send(6 x int32, peer 1, row-major)"), message);
}

TEST_CASE("GPU memory on a host communicator is refused") {
  test::shared_memory::run(1, [](auto& world) {
    float value = 0;
    CHECK(test::contains(test::message_of([&] { world.all_reduce(lockstep::device_view(&value, 1), reduce_op::sum); }),
                         "cuda::connect"));
  });
}
