// The training suite: what real loops do.
#pragma once

#include "training/suite_support.hpp"

namespace test::training_suite {

TEST_CASE_TEMPLATE_DEFINE("ranks count by their tokens, and a rank with none not at all", Backend, token_weights) {
  Backend::run(2, [](auto& world) {
    model net(world);
    net.values[0].set({by_rank(world, 7.0, 9.0)});
    data_parallel replica(world, net.list);
    CHECK(net.values[0].get()[0] == 7);

    net.gradients[0].set({by_rank(world, 8.0, 4.0)});
    CHECK(replica.synchronize(mean_over(by_rank(world, 1, 3))).total_weight() == 4);
    CHECK(net.gradient() == 5);

    net.gradients[0].set({by_rank(world, 8.0, 12.0)});
    const tensor tokens(world, {by_rank(world, 1.0, 3.0)}, dtype::i32);
    replica.synchronize(sum_over(static_cast<const std::int32_t*>(tokens.view().data())));
    CHECK(net.gradient() == 5);

    net.gradients[0].set({by_rank(world, not_a_number(), 4.0)});
    CHECK(replica.synchronize(mean_over(by_rank(world, 0, 3))).finite());
    CHECK(net.gradient() == 4);

    net.gradients[0].set({not_a_number()});
    CHECK(replica.synchronize(mean_over(0)).empty());
    CHECK(net.gradients[0].get_bytes() == bytes(4));
  });
}

TEST_CASE_TEMPLATE_DEFINE("streams of unequal length end together", Backend, uneven_streams) {
  Backend::run(2, [](auto& world) {
    model net(world);
    data_parallel replica(world, net.list);
    double weight = 0;
    for (int batches = by_rank(world, 3, 2);; --batches) {
      if (batches > 0) net.gradients[0].set({by_rank(world, 2.0, 4.0)});
      if (replica.synchronize(batches > 0 ? mean_over(1) : lockstep::end_of_data()).end_of_data()) break;
      weight -= net.gradient();
    }
    CHECK(weight == -8);
  });
}

TEST_CASE_TEMPLATE_DEFINE("a parameter that nobody used is reported and left alone", Backend, unused_parameters) {
  Backend::run(2, [](auto& world) {
    model net(world, {1, 1, 1});
    data_parallel replica(world, net.list);
    for (const bool overlap : {false, true}) {
      net.gradients[0].set({by_rank(world, 4.0, not_a_number())});
      net.gradients[1].set({by_rank(world, 99.0, 6.0)});
      net.gradients[2].set({77});
      replica.skip(slot(2));
      if (overlap) replica.begin(mean_over(1));
      replica.skip(slot(by_rank(world, 1U, 0U)));
      const lockstep::step_result step = overlap ? replica.finish() : replica.synchronize(mean_over(1));
      CHECK(numbers{net.gradient(0), net.gradient(1), net.gradient(2)} == numbers{2, 3, 77});
      CHECK((!step.unused(slot(0)) && !step.unused(slot(1)) && step.unused(slot(2))));
      CHECK(replica.norm() == doctest::Approx(std::sqrt(13.0)));
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("a null gradient is fine until another rank uses it", Backend, null_gradients) {
  Backend::run(2, [](auto& world) {
    model net(world);
    lockstep::tensor_view late;
    lockstep::parameters list;
    list.add("late", net.values[0], [&] { return late; });
    data_parallel replica(world, list);
    CHECK(replica.synchronize(mean_over(1)).unused(slot(0)));

    if (world.rank() == 0) late = net.gradients[0].view();
    const std::string message = message_of([&] { replica.synchronize(mean_over(1)); });
    CHECK(contains(message, rank_name(1, 2) + ": parameter 'late' has a null gradient") == (world.rank() == 1));

    late = net.gradients[0].view();
    net.gradients[0].set({by_rank(world, 1.0, 3.0)});
    replica.synchronize(mean_over(1));
    CHECK(net.gradient() == 2);
  });
}

TEST_CASE_TEMPLATE_DEFINE("a short accumulation window is still a mean", Backend, accumulation) {
  Backend::run(2, [](auto& world) {
    model net(world);
    data_parallel replica(world, net.list);
    const auto& calls = log_of(world);
    numbers results;
    for (int batch = 1; batch <= 6; ++batch) {
      net.gradients[0].set({batch + by_rank(world, 0.0, 2.0)});
      if (batch % 4 == 0 || batch == 6) {
        replica.synchronize(mean_over(1));
        results.push_back(net.gradient());
      } else {
        const std::uint64_t before = calls.collectives();
        replica.accumulate(mean_over(1));
        CHECK(calls.collectives() == before);
      }
    }
    CHECK(results == numbers{3.5, 6.5});
  });
}

TEST_CASE_TEMPLATE_DEFINE("a tied parameter waits for both uses and is updated once", Backend, tied_weights) {
  Backend::run(2, [](auto& world) {
    model net(world);
    CHECK(net.list.add("tied", net.values[0], net.gradients[0]) == slot(0));
    data_parallel replica(world, net.list);
    CHECK(replica.shards().size() == 1);
    replica.begin(mean_over(1));
    for (const double so_far : {1.0, 11.0}) {
      net.gradients[0].set({so_far * by_rank(world, 1, 3)});
      replica.ready(slot(0));
    }
    replica.finish();
    CHECK(net.gradient() == 22);
  });
}

TEST_CASE_TEMPLATE_DEFINE("rebind takes in an unfrozen or resized parameter", Backend, rebinding) {
  Backend::run(2, [](auto& world) {
    model net(world);
    model unfrozen(world, {3});
    data_parallel replica(world, net.list);
    replica.synchronize(mean_over(1));

    net.values[0] = tensor(world, {1, 2});
    net.gradients[0] = tensor(world, {0, by_rank(world, 2.0, 4.0)});
    check_refusal("'a' has a value of 2 x fp32", [&] { replica.synchronize(mean_over(1)); });

    net.list.add("unfrozen", unfrozen.values[0], unfrozen.gradients[0]);
    replica.rebind(net.list);
    unfrozen.gradients[0].set(numbers(3, by_rank(world, 1.0, 5.0)));
    replica.synchronize(mean_over(1));
    CHECK(unfrozen.gradient() == 3);
    CHECK(net.gradients[0].get()[1] == 3);
  });
}

TEST_CASE_TEMPLATE_DEFINE("resize copies nothing", Backend, resizing) {
  Backend::run(2, [](auto& world) {
    model net(world);
    tensor own(world, {0});
    net.list.add_buffer("own", own);
    data_parallel replica(world, net.list);
    replica.synchronize(mean_over(1));

    own.set({by_rank(world, 5.0, 6.0)});
    net.values[0] = tensor(world, {1, 2, 3});
    net.gradients[0] = tensor(world, {0, 0, by_rank(world, 2.0, 4.0)});
    replica.resize(net.list);
    CHECK((replica.shard_size() == 3 && own.get()[0] == by_rank(world, 5.0, 6.0)));
    replica.synchronize(mean_over(1));
    CHECK(net.gradients[0].get()[2] == 3);

    lockstep::data_parallel_options sharded;
    sharded.shard_optimizer = true;
    replica.rebind(net.list, sharded);
    check_refusal("turn shard_optimizer off", [&] { replica.resize(net.list); });
  });
}

TEST_CASE_TEMPLATE_DEFINE("models that differ after a resize are named", Backend, unlike_resizes) {
  check_refusal(rank_name(1, 2) + ": parameter 'a' differs", [] {
    Backend::run(2, [](auto& world) {
      model net(world);
      data_parallel replica(world, net.list);
      net.values[0] = tensor(world, {1, 2, by_rank(world, 3.0, 4.0)});
      net.gradients[0] = tensor(world, {0, 0, 0});
      replica.resize(net.list);
    });
  });
}

TEST_CASE_TEMPLATE_DEFINE("misuse names the parameter and loses nothing", Backend, misuse) {
  Backend::run(2, [](auto& world) {
    model net(world, {1, 1});
    data_parallel replica(world, net.list);
    check_refusal("'a' was marked ready outside a step", [&] { replica.ready(slot(0)); });
    check_refusal("without `begin`", [&] { replica.finish(); });
    check_refusal("not a count", [&] { replica.synchronize(mean_over(-1)); });
    check_refusal("not a count", [&] { replica.synchronize(mean_over(not_a_number())); });
    check_refusal("works on a step's result", [&] { replica.clip_norm(1); });
    check_refusal("reproducible mode", [&] { replica.leaves(8); });
    const lockstep::step_result earlier = replica.synchronize(mean_over(1));

    net.gradients[0].set({by_rank(world, 2.0, 4.0)});
    replica.begin(mean_over(1));
    replica.ready(slot(0));
    replica.skip(slot(1));
    check_refusal("'a' was marked ready twice", [&] { replica.ready(slot(0)); });
    check_refusal("'a' was skipped after", [&] { replica.skip(slot(0)); });
    check_refusal("'b' was marked ready after", [&] { replica.ready(slot(1)); });
    check_refusal("slot 2 of 2", [&] { replica.ready(slot(2)); });
    check_refusal("call `finish` first", [&] { replica.begin(mean_over(1)); });
    check_refusal("middle of a step", [&] { replica.rebind(net.list); });
    check_refusal("after the next step began", [&] { static_cast<void>(earlier.empty()); });
    replica.finish();
    CHECK(net.gradient() == 3);
  });
}

}  // namespace test::training_suite
