#include "lockstep/checkpoint/checkpoint.hpp"

#include <doctest/doctest.h>

#include <deque>
#include <random>

#include "lockstep/detail/data/batch.hpp"
#include "lockstep/host.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace {

using checkpoint_body = std::function<void(lockstep::checkpoint&, std::uint64_t rank)>;

void with_checkpoint(int ranks, const std::string& folder, const checkpoint_body& body) {
  test::on_threads(ranks, [&](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    lockstep::checkpoint state(world, folder);
    body(state, static_cast<std::uint64_t>(job.rank().value()));
  });
}

enum class cut : std::uint8_t { whole, ranges, dealt_rows, row_blocks };

/// A rank's parts of a table whose element i holds i + 1.
struct cut_table {
  std::deque<std::vector<std::uint32_t>> right;
  std::deque<std::vector<std::uint32_t>> held;

  std::vector<std::uint32_t>& part(std::uint64_t first, std::uint64_t end, std::uint64_t row_size, std::uint64_t step) {
    auto& values = right.emplace_back();
    for (std::uint64_t row = first; row < end; row += step) {
      for (std::uint64_t k = 0; k < row_size; ++k) values.push_back(static_cast<std::uint32_t>(row * row_size + k + 1));
    }
    return held.emplace_back(values);
  }

  void add_to(lockstep::checkpoint& state, cut how, std::uint64_t rows, std::uint64_t row_size, std::uint64_t rank,
              std::uint64_t ranks) {
    const std::uint64_t first_row = rows * rank / ranks;
    switch (how) {
      case cut::whole: return state.add({"t@1", part(0, rows, row_size, 1)});
      case cut::dealt_rows:
        return state.add_rows({"t@1", part(rank, rows, row_size, ranks)}, {rows, row_size, rank, ranks});
      case cut::row_blocks:
        return state.add_rows({"t@1", part(first_row, rows * (rank + 1) / ranks, row_size, 1)},
                              {rows, row_size, first_row, 1});
      case cut::ranges:
        for (std::uint64_t piece = rank; piece < 7; piece += ranks) {
          const std::uint64_t size = rows * row_size;
          state.add_part({"t@1", part(size * piece / 7, size * (piece + 1) / 7, 1, 1)}, size, size * piece / 7);
        }
    }
  }
};

void check_recut(std::uint64_t rows, std::uint64_t row_size, int savers, cut saved, int loaders, cut loaded) {
  const test::scratch_folder folder;
  with_checkpoint(savers, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t rank) {
    cut_table table;
    table.add_to(state, saved, rows, row_size, rank, static_cast<std::uint64_t>(savers));
    state.save();
  });
  with_checkpoint(loaders, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t rank) {
    cut_table table;
    table.add_to(state, loaded, rows, row_size, rank, static_cast<std::uint64_t>(loaders));
    for (auto& part : table.held) std::fill(part.begin(), part.end(), 0U);
    CHECK(state.load().has_value());
    CHECK((table.held == table.right));
  });
}

/// One number that all ranks share and one that each has, saved on two ranks.
struct two_numbers {
  std::int32_t shared;
  std::array<std::int32_t, 1> own;

  two_numbers(lockstep::checkpoint& state, std::uint64_t rank, std::int32_t value) : shared(value), own{value} {
    state.add_value("shared", shared);
    state.add_part({"own", own}, 2, rank);
  }
};

void save_two_numbers(const std::string& folder, std::int32_t value) {
  with_checkpoint(2, folder, [&](lockstep::checkpoint& state, std::uint64_t rank) {
    two_numbers numbers(state, rank, value);
    state.save();
  });
}

}  // namespace

