// A checkpoint object that is declared outside its job.
#include <array>
#include <optional>

#include "support.hpp"

namespace checkpoint_test {

TEST_CASE("a checkpoint that outlives its job refuses to work, and leaves its folder to the next job") {
  const test::scratch_folder folder;
  std::array<floats, 2> weights{floats(4, 1), floats(4, 1)};
  std::array<std::optional<lockstep::checkpoint>, 2> kept;
  run(2, [&](auto& world, std::size_t rank) {
    kept.at(rank).emplace(world, folder.path()).add({"w", weights.at(rank)});
    kept.at(rank)->save();
  });
  CHECK(test::contains(test::message_of([&] { kept[0]->save(); }), "rank 0: its job has ended"));
  CHECK(test::contains(test::message_of([&] { kept[1]->load(); }), "rank 1: its job has ended"));
  run(2, [&](auto& world, std::size_t /*rank*/) {
    floats w(4);
    lockstep::checkpoint state(world, folder.path());
    state.add({"w", w});
    state.load();
    state.save();
    CHECK(w == floats(4, 1));
  });
}

}  // namespace checkpoint_test
