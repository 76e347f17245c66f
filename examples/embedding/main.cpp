// Learns users' and items' factors from their ratings, with the table sharded over the ranks or replicated.
#include <stdexcept>

#include "common/launch.hpp"
#include "embedding/generate.hpp"
#include "embedding/rating_range.hpp"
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
  flags.text("--y-range", chosen.y_range, "LOW,HIGH: predict with a sigmoid scaled to this range, such as 0,5.5");
  flags.real("--weight-decay", chosen.weight_decay, true, "Decoupled decay; with sgd, none unless this is given");
  flags.text("--recommend", chosen.recommend, "Print the best items that the user with this id has not rated");
  flags.whole("--top", chosen.top, 1, embedding::max_ratings, "How many items --recommend prints");
  flags.text("--items", chosen.items, "A file with the items' ids and titles, such as movies.csv");
  for (const char* own : {"--skip-bad-rows", "--items"}) flags.may_differ(own);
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
    embedding::rating_range::parse(chosen.y_range);
    if (flags.given("--top") && chosen.recommend.empty()) throw std::invalid_argument("--top needs --recommend USER");
    if (!flags.given("--weight-decay")) {
      if (chosen.shared.optimizer == "sgd") chosen.weight_decay = 0;
    } else if (chosen.weight_decay * chosen.shared.learning_rate >= 1) {
      throw std::invalid_argument(
          "--weight-decay times --lr is 1 or more, so a step would erase the weights; lower one");
    }
  });
}
