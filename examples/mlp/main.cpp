// Trains a 784-512-256-10 perceptron on Fashion-MNIST, on every core or GPU.
#include <stdexcept>
#include <string>

#include "common/launch.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/settings.hpp"

int main(int argc, char** argv) {
  mlp::settings chosen;
  std::string precision = "fp32";
  std::string wire;
  trainer::command_line flags("mlp", "Trains a perceptron on Fashion-MNIST, or on a folder of IDX files.",
                              chosen.shared);
  flags.whole("--accumulate", chosen.micro_batches, 1, trainer::no_limit,
              "Micro-batches in each rank's share of a step");
  flags.text("--precision", precision, "Of activations, products' operands and gradients", {"fp32", "bf16", "fp16"});
  flags.text("--wire", wire,
             "How gradients travel between hosts or GPUs (default: bf16 with that precision, else fp32)",
             {"fp32", "bf16", "fp16", "int8"});
  flags.real("--clip-norm", chosen.clip_norm, false, "Scale the gradient down to this global norm");
  flags.flag("--shard-optimizer", chosen.shard_optimizer, "Keep each element's optimizer state on one rank only");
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
    if (precision != "fp32")
      chosen.precision = precision == "bf16" ? autograd::precision::bf16 : autograd::precision::fp16;
    for (const auto type : {lockstep::dtype::f32, lockstep::dtype::bf16, lockstep::dtype::f16, lockstep::dtype::i8}) {
      if (wire == name_of(type)) chosen.wire = type;
    }
    if (!chosen.reproducible) return;
    if (chosen.wire.value_or(lockstep::dtype::f32) != lockstep::dtype::f32)
      throw std::invalid_argument("--reproducible moves its sums in full precision; leave out --wire");
    if (flags.given("--accumulate")) {
      throw std::invalid_argument("--reproducible cuts each batch into 8 micro-batches itself; leave out --accumulate");
    }
    chosen.shared.ranks_divide = mlp::reproducible_leaves;
  });
}
