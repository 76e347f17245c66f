// Checkpoints of tensors on the stand-ins' GPUs.
#include <numeric>

#include "cuda/support.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "support/scratch_folder.hpp"
#include "training/int8_trial.hpp"

namespace gpu_checkpoint_tests {

using test::gpu_array;
using test::gpu_world;
using test::standin_backend;
using floats = std::vector<float>;

/// More than the library copies at once between the host and a GPU.
constexpr std::size_t large = 300000;

floats counting(std::size_t size, float first) {
  floats values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_SUITE_BEGIN("checkpoints on GPUs");

TEST_CASE("a save in the background holds the GPUs' tensors as their stream had them at the call") {
  const test::scratch_folder folder;
  standin_backend::run(2, [&](gpu_world& world) {
    const auto stream = test::make_stream();
    world.set_stream(stream.get());
    gpu_array<float> shared(floats(large, 0));
    gpu_array<float> part(counting(3, 3 * test::rank_of(world)));
    gpu_array<float> loss(floats{1});
    lockstep::checkpoint state(world, folder / "state");
    state.add({"shared", shared});
    state.add_part({"part", part}, 6, 3 * static_cast<std::uint64_t>(world.rank().value()));
    test::fill(shared, 1.0F, stream.get());
    test::delay(stream.get());
    test::fill(shared, 7.0F, stream.get());
    state.save_async();
    test::fill(shared, -1.0F, stream.get());
    test::fill(part, -1.0F, stream.get());
    for (int step = 0; step < 3; ++step) world.all_reduce(loss, lockstep::reduce_op::sum);
    state.wait();
    CHECK(loss.read(stream.get())[0] == 8);
  });
  standin_backend::run(3, [&](gpu_world& world) {
    gpu_array<float> shared(large);
    gpu_array<float> part(2);
    lockstep::checkpoint state(world, folder / "state");
    state.add({"shared", shared});
    state.add_part({"part", part}, 6, 2 * static_cast<std::uint64_t>(world.rank().value()));
    CHECK(state.load().value_or(lockstep::loaded_checkpoint{}).world_size == 2);
    CHECK(shared.read() == floats(large, 7));
    CHECK(part.read() == counting(2, 2 * test::rank_of(world)));
  });
}

TEST_CASE("tensors reach every GPU when only rank 0 sees the folder") {
  const test::scratch_folder folder;
  standin_backend::run(2, [&](gpu_world& world) {
    gpu_array<float> shared(counting(large, 0));
    gpu_array<float> whole(counting(6, 10));
    int step = 41;
    std::string generator = std::to_string(world.rank().value());
    lockstep::checkpoint state(world, folder / "host0");
    state.add_rank_state("generator", generator);
    state.add({"shared", shared});
    state.add({"part", whole});
    state.add_value("step", step);
    state.save();
  });
  standin_backend::run(3, [&](gpu_world& world) {
    gpu_array<float> shared(large);
    gpu_array<float> part(2);
    int step = 0;
    lockstep::checkpoint state(world, folder / ("host" + std::to_string(world.rank().value())));
    state.add({"shared", shared});
    state.add_part({"part", part}, 6, 2 * static_cast<std::uint64_t>(world.rank().value()));
    state.add_value("step", step);
    std::string generator = world.rank() == 2 ? "2" : "lost";
    state.add_rank_state("generator", generator);
    CHECK(state.load().has_value());
    CHECK(generator == std::to_string(world.rank().value()));
    CHECK(shared.read() == counting(large, 0));
    CHECK(part.read() == counting(2, 10 + 2 * test::rank_of(world)));
    CHECK(step == 41);
  });
  CHECK(test::names_in(folder.path()) == std::set<std::string>{"host0"});
}

TEST_CASE("a tensor on another rank's GPU is neither saved nor loaded, and every rank hears why") {
  const test::scratch_folder folder;
  test::on_threads(2, [&](lockstep::job& job) {
    test::succeed(cudaSetDevice(0));
    gpu_array<float> early(floats(4, 1));
    const gpu_world world = standin::connect(job);
    gpu_array<float> own(floats(4, 2));
    lockstep::checkpoint sound(world, folder / "state");
    sound.add({"w", own});
    sound.save();
    lockstep::checkpoint state(world, folder / "state");
    state.add({"w", early});
    for (const std::string& message :
         {test::message_of([&] { state.save(); }), test::message_of([&] { state.save_async(); }),
          test::message_of([&] { state.load(); })}) {
      for (const char* part : {"rank 1", "\"w\"", "on GPU 0, but this rank uses GPU 1"})
        CHECK_MESSAGE(test::contains(message, part), message);
    }
    CHECK(early.read() == floats(4, 1));
    world.barrier();
  });
}

TEST_CASE("a save leaves int8's carried error alone, and a load drops it before the next step or replay") {
  const test::scratch_folder folder;
  standin_backend::run(2, [&](gpu_world& world) {
    const auto stream = test::make_stream();
    world.set_stream(stream.get());
    test::training_suite::int8_trial trial(world, {{7, 9}});
    const test::numbers first = trial.step(1);
    const test::numbers second = trial.step(1);
    CHECK(first != second);

    lockstep::checkpoint state(world, folder / "state");
    state.add({"a", trial.net.values[0]});
    trial.bind();
    trial.step(1);
    CHECK_FALSE(state.load());
    state.save();
    CHECK(trial.step(1) == second);
    state.load();
    CHECK(trial.step(1) == first);
    state.load();
    trial.write(1);
    trial.replica().begin(lockstep::mean_over(1));
    trial.replica().finish();
    CHECK(trial.result() == first);

    state.load();
    const lockstep::cuda::captured_step step(trial.replica(), stream.get(),
                                             [&] { trial.replica().synchronize(lockstep::mean_over(1)); });
    for (const test::numbers& expected : {first, second}) {
      trial.write(1);
      step.replay();
      CHECK(trial.result() == expected);
    }
  });
}

TEST_SUITE_END();

}  // namespace gpu_checkpoint_tests
