// The training suite: tensors that move, overlap or change their layout after set-up, and what else a step carries.
#pragma once

#include <csignal>

#include "training/suite_support.hpp"

namespace test::training_suite {

inline lockstep::tensor_view by_rows(const lockstep::tensor_view& flat) { return flat.with_shape({2, 3}); }
inline lockstep::tensor_view by_columns(const lockstep::tensor_view& flat) { return flat.with_shape({2, 3}, {1, 2}); }

TEST_CASE_TEMPLATE_DEFINE("gradients that come to overlap are named at that step", Backend, late_overlap) {
  Backend::run(2, [](auto& world) {
    model net(world, {4, 4});
    lockstep::tensor_view second = net.gradients[1].view();
    lockstep::parameters list;
    list.add("a", net.values[0], net.gradients[0]);
    list.add("b", net.values[1], [&] { return second; });
    data_parallel replica(world, list);
    replica.synchronize(sum_over(2));
    second = net.gradients[0].view();
    net.gradients[0].set(numbers(4, 8));
    check_refusal("'a' overlaps 'b' in its gradient", [&] { replica.synchronize(sum_over(2)); });
    CHECK(net.gradient() == 8);

    // As in a pool: nobody uses it, so it may lie anywhere.
    replica.skip(slot(1));
    CHECK(replica.synchronize(sum_over(2)).unused(slot(1)));
    CHECK(net.gradient() == 4);
  });
}

TEST_CASE_TEMPLATE_DEFINE("a gradient's layout may change on all ranks, but not on one", Backend, late_layout) {
  const auto step_with_columns_on = [](int first_rank) {
    Backend::run(2, [&](auto& world) {
      model net(world, {6});
      auto* layout = by_rows;
      lockstep::parameters list;
      list.add("w", by_rows(net.values[0].view()), [&] { return layout(net.gradients[0].view()); });
      data_parallel replica(world, list);
      replica.synchronize(mean_over(1));
      if (world.rank().value() >= first_rank) layout = by_columns;
      net.gradients[0].set({0, 3, 1, 4, 2, 5});
      replica.synchronize(mean_over(1));
      world.check();
      CHECK(net.gradients[0].get() == numbers{0, 3, 1, 4, 2, 5});
    });
  };
  step_with_columns_on(0);
  check_refusal("in permuted layout", [&] { step_with_columns_on(1); });
}

TEST_CASE_TEMPLATE_DEFINE("a collective on tensors whose layouts differ between ranks fails", Backend, unlike_layouts) {
  for (const int call : {0, 1, 2, 3}) {
    const std::string failure = message_of([&] {
      Backend::run(3, [&](auto& world) {
        tensor mine(world, numbers(6));
        tensor all(world, numbers(18));
        const int rank = world.rank().value();
        const lockstep::tensor_view view = rank == 0 ? mine.view() : (rank == 1 ? by_rows : by_columns)(mine.view());
        if (call == 0) world.all_reduce(view, lockstep::reduce_op::sum);
        if (call == 1) world.broadcast(view, lockstep::global_rank(1));
        if (call == 2) world.all_gather(view, all);
        if (call == 3) world.gather(view, all, lockstep::global_rank(0));
        world.check();
      });
    });
    const std::string cause = failure.substr(0, failure.find('\n'));
    for (const std::string& part : {rank_name(1, 3), rank_name(2, 3), std::string("in permuted layout 1")}) {
      CHECK_MESSAGE(contains(cause, part), failure);
    }
  }
}

TEST_CASE_TEMPLATE_DEFINE("a buffer under two names is averaged once", Backend, shared_buffers) {
  Backend::run(3, [](auto& world) {
    model net(world);
    tensor mean(world, numbers(5000));
    net.list.add_buffer("first.mean", mean);
    net.list.add_buffer("second.mean", mean);
    data_parallel replica(world, net.list);
    mean.set(numbers(5000, 3.0 * world.rank().value()));
    replica.synchronize_buffers(lockstep::buffer_mode::mean);
    CHECK(distance(mean.get(), numbers(5000, 3)) < 1e-6);
  });
}

TEST_CASE_TEMPLATE_DEFINE("finite() is of the step, whatever happens to the gradients next", Backend, early_overflow) {
  for (const int ranks : {1, 2}) {
    Backend::run(ranks, [](auto& world) {
      model net(world, {70});
      data_parallel replica(world, net.list);
      for (const auto& own : {mean_over(1), mean_over(1).with_loss_scale(1024), sum_over(3)}) {
        for (const bool overflows : {true, false}) {
          net.gradients[0].set(numbers(70, overflows ? infinity() : 1));
          const lockstep::step_result step = replica.synchronize(own);
          net.gradients[0].set(numbers(70, overflows ? 1 : infinity()));
          CHECK(step.finite() == !overflows);
        }
      }
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("keep_sum leaves the sum over the global batch, in every mode", Backend, kept_sums) {
  for (const int ranks : {1, 2}) {
    Backend::run(ranks, [&](auto& world) {
      model net(world);
      data_parallel replica(world, net.list);
      const auto step = [&](const lockstep::weight& own) {
        net.gradients[0].set({6});
        return replica.synchronize(own);
      };
      CHECK(step(sum_over(3).keep_sum()).total_weight() == 3 * ranks);
      CHECK(net.gradient() == 6 * ranks);
      step(mean_over(3).with_loss_scale(2).keep_sum());
      CHECK(net.gradient() == 9 * ranks);
      net.gradients[0].set({2});
      replica.accumulate(sum_over(1));
      step(sum_over(3).keep_sum());
      CHECK(net.gradient() == 8 * ranks);

      lockstep::data_parallel_options options;
      options.leaves = 4;
      replica.rebind(net.list, options);
      net.gradients[0].set({5});
      for (const lockstep::leaf& leaf : replica.leaves(8)) replica.add_leaf(leaf, sum_over(leaf.size()).keep_sum());
      replica.finish();
      CHECK(net.gradient() == 20);
    });
  }
  check_refusal("with keep_sum()", [] {
    Backend::run(2, [](auto& world) {
      model net(world);
      data_parallel(world, net.list).synchronize(by_rank(world, sum_over(1), sum_over(1).keep_sum()));
      world.check();
    });
  });
}

TEST_CASE_TEMPLATE_DEFINE("a batch-norm layer that is used twice divides by each use's count", Backend,
                          reused_batch_norm) {
  Backend::run(2, [](auto& world) {
    lockstep::shared_batch_norm layer(world, 1);
    tensor mean(world, {0});
    tensor variance(world, {1});
    const auto mean_of_ones = [&](std::size_t count, bool says_count) {
      tensor dy(world, {static_cast<double>(count)});
      tensor dy_centred(world, {0});
      says_count ? layer.backward(count, sum_over(1), dy, dy_centred) : layer.backward(sum_over(1), dy, dy_centred);
      return dy.get()[0];
    };
    layer.forward(7, mean, variance);  // for evaluation: it has no backward
    for (const bool in_reverse : {true, false}) {
      layer.forward(100, mean, variance);
      layer.forward(10, mean, variance);
      CHECK(mean_of_ones(in_reverse ? 10 : 100, !in_reverse) == 1);
      CHECK(mean_of_ones(in_reverse ? 100 : 10, !in_reverse) == 1);
    }
    // Once a step has ended, the evaluation's count is gone, and a second backward goes through the same forward.
    mark_step(world, 1);
    layer.forward(100, mean, variance);
    for (int loss = 0; loss < 2; ++loss) CHECK(mean_of_ones(100, false) == 1);
    check_refusal("not a count", [&] { layer.backward(sum_over(-1), mean, variance); });
  });
}

TEST_CASE_TEMPLATE_DEFINE("compare_with_one_rank allows for clipping and for shared batch-norm", Backend,
                          fair_comparison) {
  Backend::run(2, [](auto& world) {
    model net(world);
    data_parallel replica(world, net.list);
    lockstep::shared_batch_norm layer(world, 1);
    // The gradient is the mean of the batch, as the layer gives it.
    const auto backward = [&](std::size_t count, double own_mean) {
      tensor mean(world, {own_mean});
      tensor variance(world, {0});
      layer.forward(count, mean, variance);
      net.gradients[0].set(mean.get());
      layer.backward(mean_over(count), mean, variance);
    };
    for (int step = 0; step < 2; ++step) {
      backward(2, by_rank(world, 2.0, 6.0));
      replica.synchronize(mean_over(2));
      replica.clip_norm(2);
      replica.clip_norm(1);
      if (world.rank() != 0) continue;
      CHECK(compare_with_one_rank(replica, [&] { backward(4, 4); }).relative_error < 1e-5);
      CHECK(compare_with_one_rank(replica, [&] { backward(4, 1); }).relative_error < 1e-5);  // it clips by itself
      CHECK(compare_with_one_rank(replica, [&] { backward(4, 8); }).relative_error == doctest::Approx(0.5));
      check_refusal("no batch", [&] { compare_with_one_rank(replica, [] { throw std::runtime_error("no batch"); }); });
      CHECK(net.gradient() == doctest::Approx(1));
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("one rank's SIGTERM reaches all in the next step, with no further call", Backend,
                          stop_request) {
  for (const std::size_t leaves : {0U, 4U}) {
    Backend::run(3, [&](auto& world) {
      model net(world);
      lockstep::data_parallel_options options;
      options.leaves = leaves;
      options.replica_check = lockstep::on_drift::ignore;
      data_parallel replica(world, net.list, options);
      std::uint64_t calls = 0;
      const auto step = [&] {
        const std::uint64_t before = log_of(world).collectives();
        for (std::size_t i = 0; leaves != 0 && i < replica.leaves(4).size(); ++i)
          replica.add_leaf(replica.leaves(4)[i], sum_over(1));
        const bool stops = (leaves == 0 ? replica.synchronize(mean_over(1)) : replica.finish()).stop_requested();
        calls = log_of(world).collectives() - before;
        return stops;
      };
      if (world.rank() == 1) world.job().catch_sigterm();
      CHECK(!step());
      const std::uint64_t usual_calls = calls;
      if (world.rank() == 1) std::raise(SIGTERM);
      CHECK(step());
      CHECK(calls == usual_calls);
      replica.rebind(net.list);
      CHECK(step());
    });
  }
}

}  // namespace test::training_suite
