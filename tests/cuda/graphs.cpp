// Whole steps on the caller's stream, launched one call at a time and as graphs.
#include <cmath>
#include <csignal>
#include <limits>
#include <stdexcept>

#include "cuda/model.hpp"

namespace graph_tests {

using lockstep::cuda::captured_step;
using test::constant_model;
using test::cuda_backend;
using test::gpu_world;

TEST_SUITE_BEGIN("steps");

TEST_CASE("an overlapped step follows a slow backward, with its weight on the GPU") {
  cuda_backend::run(2, [](gpu_world& world) {
    constant_model model(world);
    model.feed(0, 1);
    model.step();  // Loading its kernels would wait out the delay.
    test::delay(model.stream());
    model.feed(world.rank() == 0 ? 8 : 4, world.rank() == 0 ? 1 : 3);
    CHECK(model.step().total_weight() == 4);
    CHECK(model.has_moved_by(5));
  });
}

TEST_CASE("a replay carries a SIGTERM that came after the capture") {
  cuda_backend::run(2, [](gpu_world& world) {
    constant_model model(world);
    if (world.rank() == 1) world.job().catch_sigterm();
    const captured_step step(model.replica, model.stream(), [&] { model.step(); });
    model.feed(1, 1);
    CHECK_FALSE(step.replay().stop_requested());
    if (world.rank() == 1) std::raise(SIGTERM);
    CHECK(step.replay().stop_requested());
  });
}

TEST_CASE("a captured step runs only when replayed, and reads its inputs then") {
  for (const int ranks : {1, 2, 4}) {
    cuda_backend::run(ranks, [&](gpu_world& world) {
      constant_model model(world);
      const captured_step step(model.replica, model.stream(), [&] { model.step(); });
      CHECK(model.has_moved_by(0));

      const auto size = static_cast<float>(ranks);
      for (const float input : {1.0F, 2.0F, 3.0F}) {
        model.feed(input * (1 + 2 * test::rank_of(world)), input);
        CHECK(step.replay().total_weight() == input * size);
      }
      CHECK(model.has_moved_by(6 * size));

      model.feed(world.rank() == 0 ? std::numeric_limits<float>::infinity() : 1, 1);
      CHECK_FALSE(step.replay().finite());
      CHECK(model.has_moved_by(6 * size));

      model.feed(1, 1);
      model.step();
      CHECK(step.replay().finite());
      CHECK(model.has_moved_by(6 * size + 2));
      world.check();
    });
  }
}

TEST_CASE("clipping is captured with the step, and the norm is read after the replay") {
  cuda_backend::run(2, [](gpu_world& world) {
    constant_model model(world);
    model.clip_limit = 1;
    const captured_step step(model.replica, model.stream(), [&] { model.step(); });
    const double norm = std::sqrt(constant_model::width * (1.0 + 4 + 9));
    for (const float input : {1.0F, 2.0F}) {
      model.feed(input, 1);
      step.replay();
      CHECK(model.replica.norm(model.stream()) == doctest::Approx(input * norm));
    }
    CHECK(model.values[0].read(model.stream())[0] == doctest::Approx(-2 / norm));
  });
}

TEST_CASE("what cannot be captured or replayed is refused, and training goes on") {
  for (const int ranks : {1, 2}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      const auto refusal = [&](cudaStream_t stream, const std::function<void()>& body) {
        return test::message_of([&] { const captured_step step(model.replica, stream, body); });
      };
      CHECK(test::contains(refusal(nullptr, [] {}), "default stream"));
      CHECK(test::contains(refusal(model.stream(), [] {}), "saw no step"));
      CHECK(test::contains(refusal(model.stream(), [&] { model.step().empty(); }), "cannot capture"));
      CHECK(test::contains(refusal(model.stream(), [&] { world.sum(1, model.stream()); }), "cannot capture"));
      CHECK(test::contains(refusal(model.stream(), [&] { world.check(); }), "cannot capture"));

      const auto dropping = [&] {
        model.replica.drop_step();
        model.step();
      };
      CHECK(test::contains(refusal(model.stream(), dropping), "drop_step"));

      const captured_step stale(model.replica, model.stream(), [&] { model.step(); });
      model.replica.drop_step();
      CHECK(test::contains(test::message_of([&] { stale.replay(); }), "drop_step"));
      CHECK(model.replica.synchronize(lockstep::mean_over(1), model.stream()).dropped());
      model.replica.rebind(model.list());
      CHECK(test::contains(test::message_of([&] { stale.replay(); }), "capture it again"));
      model.feed(1, 1);
      model.step();
      CHECK(model.has_moved_by(1));
    });
  }
}

