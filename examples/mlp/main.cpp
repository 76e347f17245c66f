// Trains a 784-512-256-10 perceptron on Fashion-MNIST, on every core or GPU.
#include <stdexcept>
#include <string>

#include "common/launch.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/settings.hpp"

int main(int argc, char** argv) {
  mlp::settings chosen;
  trainer::command_line flags("mlp", "Trains a perceptron on Fashion-MNIST, or on a folder of IDX files.",
                              chosen.shared);
  chosen.step.add_to(flags);
  flags.flag("--reproducible", chosen.reproducible, "Give the same bits on any number of ranks up to 8");
  flags.may_differ("--accumulate");

  trainer::backends built;
  built.host = [&](lockstep::job& job) { return mlp::train_on_host(job, chosen); };
#ifdef TRAINER_HAS_MPI
  built.mpi = [&](lockstep::job& job) { return mlp::train_over_mpi(job, chosen); };
#endif
#ifdef TRAINER_HAS_CUDA
  built.cuda = [&](lockstep::job& job) { return mlp::train_on_cuda(job, chosen); };
#endif

  return trainer::launch(argc, argv, flags, chosen.shared, built, [&] {
    if (chosen.step.precision != "fp32")
      chosen.precision = chosen.step.precision == "bf16" ? autograd::precision::bf16 : autograd::precision::fp16;
    if (!chosen.reproducible) return;
    if (!chosen.step.wire.empty() && chosen.step.wire != "fp32")
      throw std::invalid_argument("--reproducible moves its sums in full precision; leave out --wire");
    if (flags.given("--accumulate")) {
      throw std::invalid_argument("--reproducible cuts each batch into 8 micro-batches itself; leave out --accumulate");
    }
    chosen.shared.ranks_divide = mlp::reproducible_leaves;
  });
}
