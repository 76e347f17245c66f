// Mistakes that a program could make on purpose: each gets one warning, and right programs get none.
#include "support/warnings.hpp"

#include <doctest/doctest.h>

#include "training/suite_support.hpp"

namespace test::training_suite {
namespace {

using host_world = lockstep::host::communicator;

std::string printed_in(int ranks, const std::function<void(host_world&)>& body) {
  return printed_by(ranks, [&](lockstep::job& job) {
    host_world world = lockstep::host::connect(job);
    body(world);
  });
}

void check_one_warning(const std::string& printed, const std::string& part) {
  CHECK_MESSAGE(occurrences(printed, "warning: ") == 1, printed);
  CHECK_MESSAGE(contains(printed, part), printed);
  CHECK_MESSAGE(!contains(printed, "failed"), printed);
}

void check_silent(const std::string& printed) {
  CHECK_MESSAGE((!contains(printed, "warning: ") && !contains(printed, "failed")), printed);
}

std::uint64_t rank_of(const host_world& world) { return static_cast<std::uint64_t>(world.rank().value()); }

/// Takes steps in which every element of the gradient is `gradient(step)`.
void train(const host_world& world, int steps, const std::function<double(int)>& gradient,
           const lockstep::data_parallel_options& options = {}) {
  model net(world, {5, 3});
  data_parallel replica(world, net.list, options);
  for (int step = 0; step < steps; ++step) {
    net.gradients[0].set(numbers(5, gradient(step)));
    net.gradients[1].set(numbers(3, 0));
    if (options.leaves == 0) {
      replica.synchronize(mean_over(1));
      continue;
    }
    for (const lockstep::leaf& leaf : replica.leaves(8)) replica.add_leaf(leaf, mean_over(1));
    replica.finish();
  }
}

TEST_CASE("a dropped step that the program does not ask about is named") {
  const auto drop = [](bool asks) {
    return printed_in(2, [&](host_world& world) {
      model net(world);
      data_parallel replica(world, net.list);
      if (world.rank() == 1) replica.drop_step();
      const lockstep::step_result step = replica.synchronize(mean_over(1));
      if (asks) CHECK(step.dropped());
      replica.synchronize(mean_over(1));
    });
  };
  check_one_warning(drop(false), "rank 1: step 1 was dropped");
  check_silent(drop(true));
}

void train_apart(const host_world& world, int steps) {
  train(world, steps, [&](int /*step*/) { return world.rank().value(); });
}

}  // namespace

TEST_CASE("samplers that differ between ranks are named after the first step") {
  const auto printed_with = [](const std::function<void(const host_world&, std::uint64_t odd)>& begin_epoch) {
    return printed_in(3, [&](host_world& world) {
      const std::uint64_t before = log_of(world).collectives();
      begin_epoch(world, world.rank() == 2 ? 1 : 0);
      CHECK(log_of(world).collectives() == before);
      lockstep::batch_sampler(world, 10, 4, {0, false}).epoch(0);  // for validation
      train_apart(world, 1);
      train_apart(world, 1);
    });
  };
  using lockstep::batch_sampler;
  const std::string seeded = printed_with([](auto& world, auto odd) { batch_sampler(world, 1000, 6, {odd}).epoch(0); });
  check_one_warning(seeded, "rank 2: its sampler differs from rank");
  CHECK(contains(seeded, "in its seed (from 0 to 1)"));
  check_one_warning(printed_with([](auto& world, auto odd) { batch_sampler(world.job(), 1000 + odd, 6).epoch(0); }),
                    "number of samples (from 1000 to 1001)");
  check_one_warning(printed_with([](auto& world, auto odd) { batch_sampler(world, 1000, 6 + odd).epoch(0); }),
                    "global batch size (from 6 to 7)");
  check_one_warning(printed_with([](auto& world, auto odd) { batch_sampler(world, 1000, 6).epoch(odd); }),
                    "epoch (from 0 to 1)");
  check_one_warning(printed_with([](auto& world, auto odd) { batch_sampler(world, 1000, 6).epoch(0, 6 * odd); }),
                    "place in the epoch");
  check_one_warning(printed_with([](auto& world, auto odd) {
                      lockstep::weighted_sampler(world, std::vector{1 + odd, 2 - odd}, 9, 3).epoch(0);
                    }),
                    "weights or lengths");
  check_one_warning(printed_with([](auto& world, auto odd) {
                      lockstep::token_budget_sampler(world, std::vector{1 + odd, 2 - odd}, 9).epoch(0);
                    }),
                    "weights or lengths");
  check_one_warning(printed_with([](auto& world, auto odd) {
                      const batch_sampler sampler(world, 1000, 6, {odd});
                      if (world.rank() == 0) sampler.epoch(0);  // to look at a batch
                      sampler.epoch(0);
                    }),
                    "in its seed");
  check_silent(printed_with([](auto& world, auto odd) {
    batch_sampler(world, 1000, 6).epoch(0);
    if (odd == 1) batch_sampler(world, 50, 6).epoch(0);  // one rank looks at other data alone
  }));
}

TEST_CASE("each group's samplers are compared among its own ranks, also in sparse steps") {
  check_silent(printed_in(4, [](host_world& world) {
    const host_world row = world.split(world.rank().value() / 2);
    const host_world column = world.split(world.rank().value() % 2);
    lockstep::batch_sampler(row, 100, 4, {rank_of(world) / 2}).epoch(0);
    lockstep::batch_sampler(column, 100, 4, {rank_of(world) % 2}).epoch(0);
    train_apart(row, 2);
    train_apart(column, 2);
  }));
  const std::string printed = printed_in(2, [](host_world& world) {
    lockstep::batch_sampler(world, 100, 4, {rank_of(world)}).epoch(0);
    lockstep::sparse_reducer(world, "table", 9, 1).reduce(std::vector{rank_of(world)}, std::vector{1.0F}, mean_over(1));
  });
  check_one_warning(printed, "rank 1: its sampler differs from rank 0's in its seed");
}

TEST_CASE("ranks that keep computing the same gradients get one warning") {
  const auto printed_with = [](const std::function<double(int step, int rank)>& gradient,
                               const lockstep::data_parallel_options& options = {}) {
    return printed_in(2, [&](host_world& world) {
      train(world, 70, [&](int step) { return gradient(step, world.rank().value()); }, options);
    });
  };
  const auto alike = [](int step, int /*rank*/) { return step + 1; };
  check_one_warning(printed_with(alike), "all 2 ranks keep computing the same gradients");
  lockstep::data_parallel_options options;
  options.leaves = 4;
  check_one_warning(printed_with(alike, options), "the same gradients");
  options.replica_check = lockstep::on_drift::ignore;
  check_silent(printed_with(alike, options));
  check_silent(printed_with([](int, int) { return 0; }));
  check_silent(printed_with([](int, int rank) { return 1 - 2 * rank; }));
  check_silent(printed_with([](int step, int rank) { return step < 5 ? 1 : rank; }));

  const std::string sparse = printed_in(2, [](host_world& world) {
    lockstep::sparse_reducer reducer(world, "table", 99, 1);
    for (int step = 0; step < 20; ++step) reducer.reduce(std::vector{step}, std::vector{1.0F}, mean_over(1));
  });
  check_one_warning(sparse, "the same gradients");
}

TEST_CASE("a null view as a gradient is named at set-up") {
  for (const int ranks : {1, 2}) {
    const std::string printed = printed_in(ranks, [](host_world& world) {
      std::vector<float> value(3);
      lockstep::parameters list;
      list.add("w", value, lockstep::host_view(static_cast<float*>(nullptr), 3));
      CHECK(data_parallel(world, list).synchronize(mean_over(1)).unused(slot(0)));
    });
    check_one_warning(printed, "rank 0: parameter 'w' has a null view as its gradient");
    CHECK(contains(printed, "pass a callable"));
  }
}

TEST_CASE("a layout that changes after set-up is named") {
  const std::string printed = printed_in(1, [](host_world& world) {
    model net(world, {6});
    lockstep::tensor_view gradient = net.gradients[0].view().with_shape({2, 3});
    lockstep::parameters list;
    list.add("w", net.values[0].view().with_shape({2, 3}), [&] { return gradient; });
    data_parallel replica(world, list);
    gradient = gradient.with_shape({2, 3}, {1, 2});
    for (int step = 0; step < 3; ++step) replica.synchronize(mean_over(1));
  });
  check_one_warning(printed, "parameter 'w' now has a gradient of fp32 [2, 3] with strides [1, 2]");
}

TEST_CASE("one rank that is first asked late whether a step overflowed says so, and is exact from then on") {
  const auto printed_with = [](int first_asked) {
    return printed_in(1, [&](host_world& world) {
      model net(world);
      data_parallel replica(world, net.list);
      for (int step = 0; step < 120; ++step) {
        net.gradients[0].set({infinity()});
        const lockstep::step_result result = replica.synchronize(mean_over(1));
        if (step != 110) net.gradients[0].set({0});
        if (step == first_asked || step >= 110) CHECK(!result.finite());
      }
    });
  };
  check_silent(printed_with(99));
  check_one_warning(printed_with(110), "`finite` was first asked in step 111");
}

TEST_CASE("a backward that adds to gradients which accumulate has taken is named") {
  const auto printed_with = [](bool adds, int micro_batches) {
    return printed_in(2, [&](host_world& world) {
      model net(world, {200});
      data_parallel replica(world, net.list);
      random_stream random(rank_of(world));
      for (int step = 0; step < 20; ++step) {
        numbers gradient(200);
        for (int part = 1; part <= micro_batches; ++part) {
          for (double& each : gradient) each = (adds ? each : 0) + random.real();
          net.gradients[0].set(gradient);
          if (part < micro_batches) replica.accumulate(mean_over(4));
        }
        replica.synchronize(mean_over(4));
      }
    });
  };
  for (const int micro_batches : {2, 5}) {
    check_one_warning(printed_with(true, micro_batches), "set them to zero after it");
    check_silent(printed_with(false, micro_batches));
  }
}

TEST_CASE("batch-norm says when it has to guess which use a backward belongs to") {
  const auto printed_with = [](std::size_t first_count) {
    return printed_in(1, [&](host_world& world) {
      lockstep::shared_batch_norm layer(world, 1);
      std::vector<float> a{0};
      std::vector<float> b{0};
      for (int step = 0; step < 3; ++step) {
        for (const std::size_t count : {first_count, std::size_t{10}}) layer.forward(count, a, b);
        for (int use = 0; use < 2; ++use) layer.backward(sum_over(1), a, b);
      }
    });
  };
  check_one_warning(printed_with(100), "is used on 100 and on 10 values");
  check_silent(printed_with(10));
}

}  // namespace test::training_suite