TEST_CASE("an overflow is reported though the graph clears the gradients") {
  for (const int ranks : {1, 2}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      const captured_step step(model.replica, model.stream(), [&] {
        model.replica.skip(lockstep::slot(1), model.stream());
        model.replica.synchronize(lockstep::mean_over(1), model.stream());
        for (const auto& gradient : model.gradients) test::fill(gradient, 0.0F, model.stream());
      });
      test::fill(model.gradients[0], std::numeric_limits<float>::infinity(), model.stream());
      CHECK_FALSE(step.replay().finite());
      CHECK(step.replay().finite());
    });
  }
}

TEST_CASE("a capture that throws in the middle of a step leaves the replica usable") {
  for (const int ranks : {1, 2}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      const auto broken = [&] {
        model.replica.begin(lockstep::mean_over(1), model.stream());
        model.replica.ready(lockstep::slot(2), model.stream());
        throw std::runtime_error("the program's own");
      };
      CHECK_THROWS_WITH(captured_step(model.replica, model.stream(), broken), "the program's own");
      CHECK(world.stream() == nullptr);
      model.feed(1, 1);
      model.step();
      CHECK(model.has_moved_by(1));
      world.check();
    });
  }
}

TEST_CASE("a capture that fails with work on the library's second stream leaves the communicator usable") {
  cuda_backend::run(2, [](gpu_world& world) {
    constant_model model(world);
    auto& device = lockstep::detail::comm_of(world).device();
    const auto fork = [&] {
      test::fill(model.gradients[0], 0.0F, model.stream());
      const std::size_t bytes = constant_model::width * sizeof(float);
      device.enqueue(model.stream(), [&] {
        test::succeed(cudaMemsetAsync(model.gradients[1].data(), 0, bytes, device.fork_side_stream()));
        throw std::runtime_error("the program's own");
      });
    };
    CHECK_THROWS_WITH(captured_step(model.replica, model.stream(), fork), "the program's own");
    CHECK_FALSE(lockstep::detail::is_capturing(device.heap()->side_stream()));
    CHECK(world.sum(1) == 2);
  });
}

TEST_CASE("a capture that CUDA has invalidated leaves the replica usable, and can be made again") {
  for (const int ranks : {1, 2}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      const auto waits = [&] {
        model.replica.begin(lockstep::mean_over(1), model.stream());
        model.replica.ready(lockstep::slot(2), model.stream());
        test::succeed(cudaStreamSynchronize(model.stream()));
      };
      CHECK(test::contains(test::message_of([&] { const captured_step step(model.replica, model.stream(), waits); }),
                           "cudaErrorStreamCaptureUnsupported"));
      const captured_step step(model.replica, model.stream(), [&] { model.step(); });
      model.feed(1, 1);
      step.replay();
      model.step();
      CHECK(model.has_moved_by(2));
      world.check();
    });
  }
}

TEST_CASE("a call that names no stream is captured with the step") {
  for (const int ranks : {1, 2}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      constant_model model(world);
      const captured_step step(model.replica, model.stream(), [&] {
        model.step();
        model.replica.clip_norm(1);
      });
      CHECK(world.stream() == nullptr);
      model.feed(1, 1);
      step.replay();
      const double norm = std::sqrt(constant_model::width * (1.0 + 4 + 9));
      CHECK(model.gradients[0].read(model.stream())[0] == doctest::Approx(1 / norm));
    });
  }
}

TEST_CASE("a program's own graph of collectives is replayed") {
  cuda_backend::run(2, [](gpu_world& world) {
    const auto stream = test::make_stream();
    world.set_stream(stream.get());
    test::gpu_array<float> value(std::vector<float>{1});
    cudaGraph_t graph = nullptr;
    test::succeed(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
    world.all_reduce(value, lockstep::reduce_op::sum);
    test::succeed(cudaStreamEndCapture(stream.get(), &graph));
    cudaGraphExec_t executable = nullptr;
    test::succeed(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    for (int i = 0; i < 3; ++i) lockstep::cuda::replay(world, executable);
    CHECK(value.read(stream.get())[0] == 8);
    test::succeed(cudaGraphExecDestroy(executable));
    test::succeed(cudaGraphDestroy(graph));
  });
}

TEST_SUITE_END();

}  // namespace graph_tests
