#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/detail/sharding/sharded_trainer.hpp"
#include "modes/pipeline_suite.hpp"
#include "modes/sharding_suite.hpp"
#include "support/allocations.hpp"
#include "support/host_backend.hpp"
#include "support/warnings.hpp"

LOCKSTEP_SHARDING_SUITE(test::shared_memory)
LOCKSTEP_PIPELINE_SUITE(test::shared_memory)

namespace test::modes {

/// Gathers and reductions run beside the program, whether or not there is a core to spare.
struct with_progress_thread {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
    on_threads(ranks, [&](lockstep::job& job) {
      auto world = connect_with_progress_thread(job);
      body(world);
    });
  }
};

/// A step over plain units that computes nothing.
void walk(lockstep::fully_sharded<lockstep::host::transport>& model, std::size_t units, double gradient) {
  for (std::size_t index = 0; index < units; ++index) {
    model.gather(unit(index));
    model.release(unit(index));
  }
  model.begin(lockstep::mean_over(1));
  for (std::size_t index = units; index-- > 0;) {
    model.gather_for_backward(unit(index));
    *static_cast<float*>(model.gradient(slot(index)).data()) = static_cast<float>(gradient);
    model.reduce(unit(index));
  }
  model.finish();
  model.clip_norm(1);
}

TEST_CASE("six ranks train as one process does, in any grid") {
  shared_memory::run(6, [](lockstep::host::communicator& world) {
    for (const int inner : {6, 3, 2}) {
      sharded_learner sharded(world, inner);
      check_against_one_process(sharded);
      pipeline_learner piped(world, inner);
      check_against_one_process(piped);
    }
  });
}

TEST_CASE("steady steps allocate nothing") {
  shared_memory::run(2, [](lockstep::host::communicator& world) {
    lockstep::sharded_parameters list;
    for (const std::size_t size : {3000U, 50U, 9000U, 700U})
      list.add(list.add_unit("unit"), std::to_string(size), {size});
    auto model = plain_model(world, list);
    plain_stage stage(world.split(0));
    const auto forward = [&](micro_batch& micro) {
      stage.is_last ? stage.weigh()(micro) : micro.add_output(stage.value);
    };
    const auto backward = [&](micro_batch& micro) {
      if (stage.is_last) micro.set_input_gradient(micro.input());
    };
    std::size_t before = 0;
    for (int step = 0; step < 20; ++step) {
      if (step == 3) before = allocations_of_this_thread();
      walk(model, 4, world.rank().value());
      stage.model.step(3, forward, backward);
      stage.model.clip_norm(1);
    }
    CHECK(allocations_of_this_thread() == before);
  });
}

TEST_CASE("a rank holds its shards and four units, however many there are") {
  shared_memory::run(4, [](lockstep::host::communicator& world) {
    constexpr std::size_t units = 12;
    constexpr std::size_t unit_bytes = 4096 * sizeof(float);
    lockstep::sharded_parameters list;
    for (std::size_t index = 0; index < units; ++index) list.add(list.add_unit("unit"), std::to_string(index), {4096});
    auto model = plain_model(world, list);
    for (int step = 0; step < 3; ++step) walk(model, units, world.rank().value());
    CHECK(lockstep::detail::access::state(model)->memory_bytes() == (2 * units / 4 + 4) * unit_bytes);
  });
}

TEST_CASE("the next unit is fetched ahead in both directions, once each") {
  lockstep::detail::fetch_order order(3);
  const auto guesses = [&](const std::vector<lockstep::detail::unit_use>& uses) {
    std::string text;
    for (const lockstep::detail::unit_use use : uses) {
      const auto next = order.next_after(use, use.is_backward);
      text += next ? std::to_string(*next) : "-";
    }
    order.end_micro_batch();
    return text;
  };
  CHECK(guesses({{0, false}, {1, false}, {2, false}, {2, true}, {1, true}, {0, true}}) == "12-10-");
  const std::vector<lockstep::detail::unit_use> towers{{1, false}, {0, false}, {2, false},
                                                       {2, true},  {1, true},  {0, true}};
  guesses(towers);
  CHECK(guesses(towers) == "02-10-");
}

TEST_CASE("the report of a pipeline gives each stage's idle time") {
  shared_memory::run(2, [](lockstep::host::communicator& world) {
    plain_stage stage(world);
    for (int step = 0; step < 12; ++step) stage.model.step(4, stage.weigh(), do_nothing);
    const std::string summary = stage.model.report().summary();
    CAPTURE(summary);
    CHECK((contains(summary, "2 ranks, 12 steps") && contains(summary, "idle: stage 0 ") &&
           contains(summary, ", stage 1 ")));
    CHECK(contains(summary, "with 4 micro-batches, equal stages idle for 20%"));
    CHECK(contains(lockstep::report(world).summary(), "idle: stage 0 "));
  });
}

