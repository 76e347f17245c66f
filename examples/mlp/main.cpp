// Trains a perceptron on Fashion-MNIST, on every core or GPU.
#include "common/launch.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/settings.hpp"

int main(int argc, char** argv) {
  mlp::settings chosen;
  trainer::command_line flags("mlp", "Trains a perceptron on Fashion-MNIST, or on a folder of IDX files.",
                              chosen.shared);
  chosen.add_to(flags);

  trainer::backends built;
  built.host = [&](lockstep::job& job) { return mlp::train_on_host(job, chosen); };
#ifdef TRAINER_HAS_MPI
  built.mpi = [&](lockstep::job& job) { return mlp::train_over_mpi(job, chosen); };
#endif
#ifdef TRAINER_HAS_CUDA
  built.cuda = [&](lockstep::job& job) { return mlp::train_on_cuda(job, chosen); };
#endif

  return trainer::launch(argc, argv, flags, chosen.shared, built, [&] { chosen.settle(flags); });
}