TEST_CASE("a checkpoint restores values and per-rank state, in a smaller or a larger world") {
  const test::scratch_folder folder;
  const std::string nested = folder / "a/b/";
  with_checkpoint(2, nested, [](lockstep::checkpoint& state, std::uint64_t rank) {
    lockstep::sampler_position position{3, 1024};
    std::string generator(rank * 3, static_cast<char>(rank));
    state.add_value("position", position);
    state.add_rank_state("generator", generator);
    CHECK_FALSE(state.load().has_value());
    state.save();
  });
  for (const int ranks : {1, 2, 3}) {
    with_checkpoint(ranks, nested, [](lockstep::checkpoint& state, std::uint64_t rank) {
      lockstep::sampler_position position;
      std::string generator = "fresh";
      state.add_value("position", position);
      state.add_rank_state("generator", generator);
      CHECK(state.load().value().world_size == 2);
      CHECK(position == lockstep::sampler_position{3, 1024});
      CHECK(generator == (rank < 2 ? std::string(rank * 3, static_cast<char>(rank)) : "fresh"));
    });
  }
}

TEST_CASE("a tensor cut one way for one world size loads cut any way for another") {
  std::mt19937 random(5);
  const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 64; ++trial) {
    CAPTURE(trial);
    const std::uint64_t rows = random() % 24;
    const std::uint64_t row_size = 1 + random() % 5;
    const int savers = 1 + below(5);
    check_recut(rows, row_size, savers, static_cast<cut>(trial % 4), 1 + below(5), static_cast<cut>(trial / 4 % 4));
  }
}

TEST_CASE("parts larger than the staging buffer are dealt again, with rows across its ends") {
  check_recut(2301, 1000, 2, cut::dealt_rows, 1, cut::whole);
  check_recut(2301, 1000, 1, cut::whole, 2, cut::dealt_rows);
}

TEST_CASE("parts that overlap or leave a gap are refused at the save, and the last checkpoint stays") {
  const test::scratch_folder folder;
  save_two_numbers(folder.path(), 1);
  const std::string before = test::read_file(folder / "checkpoint.json");
  for (const std::uint64_t second_offset : {0U, 1U, 3U}) {
    with_checkpoint(2, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t rank) {
      std::vector<float> part(2);
      state.add_part({"m", part}, second_offset == 3 ? 5 : 4, rank * second_offset);
      CHECK(test::contains(test::message_of([&] { state.save(); }), "parts of \"m\" overlap or leave a gap"));
    });
  }
  CHECK(test::read_file(folder / "checkpoint.json") == before);
  CHECK(test::names_in(folder.path()) == std::set<std::string>{".lock", "checkpoint.json", "save-1"});
}

TEST_CASE("misuse of a checkpoint names the tensor") {
  const test::scratch_folder folder;
  with_checkpoint(1, folder.path(), [](lockstep::checkpoint& state, std::uint64_t) {
    std::vector<float> w(6);
    state.add({"w", w});
    const auto refuses = [](const std::function<void()>& action, const char* why) {
      CHECK_MESSAGE(test::contains(test::message_of(action), why), why);
    };
    refuses([&] { state.add({"w", w}); }, "\"w\" to the checkpoint: that name is taken");
    refuses([&] { state.add_part({"w", w}, 6, 0); }, "that name is taken");
    refuses([&] { state.add_part({"p", w}, 8, 3); }, "6 elements from 3 leave a tensor of 8");
    refuses([&] { state.add_rows({"r", w}, {9, 4, 0, 1}); }, "whole rows");
    refuses([&] { state.add_rows({"r", w}, {5, 2, 1, 2}); }, "leave a table of 5");
    state.add({"null", lockstep::host_view(static_cast<float*>(nullptr), 1)});
    refuses([&] { state.save(); }, "\"null\" has no memory");
  });
}

