// Checkpoints and weight files that pass between the modes.
#include <filesystem>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/data_parallel.hpp"
#include "modes/learners.hpp"
#include "support/host_backend.hpp"
#include "support/scratch_folder.hpp"
#include "support/warnings.hpp"

namespace test::modes {

using host_world = lockstep::host::communicator;

/// Only for its state: every rank computes the whole batch.
struct replicated_learner {
  replicated_learner(const host_world& world, bool shards_optimizer)
      : own(world, {0, layers}),
        model(world, own.list, options_for(shards_optimizer)),
        velocity(world, numbers(model.shard_size()), dtype::f64) {}

  static lockstep::data_parallel_options options_for(bool shards_optimizer) {
    lockstep::data_parallel_options options;
    options.shard_optimizer = shards_optimizer;
    return options;
  }

  void step(std::size_t number, const step_plan& plan) {
    one_process whole;
    for (std::size_t index = 0; index < 2 * layers; ++index) whole.values[index] = own.values[index].get();
    whole.step(number, plan.batch, plan.limit);
    for (std::size_t index = 0; index < 2 * layers; ++index) own.gradients[index].set(whole.gradients[index]);
    own.update_shards(model, velocity);
  }

  double distance_from(const one_process& reference) const { return own.distance_from(reference, model, velocity); }

