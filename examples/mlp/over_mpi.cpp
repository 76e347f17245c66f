#include "lockstep/mpi/communicator.hpp"
#include "mlp/train.hpp"

int mlp::train_over_mpi(lockstep::job& job, const settings& chosen) {
  const auto cpu = open_cpu(job, chosen);
  auto world = lockstep::mpi::connect(job);
  return train(world, chosen, *cpu);
}
