// The training suite: metrics, state beside the weights, and the checks that replicas agree.
#pragma once

#include "training/suite_support.hpp"

namespace test::training_suite {

TEST_CASE_TEMPLATE_DEFINE("metrics count each sample once", Backend, exact_metrics) {
  Backend::run(4, [](auto& world) {
    lockstep::mean_metric accuracy;
    std::vector<std::uint64_t> indices{4};  // as padding would repeat it
    std::vector<float> predictions{40, 41};
    const lockstep::batch_sampler sampler(world, 5, 8);
    for (const auto& batch : sampler.epoch(0)) {
      for (const std::uint64_t index : batch) {
        accuracy.add(index < 2 ? 1 : 0);
        indices.push_back(index);
        for (const std::uint64_t column : {0U, 1U}) predictions.push_back(static_cast<float>(10 * index + column));
      }
    }
    CHECK(accuracy.result(world) == 0.4);
    CHECK(accuracy.merged(world).count() == 5);
    CHECK(gather_in_order(world, indices, predictions) == std::vector<float>{0, 1, 10, 11, 20, 21, 30, 31, 40, 41});

    lockstep::mean_metric loss;
    loss.add(world.rank().value() < 2 ? 0.25 : 0.875);
    const std::uint64_t before = log_of(world).collectives();
    CHECK(loss.mean() != 0.5625);
    CHECK(log_of(world).collectives() == before);
    CHECK(loss.result(world) == 0.5625);
  });
}

TEST_CASE_TEMPLATE_DEFINE("buffers are copied or averaged", Backend, buffers) {
  Backend::run(2, [](auto& world) {
    model net(world);
    tensor mean(world, {by_rank(world, 5.0, 6.0)});
    tensor batches(world, {by_rank(world, 7.0, 8.0)}, dtype::i64);
    net.list.add_buffer("running_mean", mean);
    net.list.add_buffer("batches", batches);
    data_parallel replica(world, net.list);
    CHECK(mean.get()[0] == 5);
    for (const auto mode : {lockstep::buffer_mode::copy, lockstep::buffer_mode::mean}) {
      mean.set({by_rank(world, 1.0, 3.0)});
      batches.set({by_rank(world, 10.0, 20.0)});
      replica.synchronize_buffers(mode);
      CHECK(mean.get()[0] == (mode == lockstep::buffer_mode::copy ? 1 : 2));
      CHECK(batches.get()[0] == 10);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("one seed gives equal weights and unrelated masks", Backend, seeds) {
  Backend::run(4, [](auto& world) {
    const auto shared = world.all_gather_value(lockstep::shared_seed(world));
    CHECK(std::count(shared.begin(), shared.end(), shared[0]) == 4);

    const auto mask = [](std::uint64_t rank) { return random_stream(lockstep::derive_seed(42, rank)).next(); };
    const auto masks = world.all_gather_value(mask(static_cast<std::uint64_t>(world.rank().value())));
    for (std::size_t rank = 1; rank < 4; ++rank) {
      CHECK(masks[rank] == mask(rank));
      CHECK(std::abs(__builtin_popcountll(masks[rank] ^ masks[rank - 1]) - 32) < 16);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("shared batch-norm equals one rank's, with an empty rank", Backend, batch_norm) {
  Backend::run(3, [](auto& world) {
    // One rank would hold x = 1e6 + {1, 3, 8}, with dy = {3, 6, 12} / 3 from a mean loss.
    const auto rank = static_cast<std::size_t>(world.rank().value());
    const std::size_t count = std::array<std::size_t, 3>{2, 0, 1}[rank];
    const auto own = [&](double first, double last) {
      return tensor(world, {numbers{first, not_a_number(), last}[rank], 0});
    };
    lockstep::shared_batch_norm layer(world, 2);
    auto mean = own(1e6 + 2, 1e6 + 8);
    auto variance = own(1, 0);
    layer.forward(count, mean, variance);
    CHECK(mean.get() == numbers{1e6 + 4, 0});
    CHECK(variance.get()[0] == doctest::Approx(26.0 / 3).epsilon(1e-6));
    CHECK(layer.total_count() == 3);
    tensor total(world, numbers{0});
    lockstep::detail::adapter_access::copy_total_count(layer, total, world.stream());
    CHECK(total.get() == numbers{3});

    auto dy = own((3 + 6) / 2.0, 12);
    auto dy_centred = own((3 * -3 + 6 * -1) / 2.0, 12 * 4);
    if (count != 0) check_refusal("a weight of 0", [&] { layer.backward(sum_over(0), dy, dy_centred); });
    layer.backward(mean_over(count), dy, dy_centred);
    // The step will weigh this rank by count / 3, which must give back one rank's means.
    const double weight = static_cast<double>(count) / 3;
    CHECK(dy.get()[0] * weight == doctest::Approx(count == 0 ? 0 : 7.0 / 3));
    CHECK(dy_centred.get()[0] * weight == doctest::Approx(count == 0 ? 0 : 11.0 / 3));
  });
}

TEST_CASE_TEMPLATE_DEFINE("models that differ are named with both sizes", Backend, differing_models) {
  check_refusal(
      rank_name(2, 3) + ": has parameter 'b' as fp32 [6], where " + rank_name(0, 3) + " has parameter 'b' as fp32 [8]",
      [] {
        Backend::run(3, [](auto& world) {
          model net(world, {1, world.rank() == 2 ? 6U : 8U});
          const data_parallel replica(world, net.list);
        });
      });
  check_refusal(rank_name(1, 2) + ": has no more than 1 parameter, where " + rank_name(0, 2) + " has parameter 'b'",
                [] {
                  Backend::run(2, [](auto& world) {
                    model net(world, std::vector<std::size_t>(by_rank(world, 2U, 1U), 1));
                    const data_parallel replica(world, net.list);
                  });
                });
}

TEST_CASE_TEMPLATE_DEFINE("weights that change behind the library are named within 100 steps", Backend, drift) {
  check_refusal(rank_name(1, 2) + ": parameter 'b' differs from " + rank_name(0, 2) + "'s by step 129", [] {
    Backend::run(2, [](auto& world) {
      model net(world, {5, 3});
      lockstep::data_parallel_options options;
      options.replica_check = lockstep::on_drift::fail;
      data_parallel replica(world, net.list, options);
      for (int step = 0; step < 66 + 100; ++step) {
        if (step == 66 && world.rank() == 1) net.values[1].set({0, 1e-30, 0});
        replica.synchronize(mean_over(1)).empty();
      }
    });
  });
}

TEST_CASE_TEMPLATE_DEFINE("compare_with_one_rank tells a right integration from a wrong one", Backend,
                          one_rank_comparison) {
  Backend::run(2, [](auto& world) {
    model net(world, {1, 1});
    data_parallel replica(world, net.list);
    for (const bool weighs_by_tokens : {true, false}) {
      net.gradients[0].set({1});
      net.gradients[1].set({by_rank(world, 8.0, 4.0)});
      replica.synchronize(mean_over(weighs_by_tokens ? by_rank(world, 1, 3) : 1));
      const lockstep::gradient_comparison found = compare_with_one_rank(replica, [&] {
        CHECK(net.gradient(1) == 0);
        net.gradients[0].set({1});
        net.gradients[1].set({5});
      });
      CHECK(found.relative_error == doctest::Approx(weighs_by_tokens ? 0 : 0.2));
      CHECK(found.parameter == (weighs_by_tokens ? "" : "b"));
      CHECK(net.gradient(1) == (weighs_by_tokens ? 5 : 6));
    }
  });
}

}  // namespace test::training_suite
