// Checkpoints of a table that changes its size, and the snippets of docs/growing.md.
#include "cuda/support.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "rows/growing_suite.hpp"
#include "support/host_backend.hpp"
#include "support/scratch_folder.hpp"

namespace rows_test {

template <class Backend>
void check_resumes_after_resizes() {
  const test::scratch_folder folder;
  std::uint64_t first = 0;
  for (const int ranks : {3, 4, 1, 2}) {
    Backend::run(ranks, [&](auto& world) {
      sharded_run run(world);
      lockstep::checkpoint state(world, folder.path());
      state.add_rows({"weights", run.state.weights}, run.table);
      state.add_rows({"mean", run.state.mean}, run.table);
      state.add_rows({"square", run.state.square}, run.table);
      state.add_rows({"ids", run.state.ids}, run.table, 1);
      REQUIRE(state.load().has_value() == (first != 0));
      if (first == 0) run.start();
      plain_run plain;
      for (std::uint64_t step = 0; step < first + 4; ++step) {
        plain.step(step);
        if (step < first) continue;
        run.step(step);
        REQUIRE(run.matches(plain));
        if (recipe::resizes_after(step)) state.save();
      }
    });
    first += 4;
  }
}

// Not a templated case, whose name would select it for the runs on processes, which share no scratch folder.
TEST_CASE("a table resumes after resizes on any number of ranks, and goes on in the same bits") {
  check_resumes_after_resizes<test::shared_memory>();
  check_resumes_after_resizes<test::cuda_backend>();
}

TEST_CASE("a checkpoint says what to do about a table of another size") {
  const test::scratch_folder folder;
  test::shared_memory::run(3, [&](auto& world) {
    const auto label = [](std::uint64_t row, std::size_t column) { return row * 10 + column; };
    lockstep::sharded_table saved(world, "points", 2, 2);
    std::vector<float> shard = own_rows<float>(saved, 2, label);
    lockstep::checkpoint state(world, folder.path());
    state.add_rows({"points", shard}, saved);
    state.save();

    lockstep::sharded_table table(world, "points", 0, 2);
    std::vector<float> loaded;
    lockstep::checkpoint unmade(world, folder.path());
    check_refusal([&] { unmade.add_rows({"points", lockstep::tensor_view()}, table); }, "a view cannot follow");
    unmade.add_rows({"points", [&] { return lockstep::host_view(loaded.data(), loaded.size()); }}, table);
    check_refusal([&] { unmade.load(); }, "append 2 rows to the table");
    CHECK(table.rows() == 0);
    table.append(1);
    loaded.resize(table.local_rows() * 2);
    check_refusal([&] { unmade.load(); }, "has 2 rows, and the table has 1");
    table.append(unmade.contents()->tensors[0].shape[0] - table.rows());
    check_refusal([&] { unmade.load(); }, "give it local_rows() rows");
    loaded.resize(table.local_rows() * 2);
    CHECK(unmade.load());
    CHECK(loaded == shard);
    table = lockstep::sharded_table(world, "points", 0, 2);
    check_refusal([&] { unmade.save(); }, "its table is gone");

    // A mistake in a later entry leaves the earlier ones empty. One that the save lacks gets its rows too.
    std::vector<float> extra;
    loaded.clear();
    lockstep::checkpoint wider(world, folder.path());
    wider.add_rows({"points", loaded}, table);
    wider.add_rows({"extra", extra}, table, 5);
    check_refusal([&] { wider.load(); }, "make_optional");
    CHECK((table.rows() == 0 && loaded.empty()));
    wider.make_optional("extra");
    CHECK(wider.load());
    CHECK(loaded == shard);
    CHECK(extra == std::vector<float>(table.local_rows() * 5));

    // The size stays, but the rows change places. A load undoes that.
    saved.resize(own_rows<std::uint8_t>(saved, 1, [](auto row, auto) { return row * 2; }));
    check_refusal([&] { state.save(); }, "call move_rows");
    CHECK(state.load());
    saved.resize(counts(saved.local_rows(), 0));
    shard.clear();
    state.save();
    CHECK(state.load());
    CHECK(saved.rows() == 0);
  });
}

namespace growing_page {

constexpr std::size_t width = 1;
constexpr std::uint64_t first_rows = 3;

void initialise(float* row, std::uint64_t number) { *row = static_cast<float>(number); }
std::uint8_t copies_of(const float* row) { return static_cast<std::uint8_t>(*row); }

std::vector<float> grow_once(const lockstep::host::communicator& world, const std::string& folder) {
  lockstep::sharded_table table(world, "points", 0, width);
  std::vector<float> shard;
  std::vector<float> momentum;
  lockstep::checkpoint state(world, folder);
  state.add_rows({"points", shard}, table);
  state.add_rows({"points.momentum", momentum}, table);
  if (!state.load()) {
    table.append(first_rows);
    shard.resize(table.local_rows() * width);
    momentum.resize(shard.size());
    for (std::size_t row = 0; row < table.local_rows(); ++row) initialise(&shard[row * width], table.global_row(row));
  }

  std::vector<std::uint8_t> copies(table.local_rows());  // 0 prunes a row, 1 keeps it, 2 adds a clone
  for (std::size_t row = 0; row < copies.size(); ++row) copies[row] = copies_of(&shard[row * width]);  // your code
  const lockstep::resized_rows now = table.resize(copies, /*appended*/ 2);

  const auto move = [&](std::vector<float>& array, lockstep::new_rows clones) {
    std::vector<float> moved(table.local_rows() * width);
    table.move_rows(array, moved, clones);
    array.swap(moved);
  };
  move(shard, lockstep::new_rows::copied);   // a clone starts as its parent,
  move(momentum, lockstep::new_rows::zero);  // but without momentum

  for (std::size_t row = now.kept + now.cloned; row < table.local_rows(); ++row)
    initialise(&shard[row * width], table.global_row(row));  // your code; appended rows are zero until now
  state.save();

  std::vector<float> whole;
  lockstep::checkpoint replicated(world, folder);
  replicated.add({"points", whole});
  replicated.load();
  return whole;
}

TEST_CASE("the snippets of growing.md start, grow and resume a table") {
  const test::scratch_folder folder;
  test::shared_memory::run(
      2, [&](auto& world) { CHECK(grow_once(world, folder.path()) == std::vector<float>{1, 2, 2, 3, 4}); });
  test::shared_memory::run(3, [&](auto& world) {
    CHECK(grow_once(world, folder.path()) == std::vector<float>{1, 2, 2, 3, 4, 2, 2, 3, 3, 4, 4, 4, 12, 13});
  });
}

}  // namespace growing_page
}  // namespace rows_test
