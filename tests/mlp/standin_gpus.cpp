// The trainer's CUDA path, with its checkpoints of GPU memory, compiled against the stand-ins.
#include <csignal>

#include "autograd/cuda_device.cu"
#include "cuda/standin/backend.hpp"
#include "mlp/on_cuda.cu"
#include "workplace.hpp"

using namespace mlp_test;

TEST_CASE_FIXTURE(workplace, "on stand-in GPUs, a step does not wait to hear of SIGTERM, but an epoch's end does") {
  mlp::settings chosen;
  chosen.shared.data = *this / "data";
  chosen.shared.batch_size = 1;
  chosen.shared.checkpoint = *this / "state";
  chosen.shared.optimizer = "sgd";
  chosen.shared.json = true;
  write_split("train", 2);
  write_split("t10k", 1);
  test::on_threads(1, [&](lockstep::job& job) {
    job.catch_sigterm();
    std::raise(SIGTERM);
    CHECK(mlp::train_on_cuda(job, chosen) == trainer::stopped_status);
  });
  CHECK(mlp("--optimizer sgd --checkpoint state --max-steps 0").lines().at(0)["steps"] == 2);
}

TEST_CASE("ranks that seldom ask about SIGTERM stop together at the next interval or save") {
  struct schedule {
    std::uint64_t checkpoint_every;
    std::vector<std::uint64_t> asked;
  };
  for (const schedule& each : {schedule{0, {8, 16}}, schedule{6, {6, 8, 12}}}) {
    const test::scratch_folder folder;
    trainer::options shared;
    shared.batch_size = 2;
    shared.checkpoint = folder / "state";
    shared.checkpoint_every = each.checkpoint_every;
    shared.json = true;
    test::standin_backend::run(2, [&](lockstep::cuda::communicator& world) {
      if (world.rank() == 1) world.job().catch_sigterm();
      const auto gpu = autograd::make_cuda_device();
      world.set_stream(static_cast<cudaStream_t>(gpu->stream()));
      autograd::tensor value(*gpu, {1, 4});
      autograd::tensor gradient(*gpu, {1, 4});
      lockstep::parameters list;
      list.add("w", value, gradient);
      lockstep::data_parallel replica(world, list);
      lockstep::checkpoint state = trainer::open_checkpoint(world, shared);
      std::optional<lockstep::step_result> last;
      std::uint64_t steps = 0;
      std::vector<std::uint64_t> asked;
      trainer::training_hooks hooks;
      hooks.stop_interval = 8;
      hooks.step = [&](const lockstep::batch_sampler::batch& /*batch*/, std::uint64_t /*steps_done*/) {
        if (++steps == 10 && world.rank() == 1) std::raise(SIGTERM);
        last = replica.synchronize(lockstep::mean_over(1));
      };
      hooks.stop_requested = [&] {
        asked.push_back(steps);
        return last.value().stop_requested();
      };
      hooks.take_loss = [] { return trainer::loss_total(); };
      hooks.evaluate = [] { return trainer::figures(); };
      CHECK_FALSE(trainer::run_epochs(world.job(), shared, 200, state, hooks));
      CHECK(asked == each.asked);
    });
  }
}

TEST_CASE_FIXTURE(workplace, "on stand-in GPUs, the int8 wire rounds a step by about a percent") {
  mlp::settings chosen;
  chosen.shared.data = *this / "data";
  chosen.shared.batch_size = 2;
  chosen.shared.max_steps = 1;
  chosen.shared.optimizer = "sgd";
  chosen.shared.save = *this / "from-gpus";
  chosen.shared.json = true;
  chosen.step.wire = "int8";
  write_split("t10k", 1);
  test::on_threads(2, [&](lockstep::job& job) { mlp::train_on_cuda(job, chosen); });
  const weights right = train("--batch-size 2 --max-steps 1 --optimizer sgd");
  const double error = distance(weights_in("from-gpus"), right) / distance(train("--max-steps 0"), right);
  CHECK(error > 1e-3);
  CHECK(error < 2e-2);
}

TEST_CASE_FIXTURE(workplace,
                  "on stand-in GPUs, a sharded run that resumes at another world size gives the CPU's weights") {
  mlp::settings chosen;
  chosen.shared.data = *this / "data";
  chosen.shared.batch_size = 3;
  chosen.shared.checkpoint = *this / "state";
  chosen.shared.save = *this / "from-gpus";
  chosen.shared.json = true;
  chosen.step.shard_optimizer = true;
  chosen.step.micro_batches = 2;
  chosen.step.clip_norm = 0.5;
  for (const int ranks : {2, 3}) {
    chosen.shared.max_steps = static_cast<std::uint64_t>(ranks - 1);
    test::on_threads(ranks, [&](lockstep::job& job) { mlp::train_on_cuda(job, chosen); });
  }
  const weights right = train("--batch-size 3 --max-steps 2 --clip-norm 0.5");
  CHECK(distance(weights_in("from-gpus"), right) < 1e-3 * distance(train("--max-steps 0"), right));
}

TEST_CASE_FIXTURE(workplace,
                  "on stand-in GPUs, full sharding and pipelines resume each other and give the CPU's weights") {
  const std::string recipe = "--hidden 5,6 --batch-size 3 --clip-norm 0.5 --seed 1 --init start ";
  const weights start = train("--hidden 5,6 --max-steps 0");
  std::filesystem::rename(*this / "weights", *this / "start");
  mlp::settings chosen;
  chosen.hidden = {5, 6};
  chosen.shared.data = *this / "data";
  chosen.shared.batch_size = 3;
  chosen.shared.seed = 1;
  chosen.shared.init = *this / "start";
  chosen.shared.checkpoint = *this / "state";
  chosen.shared.save = *this / "from-gpus";
  chosen.shared.json = true;
  chosen.step.micro_batches = 2;
  chosen.step.clip_norm = 0.5;
  chosen.shared.max_steps = 0;
  struct way {
    int ranks;
    std::uint64_t stages;
    std::uint64_t shard_group;
  };
  for (const way each : {way{2, 0, 0}, way{4, 2, 0}, way{4, 0, 2}, way{3, 3, 0}}) {
    chosen.shard_weights = each.stages == 0;
    chosen.shard_group = each.shard_group;
    chosen.pipeline_stages = each.stages;
    chosen.shared.max_steps += 2;
    test::on_threads(each.ranks, [&](lockstep::job& job) { mlp::train_on_cuda(job, chosen); });
  }
  const weights right = train(recipe + "--max-steps 8");
  CHECK(distance(weights_in("from-gpus"), right) < 1e-3 * distance(start, right));
}
