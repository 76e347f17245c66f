// The snippets of docs/checkpoints.md.
#include <doctest/doctest.h>

#include <filesystem>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace checkpoints_page {

/// The snippets name relative paths.
struct in_scratch_folder {
  in_scratch_folder() { std::filesystem::current_path(folder.path()); }
  ~in_scratch_folder() {
    std::error_code ignored;
    std::filesystem::current_path(before, ignored);
  }
  std::filesystem::path before = std::filesystem::current_path();
  test::scratch_folder folder;
};

/// Counts in the first weight the samples of all runs, and returns the number of this run's steps.
int train_until(std::uint64_t epochs, lockstep::job& job) {
  const auto world = lockstep::host::connect(job);
  std::vector<float> w(8);
  std::vector<float> dw(8);
  lockstep::parameters parameters;
  parameters.add("w", w, dw);
  lockstep::data_parallel_options options;
  options.shard_optimizer = true;
  lockstep::data_parallel replica(world, parameters, options);
  const lockstep::batch_sampler sampler(world, 10, 4);

  std::vector<float> mean(replica.shard_size());
  lockstep::sampler_position position;
  lockstep::loss_scaler scaler;
  lockstep::loss_scaler_state scaler_state;
  std::string generator;
  int steps = 0;
  const auto train = [&](const lockstep::batch_sampler::batch& batch) {
    w[0] += static_cast<float>(batch.global_size());
    ++steps;
  };

  lockstep::checkpoint state(world, "run-7", {/*keep*/ 2});
  state.add({"w", w});                                      // the same on every rank; on the host or the GPU
  state.add_optimizer_state(replica, {"adam.mean", mean});  // of replica.shard_size() elements
  state.add_value("position", position);                    // a lockstep::sampler_position
  state.add_value("scaler", scaler_state);                  // any number or plain struct
  state.add_rank_state("dropout", generator);               // a std::string that differs between ranks

  state.prepare();                                 // throws now if saving would fail later
  if (state.load()) scaler.restore(scaler_state);  // empty if the folder holds no checkpoint
  while (position.epoch < epochs) {
    for (const auto& batch : sampler.epoch(position.epoch, position.samples_consumed)) {
      train(batch);
      position = batch.next_position();
    }
    scaler_state = scaler.state();
    state.save_async();  // or save(); either may follow any step
  }
  state.wait();
  CHECK(w[0] == static_cast<float>(10 * epochs));
  return steps;
}

TEST_CASE("the snippet on checkpoints resumes at another world size") {
  const in_scratch_folder here;
  test::on_threads(2, [](lockstep::job& job) { CHECK(train_until(2, job) == 6); });
  test::on_threads(3, [](lockstep::job& job) { CHECK(train_until(3, job) == 3); });
}

TEST_CASE("the snippet on one state tensor for each parameter resumes with sharding turned on") {
  const in_scratch_folder here;
  for (const bool sharded : {false, true}) {
    test::on_threads(2, [&](lockstep::job& job) {
      const auto world = lockstep::host::connect(job);
      std::vector<float> w(8);
      std::vector<float> dw(8);
      lockstep::parameters parameters;
      parameters.add("w", w, dw);
      lockstep::data_parallel_options options;
      options.shard_optimizer = sharded;
      const lockstep::data_parallel replica(world, parameters, options);
      const std::vector<std::string> names{"w"};
      std::vector<std::vector<float>> momentum{std::vector<float>(8, sharded ? 0 : 3)};
      lockstep::checkpoint state(world, "run-8");
      for (const lockstep::shard& s : replica.shards()) {
        std::vector<float>& whole = momentum[s.parameter.index()];
        const auto own = lockstep::host_view(&whole[s.offset], s.size);
        state.add_part({"momentum." + names[s.parameter.index()], own}, whole.size(), s.offset);
      }
      if (!state.load()) state.save();
      CHECK(momentum[0][replica.shards()[0].offset] == 3);
    });
  }
}

TEST_CASE("the snippet on optional entries loads a checkpoint that lacks one") {
  const in_scratch_folder here;
  test::on_threads(1, [](lockstep::job& job) {
    std::vector<float> w{1, 2};
    std::vector<float> average;
    lockstep::checkpoint state(lockstep::host::connect(job), "run-9");
    state.add({"w", w});
    state.save();
    state.add({"average", average});
    state.make_optional("average");
    state.load();
    if (!state.was_loaded("average")) average = w;
    CHECK(average == w);
  });
}

}  // namespace checkpoints_page
