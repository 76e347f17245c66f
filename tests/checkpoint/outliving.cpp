// A checkpoint object that is declared outside its job.
#include <array>
#include <limits>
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

TEST_CASE("a rank finishes its save in the background before it leaves the job") {
  for (const int ranks : {1, 2, 3}) {
    const test::scratch_folder folder;
    floats w(3, 5);
    std::array<std::optional<lockstep::checkpoint>, 3> kept;
    run(ranks, [&](auto& world, std::size_t rank) {
      kept.at(rank).emplace(world, folder.path()).add({"w", w});
      kept.at(rank)->save_async();
    });
    check_loads(folder.path(), 5);
  }
}

TEST_CASE("a failed save that nobody has waited for fails the job as it ends, whatever was saved since") {
  for (const int ranks : {1, 2}) {
    const test::scratch_folder folder;
    floats diverged(3, std::numeric_limits<float>::infinity()), sound(3, 1);
    std::array<std::optional<lockstep::checkpoint>, 2> kept;
    const auto body = [&](auto& world, std::size_t rank) {
      kept.at(rank).emplace(world, folder.path(), lockstep::checkpoint_options{1, true}).add({"w", diverged});
      kept.at(rank)->save_async();
      lockstep::checkpoint other(world, folder.path());
      other.add({"w", sound});
      other.save_async();
    };
    check_throws([&] { run(ranks, body); }, "the last save in the background failed");
    check_loads(folder.path(), 1);
  }
}

}  // namespace checkpoint_test
