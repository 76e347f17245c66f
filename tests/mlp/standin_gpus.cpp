// The trainer's CUDA path, with its checkpoints of GPU memory, compiled against the stand-ins.
#include "autograd/cuda_device.cu"
#include "cuda/standin/backend.hpp"
#include "mlp/on_cuda.cu"
#include "workplace.hpp"

using namespace mlp_test;

TEST_CASE_FIXTURE(workplace,
                  "on stand-in GPUs, a sharded run that resumes at another world size gives the CPU's weights") {
  mlp::settings chosen;
  chosen.shared.data = *this / "data";
  chosen.shared.batch_size = 3;
  chosen.shared.checkpoint = *this / "state";
  chosen.shared.save = *this / "from-gpus";
  chosen.shared.json = true;
  chosen.shard_optimizer = true;
  chosen.micro_batches = 2;
  chosen.clip_norm = 0.5;
  for (const int ranks : {2, 3}) {
    chosen.shared.max_steps = static_cast<std::uint64_t>(ranks - 1);
    test::on_threads(ranks, [&](lockstep::job& job) { mlp::train_on_cuda(job, chosen); });
  }
  const weights right = train("--batch-size 3 --max-steps 2 --clip-norm 0.5");
  CHECK(distance(weights_in("from-gpus"), right) < 1e-3 * distance(train("--max-steps 0"), right));
}