TEST_CASE("the report counts the traffic between replicas") {
  shared_memory::run(4, [](lockstep::host::communicator& world) {
    const auto sharers = world.split(world.rank().value() / 2);
    lockstep::sharded_parameters list;
    list.add(list.add_unit("a"), "a", {1 << 18});
    lockstep::fully_sharded model(sharers, world.split(world.rank().value() % 2), list);
    for (int step = 0; step < 12; ++step) walk(model, 1, world.rank().value());
    const std::string summary = model.report().summary();
    CHECK_MESSAGE((contains(summary, "2 ranks (one of 2 replicas)") && contains(summary, "traffic: 2.0")), summary);
    CHECK(!contains(summary, "forecast"));
  });
}

TEST_CASE("a matrix that was never given values is named") {
  for (const bool is_meant : {false, true}) {
    const std::string printed = printed_by(2, [&](lockstep::job& job) {
      lockstep::fully_sharded model(lockstep::host::connect(job), describe_network());
      for (std::size_t index = 0; index < 2 * layers; index += 2) {
        if (index != 4 || is_meant) model.assign(slot(index), scaled(starting_value(index), index == 4 ? 0 : 1));
      }
      model.begin(lockstep::mean_over(0));
      model.finish();
    });
    CHECK_MESSAGE(occurrences(printed, "is still zero") == (is_meant ? 0 : 1), printed);
    CHECK(contains(printed, "'fc2.weight' is still zero") == !is_meant);
  }
}

TEST_CASE("a failure's history names units whose model and group are gone") {
  const std::string printed = printed_by(2, [](lockstep::job& job) {
    lockstep::sharded_parameters list;
    list.add(list.add_unit("a unit whose name is too long to lie in its string"), "a", {200});
    lockstep::fully_sharded model(lockstep::host::connect(job), list);
    model.gather(unit(0));
    if (job.rank() == 1) throw std::runtime_error("planted");
    model.report();
  });
  CHECK_MESSAGE(occurrences(printed, "of unit '") == occurrences(printed, "of unit 'a unit whose name"), printed);
  CHECK(contains(printed, "of unit '"));
}

TEST_CASE("replicas whose shards differ are named") {
  for (const bool differ : {true, false}) {
    const std::string printed = printed_by(4, [&](lockstep::job& job) {
      const auto world = lockstep::host::connect(job);
      const auto sharers = world.split(world.rank().value() / 2);
      lockstep::fully_sharded model(sharers, world.split(world.rank().value() % 2), plain_units(1));
      write(world, model.own_values(), numbers(model.shard_size(), differ && world.rank() == 3 ? 2 : 1));
      for (int step = 0; step < 2; ++step) walk(model, 1, world.rank().value());
    });
    CHECK_MESSAGE(occurrences(printed, "differs from") == (differ ? 1 : 0), printed);
    CHECK(contains(printed, "rank 3: parameter 'a' differs from rank 1's") == differ);
  }
}

TEST_CASE("samples that are dealt wrongly draw a warning in either mode") {
  const std::string piped = printed_by(2, [](lockstep::job& job) {
    pipeline_learner learner(lockstep::host::connect(job), 2);
    const lockstep::batch_sampler for_training(learner.replicas, 100, 10);
    learner.step(1, {10, 2});
    const lockstep::batch_sampler for_validation(job, 100, 10);
    for (int batch = 0; batch < 2; ++batch) learner.model.evaluate(1, do_nothing);
  });
  CHECK_MESSAGE(occurrences(piped, "deals each batch to 2 ranks, where 1 pipeline") == 1, piped);
  for (const bool are_same : {true, false}) {
    const std::string seeded = printed_by(2, [&](lockstep::job& job) {
      pipeline_learner learner(lockstep::host::connect(job), 2);
      const lockstep::batch_sampler sampler(learner.replicas, 100, 10, {are_same ? 0 : index_of(learner.world)});
      learner.step(1, {(*sampler.epoch(0).begin()).size(), 2});
    });
    CHECK_MESSAGE(contains(seeded, "warning") == !are_same, seeded);
    CHECK(contains(seeded, "the last stage's 100 samples in batches of 10 with seed 1") == !are_same);
  }
  for (const bool are_same : {true, false}) {
    const std::string sharded = printed_by(2, [&](lockstep::job& job) {
      lockstep::fully_sharded model(lockstep::host::connect(job), plain_units(2));
      for (int step = 0; step < 9; ++step) walk(model, 2, are_same ? 1 : 1 + job.rank().value());
    });
    CHECK_MESSAGE(contains(sharded, "keep computing the same gradients") == are_same, sharded);
    CHECK(occurrences(sharded, "'a' is still zero in the first step, as all others are") == 1);
  }
}

}  // namespace test::modes

LOCKSTEP_SHARDING_SUITE(test::modes::with_progress_thread)
