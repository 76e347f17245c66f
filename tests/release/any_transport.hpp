// The part of the reference that takes a `world`, on any transport and any number of ranks. Each function takes the
// optional last argument of the calls, a stream, as a pack of none or one.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "support.hpp"

namespace release {

inline floats counting(std::size_t size, float first, float step = 1) {
  floats values(size);
  for (std::size_t i = 0; i < size; ++i) values[i] = first + step * static_cast<float>(i);
  return values;
}

inline bool near(const floats& found, const floats& expected) {
  bool all = found.size() == expected.size();
  for (std::size_t i = 0; all && i < found.size(); ++i) all = std::fabs(found[i] - expected[i]) < 1e-4F;
  return all;
}

/// A rank's place, in the types that the expectations need.
struct place {
  template <class World>
  explicit place(const World& world)
      : rank(static_cast<std::size_t>(world.rank().value())), size(static_cast<std::size_t>(world.size())) {}
  std::size_t rank;
  std::size_t size;
  float r = static_cast<float>(rank);
  float n = static_cast<float>(size);
  float mean = (n - 1) / 2;  ///< Of the ranks' numbers.
  float sum = mean * n;
};

template <class Memory, class Transport, class... Stream>
void use_collectives(lockstep::communicator<Transport>& world, Stream... stream) {
  using lockstep::reduce_op;
  using tensor = buffer<Memory>;
  const auto [rank, size, r, n, mean, sum] = place(world);
  const lockstep::global_rank last(world.size() - 1);
  const bool is_last = world.rank() == last;

  static_assert(std::is_same_v<decltype(world.rank()), lockstep::global_rank>);
  CHECK(world.job().rank() == world.rank());
  CHECK(world.job().size() == world.size());
  const typename lockstep::communicator<Transport>::stream_type own_stream = world.stream();
  world.set_stream(own_stream);
  lockstep::communicator<Transport> copy = world;
  copy.barrier(stream...);

  tensor x({r});
  const auto reduced = [&, own = r](reduce_op op) {
    x.set({own});
    world.all_reduce(x, op, stream...);
    return x.get();
  };
  CHECK(reduced(reduce_op::sum) == floats{sum});
  CHECK(near(reduced(reduce_op::mean), {mean}));
  CHECK(reduced(reduce_op::min) == floats{0});
  CHECK(reduced(reduce_op::max) == floats{n - 1});
  x.set({r});
  world.reduce(x, reduce_op::sum, last, stream...);
  if (is_last) CHECK(x.get() == floats{sum});
  x.set({r});
  world.broadcast(x, last, stream...);
  CHECK(x.get() == floats{n - 1});

  // Equal parts.
  const floats numbers = counting(size, 0);
  tensor all(numbers);
  x.set({r + 1});
  world.all_gather(x, all, stream...);
  CHECK(all.get() == counting(size, 1));
  x.set({r + 2});
  world.gather(x, all, last, stream...);
  if (is_last) CHECK(all.get() == counting(size, 2));
  all.set(numbers);
  world.reduce_scatter(all, x, reduce_op::sum, stream...);
  CHECK(x.get() == floats{r * n});
  all.set(counting(size, r));
  world.scatter(all, x, last, stream...);
  CHECK(x.get() == floats{n - 1 + r});
  const tensor out(counting(size, 10 * r));
  world.all_to_all(out, all, stream...);
  CHECK(all.get() == counting(size, r, 10));

  // Rank r's part has r + 1 elements.
  std::vector<std::size_t> counts(size);
  std::iota(counts.begin(), counts.end(), std::size_t{1});
  const std::size_t total = size * (size + 1) / 2;
  const float first = r * (r + 1) / 2;
  const floats zeros(total);
  tensor part(counting(rank + 1, first));
  tensor whole(zeros);
  world.all_gather(part, whole, counts, stream...);
  CHECK(whole.get() == counting(total, 0));
  whole.set(zeros);
  world.gather(part, whole, counts, last, stream...);
  if (is_last) CHECK(whole.get() == counting(total, 0));
  whole.set(counting(total, 0));
  world.reduce_scatter(whole, part, counts, reduce_op::sum, stream...);
  CHECK(part.get() == counting(rank + 1, first * n, n));
  whole.set(counting(total, r));
  world.scatter(whole, part, counts, last, stream...);
  CHECK(part.get() == counting(rank + 1, first + n - 1));
  whole.set(counting(total, r * (r + 1) * 100));
  tensor in(floats(size * (rank + 1)));
  world.all_to_all(whole, counts, in, std::vector<std::size_t>(size, rank + 1), stream...);
  CHECK(in.get().front() == first);
  CHECK(in.get().back() == (n - 1) * n * 100 + first + r);

  x.set({r + 7});
  if (size > 1 && rank == 0) world.send(x, last, stream...);
  if (size > 1 && is_last) world.receive(x, lockstep::global_rank(0), stream...);
  if (is_last) CHECK(x.get() == floats{7});

  CHECK(world.sum(rank, stream...) == size * (size - 1) / 2);
  CHECK(world.mean(static_cast<double>(r), stream...) == doctest::Approx(mean));
  CHECK(world.min(world.rank().value(), stream...) == 0);
  CHECK(world.max(r, stream...) == n - 1);
  CHECK(world.broadcast_value(rank + 5) == 5);
  CHECK(world.broadcast_value(lockstep::sampler_position{rank, 3}, last, stream...).epoch == size - 1);
  CHECK(world.all_gather_value(r, stream...) == numbers);
  world.check();
}

template <class Memory, class Transport, class... Stream>
void use_steps(lockstep::communicator<Transport>& world, Stream... stream) {
  using tensor = buffer<Memory>;
  const place here(world);
  const float r = here.r;
  const float mean = here.mean;
  tensor w({r + 1, r + 2});
  tensor dw({0, 0});
  tensor b({r});
  tensor db({0});
  tensor running({r + 1});
  lockstep::parameters parameters;
  const lockstep::slot first = parameters.add("w", w, dw);
  const lockstep::slot second = parameters.add("b", [&] { return b.view(); }, [&] { return db.view(); });
  CHECK(parameters.size() == 2);
  parameters.add_buffer("running", running);
  CHECK(first.index() == 0);
  CHECK(second.index() == lockstep::slot(1).index());

  lockstep::data_parallel<Transport> replica(world, parameters, {}, stream...);
  CHECK(w.get() == floats{1, 2});
  const auto backward = [&](float scale) {
    dw.set({scale * r, scale});
    db.set({scale * 2});
  };

  backward(1);
  const lockstep::step_result step = replica.synchronize(lockstep::mean_over(2), stream...);
  CHECK(step.total_weight() == 2 * here.n);
  CHECK(!step.empty());
  CHECK(!step.end_of_data());
  CHECK(step.finite());
  CHECK(!step.unused(first));
  CHECK(read<Memory, std::uint32_t>(step.non_finite_flag(), 1)[0] == 0);
  CHECK(near(dw.get(), {mean, 1}));
  const lockstep::gradient_comparison found = lockstep::compare_with_one_rank(replica, [&] {
    dw.set({mean, 1});
    db.set({1});
  });
  CHECK(found.parameter == "b");
  CHECK(found.relative_error == doctest::Approx(1));
  CHECK(found.norm_ratio == doctest::Approx(2));

  const float norm = std::sqrt(mean * mean + 5);
  CHECK(replica.norm(stream...) == doctest::Approx(norm));
  replica.clip_norm(1.0, stream...);
  CHECK(replica.norm(stream...) == doctest::Approx(norm));
  CHECK(near(db.get(), {2 / norm}));

  backward(4 * 8);
  const lockstep::weight scaled = lockstep::sum_over(4).with_loss_scale(8);
  replica.begin(scaled, stream...);
  replica.skip(second, stream...);
  replica.ready(first, stream...);
  CHECK(replica.finish(stream...).unused(second));
  CHECK(near(dw.get(), {mean, 1}));

  const tensor count({3});
  const float* count_on_device = count.data();
  backward(1);
  replica.accumulate(lockstep::mean_over(count_on_device), stream...);
  backward(9);
  CHECK(replica.synchronize(lockstep::sum_over(count_on_device), stream...).total_weight() == 6 * here.n);
  CHECK(near(dw.get(), {2 * mean, 2}));

  db.set({std::numeric_limits<float>::infinity()});
  const lockstep::step_result overflow = replica.synchronize(lockstep::mean_over(1), stream...);
  CHECK(!overflow.finite());
  CHECK(read<Memory, std::uint32_t>(overflow.non_finite_flag(), 1)[0] == 1);
  CHECK(replica.synchronize(lockstep::mean_over(0), stream...).empty());
  CHECK(db.get() == floats{0});
  CHECK(replica.synchronize(lockstep::end_of_data(), stream...).end_of_data());

  running.set({r});
  replica.synchronize_buffers(lockstep::buffer_mode::mean, stream...);
  CHECK(near(running.get(), {mean}));
  running.set({r + 3});
  replica.synchronize_buffers(lockstep::buffer_mode::copy, stream...);
  CHECK(running.get() == floats{3});

  w.set({r + 5, r + 6});
  replica.rebind(parameters, stream...);
  CHECK(w.get() == floats{5, 6});

  // Each rank updates its shards alone, and all end with every update.
  lockstep::data_parallel_options options;
  options.bucket_bytes = 1024;
  options.order = {first, second};
  options.wire_type = lockstep::dtype::bf16;
  options.shard_optimizer = true;
  options.replica_check = lockstep::on_drift::fail;
  replica.rebind(parameters, options, stream...);
  dw.set({1, 2});
  db.set({3});
  replica.synchronize(lockstep::mean_over(1), stream...);
  std::size_t held = 0;
  for (const lockstep::shard& own : replica.shards()) {
    CHECK(own.state_offset + own.size <= replica.shard_size());
    const bool is_w = own.parameter.index() == first.index();
    floats values = (is_w ? w : b).get();
    const floats gradients = (is_w ? dw : db).get();
    for (std::size_t i = own.offset; i < own.offset + own.size; ++i) values[i] -= std::round(gradients[i]);
    (is_w ? w : b).set(values);
    held += own.size;
  }
  replica.gather_weights(stream...);
  CHECK(world.sum(held) == 3);
  CHECK(w.get() == floats{4, 4});
  CHECK(b.get() == floats{-3});

  options = {};
  options.leaves = 4;
  options.replica_check = lockstep::on_drift::ignore;
  replica.rebind(parameters, options, stream...);
  for (const lockstep::leaf& leaf : replica.leaves(8)) {
    CHECK(leaf.begin == 2 * leaf.index);
    CHECK(leaf.end == leaf.begin + 2);
    CHECK(!leaf.empty());
    dw.set({static_cast<float>(leaf.index), 2});
    replica.add_leaf(leaf, lockstep::sum_over(leaf.size()), stream...);
  }
  CHECK(replica.finish(stream...).total_weight() == 8);
  CHECK(dw.get() == floats{0.75F, 1});

  const lockstep::step_report report = replica.report();
  CHECK(!report.findings().empty());
  CHECK(!report.summary().empty());
  CHECK(report.step_seconds() >= 0);
}

template <class Memory, class Transport, class... Stream>
void use_statistics(lockstep::communicator<Transport>& world, Stream... stream) {
  const place here(world);
  lockstep::shared_batch_norm<Transport> layer(world, 1);
  buffer<Memory> first({here.r});
  buffer<Memory> second({1});
  layer.forward(4, first, second, stream...);
  CHECK(near(first.get(), {here.mean}));
  CHECK(near(second.get(), {1 + (here.n * here.n - 1) / 12}));
  CHECK(layer.total_count(stream...) == 4 * here.n);
  first.set({4 * here.r});
  second.set({8});
  layer.backward(lockstep::sum_over(4), first, second, stream...);
  CHECK(near(first.get(), {here.mean}));
  CHECK(near(second.get(), {2}));

  lockstep::mean_metric metric;
  metric.add(here.r);
  metric.add(3 * here.r, 3);
  CHECK(metric.sum() == 4 * here.r);
  CHECK(metric.count() == 4);
  CHECK(metric.mean() == here.r);
  CHECK(metric.result(world) == here.mean);
  CHECK(metric.merged(world).count() == 4 * here.n);

  const std::vector<std::uint64_t> indices{here.size - here.rank, 0};
  CHECK(lockstep::gather_in_order(world, indices, floats{here.n - here.r, 0}) == counting(here.size + 1, 0));
  const std::uint64_t seed = lockstep::shared_seed(world);
  CHECK(world.broadcast_value(seed) == seed);
  CHECK(lockstep::shared_seed(world) != seed);
}

/// Every rank touches row 5 twice and row 2 once, in a table of 7 rows whose row i is {i, 10 * i}.
template <class Memory, class Transport, class... Stream>
void use_tables(lockstep::communicator<Transport>& world, Stream... stream) {
  using row_numbers = std::vector<std::uint64_t>;
  const place here(world);
  const buffer<Memory, std::int32_t> indices({5, 2, 5});
  const buffer<Memory> gradients({1, 2, 3, 4, 5, 6});

  lockstep::sparse_reducer<Transport> reducer(world, "words", 7, 2);
  const lockstep::sparse_rows merged = reducer.reduce(indices, gradients, lockstep::mean_over(3), stream...);
  CHECK(merged.count == 2);
  CHECK(read<Memory, std::uint64_t>(merged.indices.data(), merged.count) == row_numbers{2, 5});
  CHECK(near(read<Memory, float>(merged.values.data(), 2 * merged.count), {3, 4, 6, 8}));
  CHECK(merged.total_weight == 3 * here.n);
  CHECK((merged.bytes_received > 0) == (here.size > 1));

  lockstep::sharded_table<Transport> table(world, "items", 7, 2);
  floats rows;
  for (std::size_t local = 0; local < table.local_rows(); ++local) {
    CHECK(table.global_row(local) == here.rank + local * here.size);
    rows.push_back(static_cast<float>(table.global_row(local)));
    rows.push_back(10 * rows.back());
  }
  const buffer<Memory> shard(rows);
  buffer<Memory> looked_up(floats(6));
  table.lookup(shard, indices, looked_up, stream...);
  CHECK(looked_up.get() == floats{5, 50, 2, 20, 5, 50});
  const lockstep::sparse_rows own = table.reduce(gradients, lockstep::mean_over(3), stream...);
  const row_numbers touched = read<Memory, std::uint64_t>(own.indices.data(), own.count);
  const floats values = read<Memory, float>(own.values.data(), 2 * own.count);
  for (std::size_t i = 0; i < own.count; ++i) {
    CHECK(near({values[2 * i], values[2 * i + 1]}, table.global_row(touched[i]) == 2 ? floats{3, 4} : floats{6, 8}));
  }
  CHECK(world.sum(own.count) == 2);

  lockstep::sparse_reducer wide_reducer(world, "wide words", 7, 1, lockstep::dtype::f64);
  const buffer<Memory, double> wide({1, 2, 3});
  CHECK(wide_reducer.reduce(indices, wide, lockstep::sum_over(1), stream...).values.type() == lockstep::dtype::f64);
  const lockstep::sharded_table wide_table(world, "wide items", 7, 1, lockstep::dtype::f64);
  CHECK(wide_table.local_rows() == table.local_rows());
}

template <class Transport, class... Stream>
void use_marks(lockstep::communicator<Transport>& world, Stream... stream) {
  for (int step = 0; step < 12; ++step) {
    {
      const lockstep::timed_section<Transport> section(world, lockstep::activity::data, stream...);
    }
    world.barrier(stream...);
    lockstep::mark_step(world, 4, stream...);
    const lockstep::timed_section section(world, lockstep::activity::optimizer, stream...);
  }
  const lockstep::step_report report = lockstep::report(world);
  CHECK(report.step_seconds() > 0);
  const lockstep::finding& finding = report.findings().at(0);
  const std::string kinds =
      " idle-devices oversubscribed loader-starved straggler unequal-work sparse-gradients communication-bound"
      " replicated-optimizer pauses healthy unmeasured ";
  CHECK(kinds.find(" " + finding.kind + " ") != std::string::npos);
  CHECK(finding.rank < world.size());
  CHECK(finding.share >= 0);
  CHECK(!finding.text.empty());
  static_assert(std::is_same_v<decltype(finding.advice), std::string>);
}

template <class Memory, class Transport, class... Stream>
void use_world(lockstep::communicator<Transport>& world, Stream... stream) {
  use_marks(world, stream...);
  use_collectives<Memory>(world, stream...);
  use_steps<Memory>(world, stream...);
  use_statistics<Memory>(world, stream...);
  use_tables<Memory>(world, stream...);
}

}  // namespace release
