#include <doctest/doctest.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "support/allocations.hpp"
#include "support/host_backend.hpp"
#include "support/sanitizers.hpp"
#include "training/suite_support.hpp"

namespace {
struct handle {
  std::vector<float>* elements;
};
}  // namespace

template <>
struct lockstep::tensor_traits<handle> {
  static auto view(handle& tensor) { return host_view(tensor.elements->data(), tensor.elements->size()); }
};

namespace test::training_suite {

TEST_CASE("the traits create a gradient that only another rank had") {
  shared_memory::run(2, [](auto& world) {
    std::vector<float> value(3);
    std::vector<float> gradient(world.rank() == 0 ? 3 : 0, 4);
    lockstep::parameters list;
    list.add("w", value, gradient);
    data_parallel(world, list).synchronize(mean_over(1));
    CHECK(gradient == std::vector<float>(3, 2));
  });
}

TEST_CASE("a callable may return a reference or a handle, but not a copy") {
  shared_memory::run(2, [](auto& world) {
    std::vector<float> value(3);
    std::vector<float> gradient(world.rank() == 0 ? 3 : 0, 4);
    const auto step_with = [&](auto get_value, auto get_gradient) {
      lockstep::parameters list;
      list.add("w", get_value, get_gradient);
      data_parallel(world, list).synchronize(mean_over(1));
    };
    const auto reference = [&]() -> auto& { return gradient; };
    step_with([&] { return handle{&value}; }, reference);
    CHECK(gradient == std::vector<float>(3, 2));
    check_refusal("parameter 'w' cannot be viewed: its callable returns a copy",
                  [&] { step_with([&] { return value; }, reference); });
    check_refusal("returns a copy", [&] { step_with([&] { return handle{&value}; }, [&] { return gradient; }); });
  });
}

TEST_CASE("a raw gradient that backward allocates is allocated for a rank whose first share is empty") {
  shared_memory::run(2, [](auto& world) {
    std::vector<float> value(3);
    std::vector<float> memory(3, 4);
    float* gradient = world.rank() == 0 ? nullptr : memory.data();
    if (world.rank() == 0) memory.assign(3, -1);
    const auto view = [&] { return lockstep::host_view(gradient, 3); };
    const lockstep::weight own = mean_over(world.rank().value());

    lockstep::parameters without;
    without.add("w", value, view);
    const std::string refusal = message_of([&] { data_parallel(world, without).synchronize(own); });
    CHECK(contains(refusal, "a fourth argument that allocates it") == (world.rank() == 0));

    lockstep::parameters list;
    list.add("w", value, view, [&] { gradient = memory.data(); });
    data_parallel(world, list).synchronize(own);
    CHECK(memory == std::vector<float>(3, 4));
  });
}

TEST_CASE("a gradient that moves between ready and finish ends the job") {
  check_refusal("parameter 'w' got another gradient after `ready`", [] {
    shared_memory::run(2, [](auto& world) {
      std::vector<float> value(3);
      std::vector<float> gradient(3);
      std::vector<float> other(3);
      lockstep::parameters list;
      list.add("w", value, gradient);
      data_parallel replica(world, list);
      replica.begin(mean_over(1));
      replica.ready(slot(0));
      if (world.rank() == 1) gradient.swap(other);
      replica.finish();
      world.barrier();
    });
  });
}

TEST_CASE("a layout that changes between micro-batches, and weights that come to overlap, are refused") {
  shared_memory::run(2, [](auto& world) {
    model net(world, {6, 6});
    lockstep::tensor_view value = net.values[1].view();
    lockstep::tensor_view gradient = net.gradients[1].view().with_shape({2, 3});
    lockstep::parameters list;
    list.add("a", net.values[0], net.gradients[0]);
    list.add("b", [&] { return value; }, [&] { return gradient; });
    lockstep::data_parallel_options options;
    options.shard_optimizer = true;
    data_parallel replica(world, list, options);
    value = net.values[0].view();
    check_refusal("'a' overlaps 'b' in its value", [&] { replica.gather_weights(); });
    replica.accumulate(mean_over(1));
    gradient = gradient.with_shape({2, 3}, {1, 2});
    check_refusal("'b' changed its layout in the middle of a step", [&] { replica.synchronize(mean_over(1)); });
  });
}

TEST_CASE("hooks on several threads may call ready") {
  shared_memory::run(2, [](auto& world) {
    model net(world, std::vector<std::size_t>(20, 300));
    lockstep::data_parallel_options options;
    options.bucket_bytes = 2000;
    data_parallel replica(world, net.list, options);
    for (auto& gradient : net.gradients) gradient.set(numbers(300, by_rank(world, 1.0, 3.0)));
    replica.begin(mean_over(1));
    const auto ready_from = [&](std::size_t first) {
      for (std::size_t index = first; index < 20; index += 2) replica.ready(slot(index));
    };
    std::thread other(ready_from, 1);
    ready_from(0);
    other.join();
    replica.finish();
    for (const auto& gradient : net.gradients) CHECK(gradient.get() == numbers(300, 2));
  });
}

TEST_CASE("a step in steady state allocates nothing") {
  shared_memory::run(2, [](auto& world) {
    model net(world, {5000, 3, 70});
    data_parallel replica(world, net.list);
    const auto steps = [&] {
      for (int step = 0; step < 70; ++step) {
        replica.accumulate(mean_over(2));
        replica.begin(mean_over(1));
        replica.ready(slot(2));
        replica.finish().finite();
        replica.skip(slot(1));
        replica.synchronize(mean_over(1));
        replica.clip_norm(1);
      }
    };
    const std::size_t at_start = allocations_of_this_thread();
    steps();
    const std::size_t warm = allocations_of_this_thread();
    steps();
    CHECK(allocations_of_this_thread() == warm);
    CHECK(warm > at_start);
  });
}

TEST_CASE("set-up refuses a model that it would get wrong") {
  shared_memory::run(1, [](auto& world) {
    std::vector<float> values(12);
    std::vector<float> gradients(12);
    const lockstep::tensor_view value = lockstep::host_view(values.data(), 12);
    const lockstep::tensor_view gradient = lockstep::host_view(gradients.data(), 12);
    const auto refuses = [&](const std::string& cause, const lockstep::tensor_view& second_value,
                             const lockstep::tensor_view& second_gradient) {
      check_refusal(cause, [&] {
        lockstep::parameters list;
        list.add("a", value.subview(0, 6), gradient.subview(0, 6));
        list.add("b", second_value, second_gradient);
        const data_parallel replica(world, list);
      });
    };
    refuses("'a' overlaps 'b' in its gradient", value.subview(6, 6), gradient.subview(5, 6));
    refuses("one tensor with two gradients", value.subview(0, 6), gradient.subview(6, 6));
    refuses("'b' has a gradient of 5 x fp32", value.subview(6, 6), gradient.subview(6, 5));
    refuses("'b' has a const value", value.subview(6, 6).as_read_only(), gradient.subview(6, 6));
    refuses("'b' has its value in GPU memory", lockstep::device_view(&values[6], 6), gradient.subview(6, 6));
    refuses("one layout", value.subview(6, 6).with_shape({2, 3}), gradient.subview(6, 6).with_shape({2, 3}, {1, 2}));
  });
}

TEST_CASE("reproducible mode refuses what it cannot repeat") {
  shared_memory::run(3, [](auto& world) {
    model net(world);
    lockstep::data_parallel_options options;
    const auto set_up_with = [&](std::size_t leaves) {
      options.leaves = leaves;
      return data_parallel(world, net.list, options);
    };
    check_refusal("2 leaves for 3 ranks", [&] { set_up_with(2); });
    check_refusal("power of two", [&] { set_up_with(6); });
    auto replica = set_up_with(8);
    check_refusal("not for reproducible mode", [&] { replica.accumulate(mean_over(1)); });
    check_refusal("out of turn", [&] { replica.add_leaf(replica.leaves(8)[1], sum_over(1)); });
    check_refusal("add every one", [&] { replica.finish(); });
  });
}

TEST_CASE("sharding deals each element to one rank, evenly") {
  shared_memory::run(5, [](auto& world) {
    model net(world, {400'003, 7, 90'001});
    lockstep::data_parallel_options options;
    options.shard_optimizer = true;
    const data_parallel replica(world, net.list, options);
    CHECK(world.sum(replica.shard_size()) == 490'011);
    CHECK(replica.shard_size() < 490'011 / 5 + 100);
  });
}

TEST_CASE("each leaf is divided by its own loss scale") {
  shared_memory::run(2, [](auto& world) {
    model net(world, {4});
    lockstep::data_parallel_options options;
    options.leaves = 8;
    data_parallel replica(world, net.list, options);
    net.gradients[0].set(numbers(4, 1024));
    for (const lockstep::leaf& leaf : replica.leaves(8)) {
      replica.add_leaf(leaf, leaf.index == 7 ? mean_over(0) : sum_over(1).with_loss_scale(1024));
    }
    replica.finish();
    CHECK(distance(net.gradients[0].get(), numbers(4, 1)) < 1e-6);
  });
}

TEST_CASE("tied names whose gradients turn out to differ are refused") {
  shared_memory::run(1, [](auto& world) {
    std::vector<float> value(2);
    std::array<std::vector<float>, 2> gradients;
    lockstep::parameters list;
    list.add("a", value, gradients[0]);
    list.add("b", value, gradients[1]);
    data_parallel replica(world, list);
    gradients.fill(value);
    check_refusal("two gradients", [&] { replica.synchronize(mean_over(1)); });
  });
}

TEST_CASE("two models taken in different orders are a mismatch") {
  check_refusal("of model 2", [] {
    shared_memory::run(2, [](auto& world) {
      model actor(world);
      model critic(world);
      data_parallel first(world, actor.list);
      data_parallel second(world, critic.list);
      (world.rank() == 0 ? first : second).synchronize(mean_over(1));
    });
  });
}

TEST_CASE("two communicators taken in different orders are a deadlock" * doctest::skip(deadlocks_wait_for_timeout)) {
  check_refusal("deadlock: ranks wait for each other", [] {
    shared_memory::run(2, [](auto& world) {
      const auto other = lockstep::host::connect(world.job());
      (world.rank() == 0 ? world : other).barrier();
    });
  });
}

TEST_CASE("an exception in mid-step does not wait for a slow rank, and keeps its text") {
  check_refusal("bad sample", [] {
    on_threads(2, [](lockstep::job& job) {
      const auto world = connect_with_progress_thread(job);
      model net(world);
      data_parallel replica(world, net.list);
      // Rank 0 never joins the step.
      while (job.rank() == 0 && !monitor_of(job).failed()) std::this_thread::yield();
      replica.begin(mean_over(1));
      while (log_of(world).peek(0).progress.waiting.empty()) std::this_thread::yield();
      throw std::runtime_error("bad sample");
    });
  });
}

TEST_CASE("a rank that joins a step which another has left with an exception does not take the blame") {
  std::atomic<bool> has_left{false};
  check_refusal("bad sample", [&] {
    on_threads(2, [&](lockstep::job& job) {
      const auto world = connect_with_progress_thread(job);
      model net(world, {1024, 1024});  // Enough for ranks to read each other's tensors.
      try {
        lockstep::data_parallel_options options;
        options.bucket_bytes = 4096;
        data_parallel replica(world, net.list, options);
        replica.begin(mean_over(1));
        while (job.rank() == 0 && !has_left) std::this_thread::yield();
        replica.ready(slot(1));
        replica.ready(slot(0));
        if (job.rank() == 0) replica.finish();
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        throw std::runtime_error("bad sample");
      } catch (const std::exception&) {
        // Unwinding takes a while, in which rank 0 comes to the bucket that rank 1 gave up.
        if (!has_left.exchange(true)) std::this_thread::sleep_for(std::chrono::milliseconds(50));
        throw;
      }
    });
  });
}

TEST_CASE("a refused step keeps the last result, and one rank's verdict on it stands") {
  shared_memory::run(1, [](auto& world) {
    model net(world);
    data_parallel replica(world, net.list);
    net.gradients[0].set({infinity()});
    const lockstep::step_result step = replica.synchronize(mean_over(1));
    CHECK(!step.finite());
    net.gradients[0].set({0});
    const float negative = -1;
    check_refusal("not a count", [&] { replica.synchronize(mean_over(&negative)); });
    CHECK(!step.finite());
  });
}

TEST_CASE("the loss scale grows after clean steps and stops at its floor") {
  lockstep::loss_scaler scaler({4, 2, 3});
  for (const bool finite : {true, true, false, false, true, true}) scaler.update(finite);
  CHECK(scaler.scale() == 2);
  lockstep::loss_scaler resumed({4, 2, 3});
  resumed.restore(scaler.state());
  resumed.update(true);
  CHECK(resumed.scale() == 4);
  check_refusal("out of range", [&] { resumed.restore({0, 0}); });
}

}  // namespace test::training_suite
