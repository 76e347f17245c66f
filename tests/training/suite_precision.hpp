// The training suite: clipping and mixed precision.
#pragma once

#include "training/suite_support.hpp"

namespace test::training_suite {

TEST_CASE_TEMPLATE_DEFINE("clipping uses the norm of the mean, sharded too", Backend, clipping) {
  Backend::run(2, [](auto& world) {
    for (const bool sharded : {false, true}) {
      model net(world, {1, 1});
      lockstep::data_parallel_options options;
      options.shard_optimizer = sharded;
      data_parallel replica(world, net.list, options);
      CHECK(replica.shard_size() == (sharded ? 1 : 2));
      for (const double limit : {2.5, 100.0}) {
        net.gradients[0].set({by_rank(world, 6.0, 0.0)});
        net.gradients[1].set({by_rank(world, 0.0, 8.0)});
        replica.synchronize(mean_over(1));
        replica.clip_norm(limit);
        CHECK(replica.norm() == 5);
        for (const lockstep::shard& own : replica.shards()) {
          const double mean = own.parameter == slot(0) ? 3 : 4;
          CHECK(std::abs(net.gradient(own.parameter.index()) - (limit < 5 ? mean / 2 : mean)) < 1e-6);
        }
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("half gradients neither overflow nor vanish", Backend, half_gradients) {
  Backend::run(4, [](auto& world) {
    model net(world, {70}, dtype::f16);
    data_parallel replica(world, net.list);
    for (const double value : {40000.0, 0x1p-24}) {
      net.gradients[0].set(numbers(70, value));
      CHECK(replica.synchronize(mean_over(5)).finite());
      CHECK(net.gradients[0].get() == numbers(70, value));
    }

    model wide(world, {70});
    lockstep::data_parallel_options options;
    options.wire_type = dtype::f16;
    replica.rebind(wide.list, options);
    wide.gradients[0].set(numbers(70, 32768));
    replica.synchronize(mean_over(5));
    CHECK(wide.gradient() == 32768);
  });
}

TEST_CASE_TEMPLATE_DEFINE("when one rank overflows, all skip and halve the scale", Backend, shared_overflow) {
  for (const int ranks : {1, 2}) {
    Backend::run(ranks, [](auto& world) {
      for (const bool sharded : {false, true}) {
        model net(world, {3000});
        lockstep::data_parallel_options options;
        options.shard_optimizer = sharded;
        data_parallel replica(world, net.list, options);
        lockstep::loss_scaler scaler({1024});
        numbers scaled(3000, 3072);
        if (world.rank() == world.size() - 1) scaled[5] = infinity();
        net.gradients[0].set(scaled);
        const lockstep::step_result step = replica.synchronize(mean_over(1).with_loss_scale(scaler.scale()));
        replica.clip_norm(1);
        CHECK(!scaler.update(step.finite()));
        CHECK(scaler.scale() == 512);

        net.gradients[0].set(numbers(3000, 1536));
        CHECK(scaler.update(replica.synchronize(mean_over(1).with_loss_scale(scaler.scale())).finite()));
        CHECK(net.gradients[0].get()[replica.shards()[0].offset] == 3);
      }
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("a step that one rank drops is dropped on all, and the next is right", Backend,
                          dropped_steps) {
  enum mode : std::uint8_t { replicated, sharded, reproducible };
  for (const int ranks : {1, 3}) {
    Backend::run(ranks, [](auto& world) {
      for (const mode chosen : {replicated, sharded, reproducible}) {
        model net(world, {300, 300, 300});
        lockstep::data_parallel_options options;
        options.bucket_bytes = 1024;
        options.shard_optimizer = chosen == sharded;
        options.leaves = chosen == reproducible ? 4 : 0;
        data_parallel replica(world, net.list, options);
        // The last rank gives up after this many gradients, or not at all.
        const auto step_until = [&](std::size_t finished) {
          const bool drops = finished <= 3 && world.rank() == world.size() - 1;
          for (auto& gradient : net.gradients) gradient.set(numbers(300, 5));
          if (chosen == reproducible) {
            for (const lockstep::leaf& part : replica.leaves(4)) {
              if (!drops || finished != 0) replica.add_leaf(part, mean_over(1));
            }
          } else {
            replica.begin(mean_over(1));
            for (std::size_t i = 0; i < (drops ? finished : 3); ++i) replica.ready(slot(2 - i));
          }
          if (drops) replica.drop_step();
          return replica.finish();
        };
        for (const std::size_t finished : {0U, 2U, 3U}) {
          const lockstep::step_result spoilt = step_until(finished);
          CHECK(spoilt.dropped());
          CHECK(!spoilt.finite());
          const lockstep::step_result next = step_until(4);
          CHECK(!next.dropped());
          CHECK(next.finite());
          const lockstep::shard own = replica.shards()[0];
          CHECK(std::abs(net.gradients[own.parameter.index()].get()[own.offset] - 5) < 1e-5);
        }
      }
    });
  }
}

}  // namespace test::training_suite
