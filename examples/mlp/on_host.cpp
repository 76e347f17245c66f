#include "mlp/train.hpp"

void mlp::train_on_host(lockstep::job& job, const settings& chosen) {
  const auto cpu = open_cpu(job, chosen);
  auto world = lockstep::host::connect(job);
  training(world, chosen, *cpu).run();
}
