// What a step asks of CUDA and NCCL, as the stand-ins count it.
#include <future>

#include "cuda/layered_model.hpp"
#include "support/sanitizers.hpp"
#include "support/warnings.hpp"

namespace step_cost_tests {

using lockstep::mean_over;
using lockstep::slot;
using test::gpu_world;
using test::layered_model;
using test::placement;
using test::standin_backend;

constexpr std::size_t wave_bytes = test::wave_floats * sizeof(float);

/// Of the third step. The first also sums the weights beforehand, and the report looks at the first two.
standin::activity cost_of_step(const gpu_world& world, layered_model& model,
                               const lockstep::data_parallel_options& options, bool overlaps = false) {
  lockstep::data_parallel replica(world, model.list(), options);
  model.write_all(world.size() == 1 ? 2 : 1 + 2 * test::rank_of(world));
  for (int step = 1; step < 3; ++step) replica.synchronize(mean_over(1), model.stream());
  standin::this_thread() = {};
  if (overlaps) {
    replica.begin(mean_over(1), model.stream());
    for (std::size_t i = model.sizes.size(); i-- > 0;) replica.ready(slot(i), model.stream());
    replica.finish(model.stream());
  } else {
    replica.synchronize(mean_over(1), model.stream());
  }
  const standin::activity cost = standin::this_thread();
  CHECK(cost.allocations == 0);
  CHECK(cost.host_waits == 0);
  CHECK(model.holds(0, 2));
  return cost;
}

/// The buckets in each wave.
std::vector<std::size_t> waves_of(const std::vector<std::size_t>& kibibytes, lockstep::detail::bucket_home home) {
  lockstep::detail::bucket_plan plan(kibibytes.size());
  std::vector<lockstep::detail::bucket_route> routes(plan.size());
  for (std::size_t i = 0; i < plan.size(); ++i) {
    plan[i].count = kibibytes[i] * 256;
    routes[i].home = home;
  }
  join_into_waves(plan, routes);
  std::vector<std::size_t> waves{0};
  for (const auto& route : routes) {
    ++waves.back();
    if (route.ends_wave) waves.push_back(0);
  }
  waves.pop_back();
  return waves;
}

TEST_SUITE_BEGIN("step cost");

TEST_CASE("a step of B buckets makes B collectives and 2B kernels, and small buckets share one launch") {
  struct shape {
    std::vector<std::size_t> layers;
    std::size_t bucket_bytes, buckets, launches;
  };
  const std::vector<shape> shapes{{{50, 3, 7}, 0, 1, 1},
                                  {{64, 64, 32, 32, 64, 64}, 256, 5, 1},
                                  {std::vector<std::size_t>(300, 3), 0, 3, 1},
                                  {test::layers_for(3), wave_bytes, 3, 3}};
  standin_backend::run(2, [&](gpu_world& world) {
    for (const shape& each : shapes) {
      layered_model model(world, each.layers, placement::scattered);
      const standin::activity cost =
          cost_of_step(world, model, test::with_buckets_of(each.bucket_bytes), world.rank().value() == 0);
      CHECK(cost.collectives == each.buckets);
      CHECK(cost.nccl_launches == each.launches);
      CHECK(cost.kernels == 2 * each.buckets);
    }
  });
}

TEST_CASE("an int8 step neither allocates nor waits") {
  standin_backend::run(2, [&](gpu_world& world) {
    layered_model model(world, {300, 3, 7}, placement::pooled);
    lockstep::data_parallel_options options = test::with_buckets_of(0);
    options.wire_type = lockstep::dtype::i8;
    lockstep::data_parallel replica(world, model.list(), options);
    model.write_all(1);
    for (int step = 1; step <= 3; ++step) {
      standin::this_thread() = {};
      replica.synchronize(mean_over(1), model.stream());
    }
    CHECK(standin::this_thread().allocations == 0);
    CHECK(standin::this_thread().host_waits == 0);
  });
}

TEST_CASE("with a 16-bit wire the totals are a second sum of the same launch") {
  standin_backend::run(2, [](gpu_world& world) {
    layered_model model(world, {50, 3, 7}, placement::scattered);
    lockstep::data_parallel_options options = test::with_buckets_of(0);
    options.wire_type = lockstep::dtype::bf16;
    const standin::activity cost = cost_of_step(world, model, options);
    CHECK(cost.collectives == 2);
    CHECK(cost.nccl_launches == 1);
    CHECK(cost.kernels == 2);
  });
}

TEST_CASE("a single rank makes one kernel for each bucket, and one more") {
  standin_backend::run(1, [](gpu_world& world) {
    layered_model model(world, {64, 64, 64}, placement::scattered);
    CHECK(cost_of_step(world, model, test::with_buckets_of(256)).kernels == 4);
  });
}

TEST_CASE("the allocator's gradients are reduced where they lie, in registered memory") {
  standin_backend::run(2, [](gpu_world& world) {
    layered_model in_order(world, {5000, 3, 7}, placement::pooled);
    standin::activity cost = cost_of_step(world, in_order, test::with_buckets_of(0));
    CHECK(cost.largest_reduction == in_order.gradients[0]);
    CHECK(cost.registered_collectives == 1);
    CHECK(cost.nccl_launches == 1);
    CHECK(cost.kernels == 2);

    // Another allocation lies between the two that are bound.
    in_order.sizes[1] = 0;
    cost = cost_of_step(world, in_order, test::with_buckets_of(0));
    CHECK(cost.registered_collectives == 2);
    CHECK(cost.nccl_launches == 1);
  });
}

TEST_CASE("a group registers memory that came from its parent's allocator") {
  standin_backend::run(2, [](gpu_world& world) {
    layered_model model(world, {10, 20}, placement::pooled);
    CHECK(cost_of_step(world.split(0, 0), model, test::with_buckets_of(0)).registered_collectives == 1);
  });
}

TEST_CASE("the allocator takes little more than a transformer's gradients need") {
  standin_backend::run(1, [](gpu_world& world) {
    lockstep::cuda::allocator<float> floats(world);
    constexpr std::size_t width = 1600;
    std::size_t needed = 0;
    for (int block = 0; block < 6; ++block) {
      for (const std::size_t rows : {3 * width, width, 4 * width, 4 * width}) {
        floats.allocate(rows * width);
        floats.allocate(rows);
        needed += (rows * width + rows) * sizeof(float);
      }
    }
    CHECK(lockstep::detail::comm_of(world).device_bytes_in_use() < needed + needed / 4);
  });
}

TEST_CASE("ranks that allocated in different orders pack their gradients, and are told so") {
  const std::string said = test::printed_by(2, [](lockstep::job& job) {
    const gpu_world world = standin::connect(job);
    layered_model model(world, {50, 3, 7}, world.rank().value() == 0 ? placement::pooled : placement::pooled_shuffled);
    CHECK(cost_of_step(world, model, test::with_buckets_of(0)).registered_collectives == 0);
  });
  CHECK(test::occurrences(
            said, "'layer0' are copied at every step, since rank 1 does not have them at the same places") == 1);
}

TEST_CASE("gradients that alternate with other tensors in the allocator's memory are packed, with a warning") {
  const std::string said = test::printed_by(2, [](lockstep::job& job) {
    const gpu_world world = standin::connect(job);
    layered_model model(world, std::vector<std::size_t>(20, 10), placement::pooled);
    for (std::size_t value = 1; value < 20; value += 2) model.sizes[value] = 0;
    CHECK(cost_of_step(world, model, test::with_buckets_of(0)).collectives == 1);
  });
  CHECK(test::contains(said, "use it for all gradients and for nothing else"));
}

TEST_CASE("an arena's buckets that start off NCCL's 16-byte path are packed") {
  standin_backend::run(2, [](gpu_world& world) {
    layered_model model(world, {65, 64, 64}, placement::arena);
    const standin::activity cost = cost_of_step(world, model, test::with_buckets_of(260));
    CHECK(cost.collectives >= 3);
    CHECK(cost.unaligned_collectives == 0);
  });
}

TEST_CASE("buckets that need no packing are joined in waves that grow, and shrink again towards the end") {
  using lockstep::detail::bucket_home;
  std::vector<std::size_t> bert(18, 25 * 1024);
  bert[0] = 1024;
  CHECK(waves_of(bert, bucket_home::packed) == std::vector<std::size_t>(18, 1));
  CHECK(waves_of(bert, bucket_home::pooled) == std::vector<std::size_t>{1, 1, 1, 2, 4, 4, 2, 1, 1, 1});
  CHECK(waves_of({1024, 600, 600, 600, 600, 600}, bucket_home::packed) == std::vector<std::size_t>{2, 3, 1});
}

// It looks at memory while a kernel writes to it.
TEST_CASE("a bucket is made ready while the collective before it still runs" * doctest::skip(test::races_are_fatal)) {
  std::promise<void> seen;
  standin_backend::run(2, [&](gpu_world& world) {
    layered_model model(world, test::layers_for(4), placement::arena);
    lockstep::data_parallel replica(world, model.list(), test::with_buckets_of(wave_bytes));
    model.write_all(2);
    replica.synchronize(mean_over(1), model.stream());
    replica.begin(mean_over(1), model.stream());
    for (const std::size_t layer : {7U, 6U}) replica.ready(slot(layer), model.stream());
    const auto wait = [](void* promise) { static_cast<std::promise<void>*>(promise)->get_future().wait(); };
    if (world.rank().value() == 1) test::succeed(cudaLaunchHostFunc(model.stream(), wait, &seen));
    for (const std::size_t layer : {5U, 4U, 3U, 2U}) replica.ready(slot(layer), model.stream());
    if (world.rank().value() == 0) {
      // Rank 1's GPU holds up the second bucket, and the third gets this rank's share of the weight.
      CHECK(lockstep::detail::poll_until([&] { return model.holds(2, 1); }, std::chrono::seconds(30)));
      seen.set_value();
    }
    replica.finish(model.stream());
    CHECK(model.holds(2, 2));
  });
}

TEST_SUITE_END();

}  // namespace step_cost_tests
