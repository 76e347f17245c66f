#include "common/connect.hpp"
#include "mlp/train.hpp"

int mlp::train_on_host(lockstep::job& job, const settings& chosen) {
  const auto cpu = open_cpu(job, chosen);
  auto world = trainer::connect_cpus(job);
  return train(world, chosen, *cpu);
}
