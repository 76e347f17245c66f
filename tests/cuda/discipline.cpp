// What only the stand-ins can see: waits, allocations and shutdown.
#include <atomic>

#include "cuda/model.hpp"
#include "cuda/stream_order.hpp"
#include "support/allocations.hpp"
#include "support/sanitizers.hpp"

namespace discipline_tests {

using lockstep::reduce_op;
using test::constant_model;
using test::gpu_array;
using test::gpu_world;
using test::standin_backend;

/// How many of two ranks read the right mean.
int right_answers_with(standin::dropped_waits dropped) {
  const standin::scoped_machine machine({4, 1, dropped});
  std::atomic<int> right{0};
  standin_backend::run(2, [&](gpu_world& world) {
    const auto stream = test::make_stream();
    const gpu_array<float> value(std::vector<float>{0});
    test::fill(value, 0.0F, stream.get());  // Loads the kernel.
    const std::size_t device_waits = standin::this_thread().device_waits;
    right += test::mean_of_late_writes(world, stream.get(), value) == 2 ? 1 : 0;
    CHECK(standin::this_thread().device_waits == device_waits);
  });
  return right;
}

TEST_SUITE_BEGIN("discipline");

TEST_CASE("stream order needs no device-wide wait") { CHECK(right_answers_with(standin::dropped_waits::none) == 2); }

TEST_CASE("without either event wait the stream-order test gets a wrong answer" *
          doctest::skip(test::races_are_fatal)) {
  CHECK(right_answers_with(standin::dropped_waits::by_library_stream) < 2);
  CHECK(right_answers_with(standin::dropped_waits::for_library_stream) < 2);
}

TEST_CASE("a steady step neither allocates nor waits, replica checks and clipping included") {
  for (const int ranks : {1, 2}) {
    standin_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      model.clip_limit = 1e9;
      model.feed(world.size() == 1 ? 1 : 2 * test::rank_of(world), 1);
      model.step();
      const standin::activity before = standin::this_thread();
      const std::size_t heap_before = test::allocations_of_this_thread();
      for (int step = 1; step < 70; ++step) model.step();
      const std::size_t heap_allocations = test::allocations_of_this_thread() - heap_before;
      CHECK(heap_allocations == 0);
      const standin::activity after = standin::this_thread();
      CHECK(after.allocations == before.allocations);
      CHECK(after.host_waits == before.host_waits);
      CHECK(after.ranges - before.ranges >= 69 * constant_model::layers);
      CHECK(after.open_ranges == 0);
      CHECK(model.has_moved_by(70));
    });
  }
}

TEST_CASE("contiguous gradients are reduced where they lie") {
  standin_backend::run(2, [](gpu_world& world) {
    constexpr std::size_t size = 100000;
    const gpu_array<float> values(std::vector<float>(2 * size));
    const gpu_array<float> gradients(std::vector<float>(2 * size, 1 + 2 * test::rank_of(world)));
    lockstep::parameters parameters;
    for (const std::size_t at : {std::size_t{0}, size}) {
      parameters.add(std::to_string(at), lockstep::device_view(values.data() + at, size),
                     lockstep::device_view(gradients.data() + at, size));
    }
    lockstep::data_parallel replica(world, parameters);
    standin::this_thread() = {};
    replica.synchronize(lockstep::mean_over(1));
    CHECK(standin::this_thread().largest_reduction == gradients.data());
    CHECK(gradients.read() == std::vector<float>(2 * size, 2));
  });
}

TEST_CASE("each rank takes its local rank's GPU, even when a hook calls from a new thread") {
  standin_backend::run(3, [](gpu_world& world) {
    CHECK(lockstep::cuda::device_of(world) == world.job().local_rank().value());
    gpu_array<float> value(std::vector<float>{1});
    std::thread([&] { CHECK_NOTHROW(world.all_reduce(value, reduce_op::sum)); }).join();
    CHECK(value.read()[0] == 3);
  });
}

TEST_CASE("shutdown waits for queued work, destroys the communicator and frees all memory") {
  const standin::census before = standin::take_census();
  test::on_threads(2, [](lockstep::job& job) {
    test::succeed(cudaSetDevice(job.rank().value()));
    gpu_array<float> value(std::vector<float>{1});
    test::delay(nullptr);
    {
      const gpu_world world = lockstep::cuda::connect(job);
      auto& device = lockstep::detail::comm_of(world).device();
      const auto released_early = device.allocate(8);
      device.enqueue(nullptr, [&] { device.fill(released_early.data(), 0, 8); });
      world.all_reduce(value, reduce_op::sum);
    }
    CHECK(value.read()[0] == 2);
  });
  const standin::census after = standin::take_census();
  CHECK(after.destroyed == before.destroyed + 2);
  CHECK(after.aborted == before.aborted);
  CHECK(after.allocations == before.allocations);
}

TEST_CASE("a world of one never starts NCCL") {
  const int before = standin::take_census().communicators;
  standin_backend::run(1, [&](gpu_world& world) {
    CHECK(world.sum(3) == 3);
    CHECK(standin::take_census().communicators == before);
  });
}

TEST_CASE("a program's global capture survives the monitor's queries") {
  standin_backend::run(2, [](gpu_world& world) {
    const auto stream = test::make_stream();
    gpu_array<float> value(std::vector<float>{1});
    const test::side_channel control(world.job());
    control.all_gather({});
    if (world.rank() == 0) {
      world.all_reduce(value, reduce_op::sum);
      cudaGraph_t graph = nullptr;
      test::succeed(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      CHECK(cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess);
      cudaGraphDestroy(graph);
    }
    control.all_gather({});
    if (world.rank() == 1) world.all_reduce(value, reduce_op::sum);
    CHECK(value.read()[0] == 2);
  });
}

TEST_SUITE_END();

}  // namespace discipline_tests