  stage_tensors<lockstep::host::transport> own;
  lockstep::data_parallel<lockstep::host::transport> model;
  tensor<lockstep::host::transport> velocity;
};

enum class mode : std::uint8_t {
  replicated,
  sharded_optimizer,
  fully_sharded,
  pipeline,
  pipeline_with_sharded_optimizer
};

struct layout {
  mode kind;
  int ranks;
  int inner;  ///< The sharers or the stages.
};

/// Resumes from the folder, where `done` steps have been saved, takes the next step, and saves.
void go_on(const layout& chosen, const std::string& folder, std::size_t done) {
  const std::string printed = printed_by(chosen.ranks, [&](lockstep::job& job) {
    const host_world world = lockstep::host::connect(job);
    lockstep::checkpoint state(world, folder);
    const auto train = [&](auto& learner) {
      state.add_optimizer_state(learner.model, {"velocity", learner.velocity});
      state.prepare();
      CHECK(state.load().has_value() == (done != 0));
      one_process reference;
      for (std::size_t number = 1; number <= done + 1; ++number) reference.step(number, 9, 1e9);
      learner.step(done + 1, {9, 2});
      CHECK(learner.distance_from(reference) < 1e-12);
      done % 2 == 0 ? state.save() : state.save_async();
      state.wait();
    };
    if (chosen.kind == mode::fully_sharded) {
      sharded_learner learner(world, chosen.inner);
      state.add_model(learner.model);
      train(learner);
    } else if (chosen.kind >= mode::pipeline) {
      pipeline_learner learner(world, chosen.inner,
                               {false, replicated_learner::options_for(chosen.kind != mode::pipeline)});
      state.add_model(learner.model);
      train(learner);
    } else {
      replicated_learner learner(world, chosen.kind == mode::sharded_optimizer);
      for (std::size_t index = 0; index < 2 * layers; ++index)
        state.add({name_of_parameter(index), learner.own.values[index].view().with_shape(shape_of(index))});
      train(learner);
    }
  });
  CHECK_MESSAGE((!contains(printed, "warning") && !contains(printed, "failed")), printed);
}

TEST_CASE("a checkpoint of any mode resumes in any other, on other ranks") {
  const std::array layouts{layout{mode::replicated, 2, 0},
                           layout{mode::sharded_optimizer, 3, 0},
                           layout{mode::fully_sharded, 5, 5},
                           layout{mode::fully_sharded, 4, 2},
                           layout{mode::fully_sharded, 1, 1},
                           layout{mode::pipeline, 6, 3},
                           layout{mode::pipeline_with_sharded_optimizer, 4, 2}};
  for (const layout& from : layouts) {
    const scratch_folder scratch;
    go_on(from, scratch / "first", 0);
    for (const layout& to : layouts) {
      std::filesystem::remove_all(scratch / "second");
      std::filesystem::copy(scratch / "first", scratch / "second", std::filesystem::copy_options::recursive);
      go_on(to, scratch / "second", 1);
    }
  }
}

TEST_CASE("a replica that has a folder of its own saves all of the model") {
  const scratch_folder scratch;
  on_threads(4, [&](lockstep::job& job) {
    pipeline_learner learner(lockstep::host::connect(job), 2);
    learner.step(1, {9, 2});
    lockstep::checkpoint state(learner.stages, scratch / std::to_string(index_of(learner.replicas)));
    state.add_model(learner.model);
    state.add_optimizer_state(learner.model, {"velocity", learner.velocity});
    check_refusal("give add_model a prefix", [&] { state.add_model(learner.model); });
    state.save();
  });
  go_on({mode::fully_sharded, 3, 3}, scratch / "1", 1);
}

TEST_CASE("weights stream into one file from either mode, and load in parts") {
  const scratch_folder scratch;
  one_process reference;
  reference.step(1, 9, 1e9);
  on_threads(6, [&](lockstep::job& job) {
    const host_world world = lockstep::host::connect(job);
    sharded_learner sharded(world, 3);
    sharded.step(1, {9, 1});
    lockstep::save_safetensors(world, scratch / "sharded", sharded.model, {{"format", "pt"}});
    pipeline_learner piped(world, 3);
    lockstep::load_safetensors(world, scratch / "sharded", piped.model);
    lockstep::save_safetensors(world, scratch / "piped", piped.model, {{"format", "pt"}});

    // The second unit has been fetched ahead, before the load.
    sharded_learner narrow(world, 6, {dtype::f32, {}});
    narrow.model.gather(unit(0));
    narrow.model.release(unit(0));
    lockstep::load_safetensors(world, scratch / "piped", narrow.model);
    narrow.model.gather(unit(1));
    CHECK(distance(read(world, narrow.model.value(slot(2))), reference.values[2]) < 1e-7);
    narrow.model.release(unit(1));

    check_refusal("cannot", [&] { lockstep::save_safetensors(world, scratch / "no/such/folder", sharded.model); });
    check_refusal("has all ranks of the model", [&] {
      lockstep::save_safetensors(piped.replicas, scratch / std::to_string(index_of(piped.stages)), sharded.model);
    });
    check_refusal("has all stages of the pipeline", [&] {
      lockstep::save_safetensors(piped.replicas, scratch / std::to_string(index_of(piped.stages)), piped.model);
    });
    check_refusal("has all stages of the pipeline",
                  [&] { lockstep::checkpoint(piped.replicas, scratch / "no").add_model(piped.model); });
    lockstep::sharded_parameters transposed;
    transposed.add(transposed.add_unit("fc1"), "fc1.weight", {37, 41});
    lockstep::fully_sharded other(world, transposed);
    check_refusal("is F64 [41, 37], and the model's is F32 [37, 41]",
                  [&] { lockstep::load_safetensors(world, scratch / "piped", other); });
  });
  CHECK(read_file(scratch / "sharded") == read_file(scratch / "piped"));
  for (std::size_t index = 0; index < 2 * layers; ++index) {
    numbers loaded(reference.values[index].size());
    lockstep::load_safetensors(
        scratch / "piped",
        {{name_of_parameter(index), lockstep::host_view(loaded.data(), loaded.size()).with_shape(shape_of(index))}});
    CHECK(distance(loaded, reference.values[index]) < 1e-12);
  }
}

TEST_CASE("a checkpoint that would lack a model's weights says so before training") {
  const scratch_folder scratch;
  const std::string printed = printed_by(2, [&](lockstep::job& job) {
    const host_world world = lockstep::host::connect(job);
    pipeline_learner piped(world, 2);
    sharded_learner sharded(world, 2);
    for (const lockstep::tensor_view& part : {piped.own.values[1].view(), sharded.model.own_values()}) {
      lockstep::checkpoint state(world, scratch / "state");
      state.add({"part", part});
      check_refusal("use add_model", [&] { state.prepare(); });
    }
    lockstep::checkpoint state(world, scratch / "state");
    state.add_optimizer_state(sharded.model, {"velocity", sharded.velocity});
    state.prepare();
  });
  CHECK_MESSAGE(occurrences(printed, "saves \"velocity\" without the weights of its model") == 1, printed);
}

TEST_CASE("a unit that is held through a load has the new weights") {
  const scratch_folder scratch;
  on_threads(3, [&](lockstep::job& job) {
    sharded_learner learner(lockstep::host::connect(job), 3);
    lockstep::checkpoint state(learner.world, scratch / "state");
    state.add_model(learner.model);
    state.save();
    learner.step(1, {9, 1});
    learner.model.gather(unit(1));
    const lockstep::tensor_view held = learner.model.value(slot(2));
    CHECK(read(learner.world, held) != starting_value(2));
    state.load();
    CHECK(read(learner.world, held) == starting_value(2));
    learner.model.release(unit(1));
  });
}

TEST_CASE("large, empty, frozen and permuted tensors and buffers are saved too") {
  const scratch_folder scratch;
  on_threads(2, [&](lockstep::job& job) {
    const host_world world = lockstep::host::connect(job);
    std::vector<float> large(std::size_t{4'300'000});
    for (std::size_t i = 0; i < large.size(); ++i) large[i] = static_cast<float>(i);
    lockstep::sharded_parameters list;
    const unit only = list.add_unit("all");
    const slot frozen = list.add_frozen(only, "large", {large.size()});
    list.add(only, "empty", {0, 3});
    lockstep::fully_sharded model(world, list);
    model.assign(frozen, large);
    lockstep::save_safetensors(world, scratch / "sharded", model);
    std::vector<float> loaded(large.size());
    std::vector<float> nothing;
    lockstep::load_safetensors(scratch / "sharded", {{"large", loaded}, {"empty", nothing}});
    CHECK((loaded == large));

    std::vector<float> columns{1, 4, 2, 5, 3, 6};
    std::vector<float> gradient(6);
    std::vector<std::int64_t> count{7};
    lockstep::parameters own;
    if (world.rank() == 0) own.add_buffer("count", count);
    if (world.rank() == 1) own.add("w", lockstep::host_view(columns.data(), 6).with_shape({2, 3}, {1, 2}), gradient);
    lockstep::pipeline stage(world, world.split(world.rank().value()), own);
    lockstep::save_safetensors(world, scratch / "piped", stage);
    lockstep::checkpoint state(world, scratch / "state");
    state.add_model(stage, "teacher.");
    state.save();
    lockstep::checkpoint whole(world, scratch / "state");
    std::vector<float> rows(6);
    count[0] = 0;
    whole.add({"teacher.w", lockstep::host_view(rows.data(), 6).with_shape({2, 3})});
    whole.add({"teacher.count", count});
    whole.load();
    CHECK((rows == std::vector<float>{1, 2, 3, 4, 5, 6} && count[0] == 7));
    lockstep::load_safetensors(scratch / "piped", {{"w", gradient}});
    CHECK(gradient == rows);
  });
}

}  // namespace test::modes