TEST_CASE("a checkpoint of another model changes nothing on any rank") {
  const test::scratch_folder folder;
  save_two_numbers(folder.path(), 1);
  const auto refusal_with = [&](const std::function<void(lockstep::checkpoint&)>& add_on_rank_1, const char* why) {
    with_checkpoint(2, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t rank) {
      std::int32_t shared = 0;
      state.add_value("shared", shared);
      if (rank == 1) add_on_rank_1(state);
      CHECK_MESSAGE(test::contains(test::message_of([&] { state.load(); }), why), why);
      CHECK(shared == 0);
    });
  };
  std::vector<float> floats(2);
  std::string bytes;
  refusal_with([&](auto& state) { state.add({"other", floats}); }, "has no tensor \"other\"");
  refusal_with([&](auto& state) { state.add({"own", floats}); }, "is I32 [2], and the model's is F32 [2]");
  refusal_with([&](auto& state) { state.add_rank_state("generator", bytes); }, "no per-rank state \"generator\"");
}

TEST_CASE("a damaged checkpoint is refused with the file's name, and changes nothing") {
  const test::scratch_folder folder;
  save_two_numbers(folder.path(), 1);
  with_checkpoint(2, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t rank) {
    two_numbers numbers(state, rank, 0);
    for (const char* name : {"checkpoint.json", "save-1/shared.safetensors", "save-1/rank-1.safetensors"}) {
      const std::string path = folder / name;
      const std::string good = rank == 0 ? test::read_file(path) : "";
      for (std::size_t trial = 0; trial < 24; ++trial) {
        if (rank == 0) {
          std::string bad = good;
          bad[(good.size() - 1) * trial / 20 % good.size()] ^= 1;
          test::write_file(path, trial == 21 ? "" : (trial == 22 ? good.substr(0, good.size() / 2) : bad));
        }
        CHECK(test::contains(test::message_of([&] { state.load(); }), path));
      }
      if (rank == 0) test::write_file(path, good);
    }
    if (rank == 0) std::filesystem::remove(folder / "save-1/rank-0.safetensors");
    CHECK(test::contains(test::message_of([&] { state.load(); }), "save-1/rank-0.safetensors"));
    CHECK(numbers.shared + numbers.own[0] == 0);
  });
}

TEST_CASE("a first save that failed counts as none, but a lost manifest is damage") {
  const test::scratch_folder folder;
  with_checkpoint(1, folder.path(), [&](lockstep::checkpoint& state, std::uint64_t) {
    std::array<float, 1> half{};
    state.add_part({"half", half}, 2, 0);
    CHECK(test::contains(test::message_of([&] { state.save(); }), "leave a gap"));
    std::filesystem::create_directory(folder / "save-1");
    CHECK_FALSE(state.load().has_value());
    std::filesystem::remove(folder / "checkpoint.json");
    CHECK(test::contains(test::message_of([&] { state.load(); }), "checkpoint.json is damaged: it is missing"));
    CHECK(test::contains(test::message_of([&] { state.save(); }), "checkpoint.json is damaged: it is missing"));
  });
}

TEST_CASE("a checkpoint of a later format is refused as such") {
  const test::scratch_folder folder;
  test::write_file(folder / "checkpoint.json", R"({"format": "lockstep-checkpoint", "version": 2})");
  with_checkpoint(1, folder.path(), [](lockstep::checkpoint& state, std::uint64_t) {
    CHECK(test::contains(test::message_of([&] { state.load(); }), "has format version 2"));
  });
}

TEST_CASE("a save removes earlier and unfinished saves, but nobody else's files") {
  const test::scratch_folder folder;
  save_two_numbers(folder.path(), 1);
  test::write_file(folder / "save-1/notes.txt", "mine");
  std::filesystem::create_directory(folder / "save-2");
  test::write_file(folder / "save-2/rank-5.safetensors", "left by a killed job");
  save_two_numbers(folder.path(), 2);
  CHECK(test::names_in(folder.path()) == std::set<std::string>{".lock", "checkpoint.json", "save-1", "save-3"});
  CHECK(test::names_in(folder / "save-1") == std::set<std::string>{"notes.txt"});
  with_checkpoint(2, folder.path(), [](lockstep::checkpoint& state, std::uint64_t rank) {
    two_numbers numbers(state, rank, 0);
    state.load();
    CHECK(numbers.shared + numbers.own[0] == 4);
  });
}
