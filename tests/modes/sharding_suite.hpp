// What fully_sharded must do on every device.
#pragma once

#include <limits>

#include "modes/learners.hpp"

namespace test::modes {

/// Units "a", "b" and so on, each with one parameter of the same name and 200 elements.
inline lockstep::sharded_parameters plain_units(std::size_t count) {
  lockstep::sharded_parameters list;
  for (std::size_t index = 0; index < count; ++index) {
    const std::string name(1, static_cast<char>('a' + index));
    list.add(list.add_unit(name), name, {200});
  }
  return list;
}

template <class Transport>
lockstep::fully_sharded<Transport> plain_model(const lockstep::communicator<Transport>& world,
                                               const lockstep::sharded_parameters& list) {
  lockstep::fully_sharded model(world, list);
  write(world, model.own_values(), numbers(model.shard_size(), 1));
  return model;
}

/// One use of a unit in backward, whose gradient is `value` everywhere.
template <class World, class Model>
void add_gradient(const World& world, Model& model, std::size_t index, double value) {
  model.gather_for_backward(unit(index));
  write(world, model.gradient(slot(index)), numbers(200, value));
  model.reduce(unit(index));
}

/// Whether this rank's gradient of a parameter is `value` everywhere.
template <class World, class Model>
bool has_gradient(const World& world, const Model& model, std::size_t index, double value) {
  for (const lockstep::shard& part : model.shards()) {
    if (part.parameter != slot(index)) continue;
    return distance(read(world, model.own_gradients().subview(part.state_offset, part.size)),
                    numbers(part.size, value)) < 1e-6 * (1 + std::abs(value));
  }
  return true;
}

TEST_CASE_TEMPLATE_DEFINE("a fully sharded model trains as one process does", Backend, sharded_training) {
  for (const std::pair<int, int>& sizes : {std::pair(1, 1), {3, 3}, {4, 2}, {2, 1}, {5, 5}}) {
    if (sizes.first > Backend::max_ranks) continue;
    Backend::run(sizes.first, [&](auto& world) {
      sharded_learner learner(world, sizes.second);
      std::size_t elements = 0;
      for (std::size_t index = 0; index < 2 * layers; ++index) elements += starting_value(index).size();
      CHECK(world.sum(learner.model.shard_size()) == elements * static_cast<std::size_t>(sizes.first / sizes.second));
      check_against_one_process(learner);
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("units are gathered in half precision, and summed in full", Backend, sharded_precision) {
  for (const dtype half : {dtype::bf16, dtype::f16}) {
    Backend::run(3, [&](auto& world) {
      lockstep::fully_sharded model(world, plain_units(1), {dtype::f32, half});
      model.assign(slot(0), numbers(200, 1 + 0x1p-20));
      // Neither this sum nor its terms fit fp16, and bf16 would lose the last rank's.
      model.begin(lockstep::mean_over(world.rank() == 2 ? 1 : 4096).with_loss_scale(4));
      model.gather_for_backward(unit(0));
      CHECK(model.value(slot(0)).type() == half);
      CHECK(read(world, model.value(slot(0))) == numbers(200, 1));
      write(world, model.gradient(slot(0)), numbers(200, world.rank() == 2 ? 0 : 1024));
      model.reduce(unit(0));
      CHECK(model.finish().finite());
      CHECK(has_gradient(world, model, 0, 256 * 8192.0 / 8193));
      CHECK(read(world, model.own_values()) == numbers(model.shard_size(), 1 + 0x1p-20));
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("sharded gradients travel as bf16 if asked", Backend, sharded_wire) {
  Backend::run(4, [&](auto& world) {
    sharded_learner learner(world, 2, {dtype::f32, {}, dtype::bf16});
    one_process reference;
    const double norm = reference.step(1, 11, 1e9);
    learner.reduce(1, {11, 2});
    CHECK(learner.distance_of(learner.model.own_gradients(), reference.gradients) < norm / 100);
  });
}

TEST_CASE_TEMPLATE_DEFINE("a unit that is used twice gets both gradients", Backend, sharded_ties) {
  Backend::run(3, [&](auto& world) {
    auto model = plain_model(world, plain_units(3));
    for (int step = 1; step <= 3; ++step) {
      for (const std::size_t index : {0U, 1U, 2U})
        model.assign(slot(index), numbers(200, step + 10.0 * static_cast<double>(index)));
      for (const std::size_t index : {0U, 1U, 2U, 0U}) {
        model.gather(unit(index));
        CHECK(read(world, model.value(slot(index))) == numbers(200, step + 10.0 * static_cast<double>(index)));
        model.release(unit(index));
      }
      model.begin(lockstep::sum_over(1));
      add_gradient(world, model, 0, 1);
      // One unit is held across another, and is held twice.
      model.gather_for_backward(unit(2));
      add_gradient(world, model, 1, world.rank().value());
      add_gradient(world, model, 2, 7);
      model.reduce(unit(2));
      add_gradient(world, model, 0, step);
      model.finish();
      CHECK(has_gradient(world, model, 0, 1 + step));
      CHECK(has_gradient(world, model, 1, 1));
      CHECK(has_gradient(world, model, 2, 7));
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("unused and frozen parameters have no gradient", Backend, sharded_unused) {
  Backend::run(1, [&](auto& world) {
    lockstep::fully_sharded model(world, plain_units(1));
    for (const bool is_used : {true, false, true}) {
      model.begin(lockstep::mean_over(1));
      if (is_used) add_gradient(world, model, 0, 5);
      CHECK(model.finish().unused(slot(0)) == !is_used);
    }
  });
  Backend::run(3, [&](auto& world) {
    lockstep::sharded_parameters list = plain_units(3);
    const slot frozen = list.add_frozen(unit(0), "frozen", {3, 50});
    auto model = plain_model(world, list);
    CHECK(world.sum(model.shard_size()) == 600);
    const numbers fixed = generate(150, [](std::size_t i) { return i; });
    model.assign(frozen, fixed);
    model.begin(lockstep::mean_over(1));
    for (const std::size_t index : {2U, 1U, 0U}) add_gradient(world, model, index, 5);
    CHECK(!model.finish().unused(slot(2)));

    // Unit 2 is left out, and only a rank without samples asks for the gradient of 1.
    model.begin(lockstep::mean_over(world.rank().value()));
    model.gather_for_backward(unit(1));
    if (world.rank() == 0) write(world, model.gradient(slot(1)), numbers(200, 9));
    model.reduce(unit(1));
    model.gather_for_backward(unit(0));
    if (world.rank() == 1) write(world, model.gradient(slot(0)), numbers(200, 6));
    CHECK(read(world, model.value(frozen)) == fixed);
    CHECK(model.value(frozen).extent(1) == 50);
    check_refusal("'frozen' is frozen", [&] { model.gradient(frozen); });
    model.reduce(unit(0));
    const lockstep::step_result result = model.finish();
    CHECK((!result.unused(slot(0)) && result.unused(slot(1)) && result.unused(slot(2)) && result.unused(frozen)));
    CHECK((has_gradient(world, model, 0, 2) && has_gradient(world, model, 1, 0) && has_gradient(world, model, 2, 0)));
  });
}

TEST_CASE_TEMPLATE_DEFINE("every shard and replica learns of one element's overflow", Backend, sharded_overflow) {
  Backend::run(4, [&](auto& world) {
    const auto within = world.split(world.rank().value() / 2);
    lockstep::fully_sharded model(within, world.split(world.rank().value() % 2), plain_units(1));
    for (const bool overflows : {true, false}) {
      numbers gradient(200, 1);
      if (overflows && world.rank() == 3) gradient[0] = std::numeric_limits<double>::infinity();
      model.begin(lockstep::sum_over(2).keep_sum());
      model.gather_for_backward(unit(0));
      write(world, model.gradient(slot(0)), gradient);
      model.reduce(unit(0));
      model.accumulate();
      CHECK(model.finish().finite() == !overflows);
    }
    CHECK(has_gradient(world, model, 0, 4));
    model.begin(lockstep::end_of_data());
    add_gradient(world, model, 0, 3);
    const lockstep::step_result last = model.finish();
    CHECK((last.empty() && last.end_of_data() && has_gradient(world, model, 0, 0)));
  });
}

TEST_CASE_TEMPLATE_DEFINE("weights that change between passes are never stale", Backend, sharded_freshness) {
  Backend::run(2, [&](auto& world) {
    for (const auto& order : {std::array<std::size_t, 3>{0, 1, 2}, {1, 2, 0}, {2, 0, 1}}) {
      auto model = plain_model(world, plain_units(3));
      for (int pass = 1; pass <= 12; ++pass) {
        write(world, model.own_values(), numbers(model.shard_size(), pass));
        for (const std::size_t index : order) {
          model.gather(unit(index));
          CHECK(read(world, model.value(slot(index))) == numbers(200, pass));
          model.release(unit(index));
        }
        if (pass % 3 != 0) continue;
        model.begin(lockstep::mean_over(1));
        for (std::size_t place = order.size(); place-- > 0;) add_gradient(world, model, order[place], 1);
        model.finish();
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("a change after a pass that ended early is not missed", Backend, sharded_early_end) {
  for (const bool discards : {true, false}) {
    const std::string cause = message_of([&] {
      Backend::run(2, [&](auto& world) {
        auto model = plain_model(world, plain_units(2));
        model.gather(unit(0));
        model.release(unit(0));
        if (discards) model.discard_prefetched();
        write(world, model.own_values(), numbers(model.shard_size(), 7));
        model.gather(unit(1));
        const numbers seen = read(world, model.value(slot(1)));
        if (discards) CHECK(seen == numbers(200, 7));
        model.release(unit(1));
        model.gather(unit(0));  // A GPU's finding has arrived by now.
      });
    });
    CHECK_MESSAGE((discards ? cause.empty() : contains(cause, "unit 'b' were changed after it had been fetched")),
                  cause);
  }
}

TEST_CASE_TEMPLATE_DEFINE("ranks that use different units are named, with the units", Backend, sharded_mismatch) {
  for (const bool in_backward : {false, true}) {
    const std::string cause = message_of([&] {
      Backend::run(3, [&](auto& world) {
        auto model = plain_model(world, plain_units(4));
        model.begin(lockstep::mean_over(1));
        for (const std::size_t place : {0U, 1U, 2U, 3U}) {
          const unit used(in_backward ? 3 - place : place);
          if (place == 1 && world.rank() == 2) continue;
          in_backward ? model.gather_for_backward(used) : model.gather(used);
          in_backward ? model.reduce(used) : model.release(used);
        }
        model.finish();
        world.check();
      });
    });
    CAPTURE(cause);
    CHECK(contains(cause, "gather, release and reduce the same units"));
    const std::string first_line = cause.substr(0, cause.find('\n'));
    CHECK((contains(first_line, "rank 2") && contains(first_line, "unit 'b'") && contains(first_line, "unit 'c'")));
  }
}

TEST_CASE_TEMPLATE_DEFINE("calls out of order on a sharded model are refused, and lose nothing", Backend,
                          sharded_misuse) {
  Backend::run(2, [&](auto& world) {
    lockstep::sharded_parameters twice = plain_units(1);
    twice.add(unit(0), "a", {2});
    check_refusal("'a' was added twice", [&] { const lockstep::fully_sharded model(world, twice); });
    check_refusal("set compute_type",
                  [&] { const lockstep::fully_sharded model(world, plain_units(1), {dtype::bf16, {}}); });
    check_refusal("wire_type is fp16",
                  [&] { const lockstep::fully_sharded model(world, plain_units(1), {dtype::f32, {}, dtype::f16}); });

    auto model = plain_model(world, plain_units(2));
    check_refusal("unit 'a' is not held", [&] { model.value(slot(0)); });
    check_refusal("which is not held", [&] { model.release(unit(0)); });
    check_refusal("got unit 2 of 2", [&] { model.gather(unit(2)); });
    check_refusal("before `begin`", [&] { model.gather_for_backward(unit(0)); });
    check_refusal("without `begin`", [&] { model.finish(); });
    check_refusal("after `finish`", [&] { model.clip_norm(1); });
    if (world.rank() == 0) check_refusal("got fp64 [7] for parameter 'a'", [&] { model.assign(slot(0), numbers(7)); });
    model.gather(unit(1));
    check_refusal("outside the backward pass of unit 'b'", [&] { model.gradient(slot(1)); });
    check_refusal("without `gather_for_backward`", [&] { model.reduce(unit(1)); });
    model.begin(lockstep::mean_over(1));
    check_refusal("`begin` was called twice", [&] { model.begin(lockstep::mean_over(1)); });
    check_refusal("unit 'b' is held; call `release`", [&] { model.finish(); });
    model.release(unit(1));
    model.gather_for_backward(unit(0));
    write(world, model.gradient(slot(0)), numbers(200, 3));
    check_refusal("end that with `reduce`", [&] { model.release(unit(0)); });
    check_refusal("unit 'a' is held; call `reduce`", [&] { model.accumulate(); });
    model.reduce(unit(0));
    model.finish();
    CHECK(has_gradient(world, model, 0, 3));
  });
  check_refusal("has unit 'b', where rank 0 has no more than 1 unit", [] {
    Backend::run(2, [](auto& world) { const lockstep::fully_sharded model(world, plain_units(1 + index_of(world))); });
  });
  check_refusal("must join ranks that have the same rank in the first", [] {
    Backend::run(4, [](auto& world) {
      const lockstep::fully_sharded model(world.split(world.rank().value() / 2), world, plain_units(1));
    });
  });
}

}  // namespace test::modes

#define LOCKSTEP_SHARDING_SUITE(backend)                 \
  namespace test::modes {                                \
  TEST_CASE_TEMPLATE_INVOKE(sharded_training, backend);  \
  TEST_CASE_TEMPLATE_INVOKE(sharded_precision, backend); \
  TEST_CASE_TEMPLATE_INVOKE(sharded_wire, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(sharded_ties, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(sharded_unused, backend);    \
  TEST_CASE_TEMPLATE_INVOKE(sharded_overflow, backend);  \
  TEST_CASE_TEMPLATE_INVOKE(sharded_freshness, backend); \
  TEST_CASE_TEMPLATE_INVOKE(sharded_early_end, backend); \
  TEST_CASE_TEMPLATE_INVOKE(sharded_mismatch, backend);  \
  TEST_CASE_TEMPLATE_INVOKE(sharded_misuse, backend);    \
  }
