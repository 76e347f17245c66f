// What the 8-bit wire must do on every device. Instantiate it with LOCKSTEP_INT8_SUITE(backend).
#pragma once

#include "training/int8_trial.hpp"

namespace test::training_suite {

/// Half a code of a tensor's largest element, and a little for the sums in fp32.
inline constexpr double half_code = 1.01 / 254;

template <class World>
bool is_same_on_all_ranks(World& world, const numbers& values) {
  std::uint64_t hash = 0;
  for (const double value : values)
    hash = lockstep::detail::fold(hash, lockstep::detail::bit_cast<std::uint64_t>(value));
  return world.max(hash) == world.min(hash);
}

TEST_CASE_TEMPLATE_DEFINE("an int8 step is within two roundings of the mean, on any hosts", Backend, int8_bound) {
  const std::vector<int8_setting> settings{{{7, 7, 9, 9}},
                                           {{7, 9, 7, 7}, false, dtype::f32, 2048},
                                           {{9, 7, 8, 7}, true, dtype::f32, 2048},
                                           {{1, 2, 3, 4}, false, dtype::f16},
                                           {{7, 9, 9, 9}, true, dtype::bf16},
                                           {{7, 9, 7}, false, dtype::bf16},
                                           {{7, 9}, true},
                                           {{7, 9}, false, dtype::f32, 0, {300}}};
  for (const int ranks : {2, 3, 4}) {
    Backend::run(ranks, [&](auto& world) {
      for (std::size_t index = 0; index < settings.size(); ++index) {
        if (settings[index].hosts.size() != static_cast<std::size_t>(ranks)) continue;
        CAPTURE(index);
        int8_trial trial(world, settings[index]);
        numbers weights{3, 5, 0, 1};
        weights.resize(static_cast<std::size_t>(ranks));
        trial.write(index, weights[trial.rank] == 0 ? not_a_number() : 1);
        CHECK(trial.replica().synchronize(mean_over(weights[trial.rank])).finite());

        const numbers result = trial.result();
        const double error = world.max(distance(result, trial.exact(index, weights)));
        const double narrowing = trial.setting.type == dtype::f32   ? 0
                                 : trial.setting.type == dtype::f16 ? 0x1p-11
                                                                    : 0x1p-8;
        CHECK(error < (trial.setting.sharded ? 1 : 2) * half_code + narrowing);
        CHECK(error > half_code / 8);
        if (!trial.setting.sharded) CHECK(is_same_on_all_ranks(world, result));
      }
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("over many int8 steps the errors do not add up, unless they are dropped", Backend, int8_sum) {
  Backend::run(3, [](auto& world) {
    for (const bool sharded : {false, true}) {
      int8_trial trial(world, {{7, 9, 7}, sharded, dtype::f32, 2048, {3, 900}});
      const numbers exact = trial.exact(1, {1, 1, 1});
      const auto error_of_sum = [&](int steps, bool carries) {
        numbers lost(exact.size());
        for (int step = 0; step < steps; ++step) {
          if (!carries) trial.bind();
          const numbers result = trial.step(1);
          for (std::size_t i = 0; i < lost.size(); ++i) lost[i] += exact[i] - result[i];
        }
        return world.max(distance(lost, numbers(lost.size())));
      };
      CHECK(error_of_sum(24, true) < 2 * half_code);
      CHECK(error_of_sum(12, false) > 2 * half_code);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("an int8 step that overflows says so everywhere, and leaves no trace", Backend, int8_spoilt) {
  Backend::run(3, [](auto& world) {
    for (const bool sharded : {false, true}) {
      int8_trial trial(world, {{7, 9, 7}, sharded, dtype::f32, 2048, {3, 900}});
      const numbers first = trial.step(1);
      // Each element has an owner, and each host a rank that relays it.
      for (const std::size_t culprit : {0U, 1U, 2U}) {
        for (const std::size_t place : {0U, 899U}) {
          CHECK(world.max(distance(trial.step(1), first)) > 0);
          trial.write(2, 1e30);
          numbers spoilt = trial.net.gradients[1].get();
          if (trial.rank == culprit) spoilt[place] = place == 0 ? -infinity() : not_a_number();
          trial.net.gradients[1].set(spoilt);
          CHECK_FALSE(trial.replica().synchronize(mean_over(1)).finite());
          CHECK(trial.step(1) == first);
        }
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("an element without a gradient gets none from int8, and keeps its error", Backend,
                          int8_idle) {
  Backend::run(3, [](auto& world) {
    int8_trial trial(world, {{7, 9, 7}, false, dtype::f32, 0, {300, 900}});
    trial.step(1);
    const numbers second = trial.step(2);
    trial.bind();
    trial.step(1);

    CHECK(trial.replica().synchronize(lockstep::end_of_data()).empty());
    trial.write(3, 0);
    trial.replica().skip(slot(1));
    CHECK(trial.replica().synchronize(mean_over(1)).unused(slot(1)));
    CHECK(trial.result() == numbers(1200));
    CHECK(trial.step(2) == second);

    trial.net.gradients[0].set(generate(300, [](std::size_t i) { return i % 2 == 0 ? 1e-9 : 0; }));
    trial.replica().synchronize(mean_over(1));
    const numbers sparse = trial.net.gradients[0].get();
    CHECK(generate(150, [&](std::size_t i) { return sparse[2 * i + 1]; }) == numbers(150));
  });
}

TEST_CASE_TEMPLATE_DEFINE("loss scales, micro-batches and overlap do not change int8's bits", Backend, int8_ways) {
  Backend::run(2, [](auto& world) {
    int8_trial plain(world, {{7, 9}, false, dtype::f32, 2048});
    int8_trial other(world, plain.setting);
    for (const double scale : {1024.0, 0.5, 65536.0}) {
      other.write(1, scale);
      other.replica().accumulate(mean_over(2).with_loss_scale(scale));
      other.replica().begin(mean_over(2).with_loss_scale(scale));
      for (std::size_t tensor = other.setting.sizes.size(); tensor-- > 0;) other.replica().ready(slot(tensor));
      other.replica().finish();
      CHECK(other.result() == plain.step(1));
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("int8 leaves fp64 alone, and reproducible mode refuses it", Backend, int8_limits) {
  Backend::run(2, [](auto& world) {
    for (const bool sharded : {false, true}) {
      int8_trial trial(world, {{7, 9}, sharded, dtype::f64});
      CHECK(trial.step(1) == trial.exact(1, {1, 1}));
    }
    model net(world);
    lockstep::data_parallel_options options;
    options.wire_type = dtype::u8;
    check_refusal("choose fp32, fp16, bf16 or int8", [&] { const data_parallel replica(world, net.list, options); });
    options.wire_type = dtype::i8;
    options.leaves = 2;
    check_refusal("leave wire_type out", [&] { const data_parallel replica(world, net.list, options); });
  });
}

}  // namespace test::training_suite

#define LOCKSTEP_INT8_SUITE(backend)               \
  namespace test::training_suite {                 \
  TEST_CASE_TEMPLATE_INVOKE(int8_bound, backend);  \
  TEST_CASE_TEMPLATE_INVOKE(int8_sum, backend);    \
  TEST_CASE_TEMPLATE_INVOKE(int8_spoilt, backend); \
  TEST_CASE_TEMPLATE_INVOKE(int8_idle, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(int8_ways, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(int8_limits, backend); \
  }
