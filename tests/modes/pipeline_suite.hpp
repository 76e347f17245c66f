// What a pipeline must do on every device.
#pragma once

#include <limits>

#include "modes/learners.hpp"

namespace test::modes {

using lockstep::micro_batch;

/// A stage with one parameter of four elements, which is named for its rank.
template <class Transport>
struct plain_stage {
  explicit plain_stage(const lockstep::communicator<Transport>& stages, const lockstep::pipeline_options& options = {})
      : value(stages, numbers(4)),
        gradient(stages, numbers(4)),
        is_last(stages.rank() == stages.size() - 1),
        model(stages, stages.split(stages.rank().value()), listed(stages), options) {}

  lockstep::parameters listed(const lockstep::communicator<Transport>& stages) {
    lockstep::parameters list;
    list.add("w" + std::to_string(stages.rank().value()), value, gradient);
    return list;
  }

  /// A forward that passes nothing on.
  auto weigh(const lockstep::weight& own = lockstep::sum_over(1)) {
    return [this, own](micro_batch& micro) {
      if (is_last) micro.set_weight(own);
    };
  }

  tensor<Transport> value;
  tensor<Transport> gradient;
  bool is_last;
  lockstep::pipeline<Transport> model;
};

inline void do_nothing(micro_batch& /*micro*/) {}

TEST_CASE_TEMPLATE_DEFINE("pipelines train as one process does", Backend, pipeline_training) {
  for (const std::pair<int, int>& sizes : {std::pair(1, 1), {3, 3}, {4, 2}, {3, 1}, {5, 5}}) {
    if (sizes.first > Backend::max_ranks) continue;
    for (const bool is_tuned : {false, true}) {
      Backend::run(sizes.first, [&](auto& world) {
        lockstep::pipeline_options options;
        options.adds_gradients = options.replicas.shard_optimizer = is_tuned;
        pipeline_learner learner(world, sizes.second, options);
        check_against_one_process(learner);
      });
    }
  }
}

TEST_CASE_TEMPLATE_DEFINE("a stage runs ahead by the stages after it, and then alternates", Backend,
                          pipeline_schedule) {
  Backend::run(3, [](auto& world) {
    plain_stage stage(world);
    std::string calls;
    const auto note = [&](char pass) {
      return [&, pass](micro_batch& micro) {
        if (pass == 'F') stage.weigh()(micro);
        CHECK(micro.in_flight_index() == micro.index() % stage.model.most_in_flight());
        calls += pass + std::to_string(micro.index());
      };
    };
    stage.model.step(4, note('F'), note('B'));
    const std::array<std::string, 3> expected{"F0F1F2B0F3B1B2B3", "F0F1B0F2B1F3B2B3", "F0B0F1B1F2B2F3B3"};
    CHECK(calls == expected[index_of(world)]);
    CHECK(stage.model.step(0, do_nothing, do_nothing).end_of_data());
  });
}

TEST_CASE_TEMPLATE_DEFINE("several tensors pass between stages, in shapes that change", Backend, pipeline_shapes) {
  Backend::run(2, [](auto& world) {
    plain_stage stage(world);
    const auto rows_of = [](std::size_t index) { return std::array<std::size_t, 4>{2, 0, 700, 3}[index]; };
    const auto values_of = [&](std::size_t index) {
      return generate(3 * rows_of(index), [&](std::size_t i) { return i % 50 + index; });
    };
    const auto forward = [&](micro_batch& micro) {
      const std::size_t rows = rows_of(micro.index());
      if (!stage.is_last) {
        micro.add_output(tensor(world, numbers(rows, 7), dtype::i64).view());
        micro.add_output(tensor(world, values_of(micro.index()), dtype::bf16).view().with_shape({rows, 3}, {1, rows}));
        return;
      }
      CHECK(micro.inputs() == 2);
      CHECK((micro.input(0).type() == dtype::i64 && read(world, micro.input(0)) == numbers(rows, 7)));
      CHECK((micro.input(1).extent(0) == rows && read(world, micro.input(1)) == values_of(micro.index())));
      if (rows != 0) CHECK(micro.input(1).stride(1) == rows);
      const tensor count(world, numbers{static_cast<double>(rows)}, dtype::i32);
      micro.set_weight(lockstep::mean_over(static_cast<const std::int32_t*>(count.view().data())));
    };
    stage.model.evaluate(4, forward);
    const lockstep::step_result result = stage.model.step(4, forward, [&](micro_batch& micro) {
      stage.gradient.set(numbers(4, static_cast<double>(micro.index())));
      if (stage.is_last) return micro.set_input_gradient(micro.input(1), 1);
      CHECK(!micro.output_gradient(0).defined());
      CHECK(read(world, micro.output_gradient(1)) == values_of(micro.index()));
    });
    CHECK(result.total_weight() == 705);
    CHECK(distance(stage.gradient.get(), numbers(4, (700 * 2 + 3 * 3) / 705.0)) < 1e-6);
  });
}

TEST_CASE_TEMPLATE_DEFINE("all stages learn of one stage's overflow, and share one norm", Backend, pipeline_overflow) {
  Backend::run(3, [](auto& world) {
    plain_stage stage(world);
    for (const bool overflows : {true, false}) {
      const double own =
          overflows && world.rank() == 1 ? std::numeric_limits<double>::infinity() : 8.0 * world.rank().value();
      const auto result = stage.model.step(2, stage.weigh(lockstep::mean_over(3).with_loss_scale(8)),
                                           [&](micro_batch&) { stage.gradient.set(numbers(4, own)); });
      CHECK(result.finite() == !overflows);
    }
    CHECK(stage.model.norm() == doctest::Approx(std::sqrt(20.0)));
  });
}

TEST_CASE_TEMPLATE_DEFINE("a parameter is unused only if every micro-batch skips it", Backend, pipeline_unused) {
  for (const bool adds : {false, true}) {
    Backend::run(2, [&](auto& world) {
      plain_stage stage(world, {adds, {}});
      for (const std::size_t user : {0U, 1U, 2U, 3U}) {
        const auto result = stage.model.step(3, stage.weigh(), [&](micro_batch& micro) {
          micro.index() == user ? stage.gradient.set(numbers(4, 6)) : micro.skip(slot(0));
        });
        CHECK(result.unused(slot(0)) == (user == 3));
        CHECK(stage.gradient.get() == numbers(4, user == 3 ? 0 : 2));
      }
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("a pipeline's mistakes are named", Backend, pipeline_misuse) {
  const auto check_failure = [](const std::string& cause, const auto& body) {
    check_refusal(cause, [&] { Backend::run(2, body); });
  };
  check_failure("`step` with 3 micro-batches, but stage 0 (rank 0) called `step` with 2", [](auto& world) {
    plain_stage stage(world);
    stage.model.step(2 + index_of(world), stage.weigh(), do_nothing);
  });
  check_failure("has not called `set_weight`",
                [](auto& world) { plain_stage(world).model.step(1, do_nothing, do_nothing); });
  check_failure("needs losses that are sums", [](auto& world) {
    plain_stage stage(world, {true, {}});
    stage.model.step(1, stage.weigh(lockstep::mean_over(2)), do_nothing);
  });
  for (const bool is_forgotten : {true, false}) {
    check_failure(is_forgotten ? "has not called `set_input_gradient`" : "got fp32 [3] for input 0", [&](auto& world) {
      plain_stage stage(world);
      stage.model.step(
          2, [&](micro_batch& micro) { stage.is_last ? stage.weigh()(micro) : micro.add_output(stage.value); },
          [&](micro_batch& micro) {
            if (!is_forgotten && stage.is_last) micro.set_input_gradient(micro.input().subview(0, 3));
          });
    });
  }
  check_failure("stages 0 and 1 both have 'w'", [](auto& world) {
    tensor value(world, numbers(2));
    tensor gradient(world, numbers(2));
    lockstep::parameters list;
    list.add("w", value, gradient);
    const lockstep::pipeline model(world, world.split(world.rank().value()), list);
  });
  // A stage that catches its own exception must not leave the other waiting.
  check_failure("left a pipeline's step with an exception", [](auto& world) {
    plain_stage stage(world);
    const auto backward = [&](micro_batch&) {
      if (stage.is_last) throw std::logic_error("planted");
    };
    message_of([&] { stage.model.step(2, stage.weigh(), backward); });
    world.barrier();
  });
}

}  // namespace test::modes

#define LOCKSTEP_PIPELINE_SUITE(backend)                 \
  namespace test::modes {                                \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_training, backend); \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_schedule, backend); \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_shapes, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_overflow, backend); \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_unused, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(pipeline_misuse, backend);   \
  }
