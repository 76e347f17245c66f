// Learns users' and items' factors from their ratings, with the table sharded over the ranks or replicated.
#include "common/launch.hpp"
#include "embedding/generate.hpp"
#include "embedding/settings.hpp"

int main(int argc, char** argv) {
  embedding::settings chosen;
  chosen.shared.batch_size = 64;
  chosen.shared.epochs = 3;
  chosen.shared.learning_rate = 5e-3;

  trainer::command_line flags("embedding", "Trains a ratings model on a file of user, item, rating rows.",
                              chosen.shared);
  flags.whole("--factors", chosen.factors, 1, 65536, "Factors for each user and item");
  flags.text("--generate", chosen.generate, "USERS,ITEMS,RATINGS to make up; without --data, 1000,1700,100000");
  flags.text("--tables", chosen.tables, "Whether each rank holds some rows or all", {"sharded", "replicated"});
  flags.flag("--sparse", chosen.sparse, "Update only the rows that a step touched");
  flags.flag("--skip-bad-rows", chosen.skip_bad_rows, "Skip and count the rows of --data that cannot be read");
  flags.may_differ("--skip-bad-rows");
  flags.exclude("--generate", "--data");

  trainer::backends built;
  built.host = [&](lockstep::job& job) { return embedding::train_on_host(job, chosen); };
#ifdef TRAINER_HAS_MPI
  built.mpi = [&](lockstep::job& job) { return embedding::train_over_mpi(job, chosen); };
#endif
#ifdef TRAINER_HAS_CUDA
  built.cuda = [&](lockstep::job& job) { return embedding::train_on_gpu(job, chosen); };
#endif
  return trainer::launch(argc, argv, flags, chosen.shared, built, [&] {
    if (!chosen.generate.empty()) embedding::generated_size::parse(chosen.generate);
  });
}
