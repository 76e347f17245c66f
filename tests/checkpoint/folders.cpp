// Which saves stay in a folder, who may write there, and saving in the background.
#include <cmath>
#include <filesystem>
#include <limits>
#include <memory>
#include <thread>

#include "lockstep/detail/checkpoint/saved_state.hpp"
#include "support.hpp"
#include "support/internals.hpp"

namespace checkpoint_test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

void flip_last_byte(const std::string& path) {
  std::string bytes = test::read_file(path);
  bytes.back() ^= 1;
  test::write_file(path, bytes);
}

}  // namespace

TEST_CASE("a folder keeps the last N saves") {
  const test::scratch_folder folder;
  save_each(folder.path(), {1});
  save_each(folder.path(), {2, 3}, {3});
  CHECK(saves_in(folder.path()) == names{"save-1", "save-2", "save-3"});
  save_each(folder.path(), {4}, {3});
  CHECK(saves_in(folder.path()) == names{"save-2", "save-3", "save-4"});
  CHECK(check_loads(folder.path(), 4) == "");
  save_each(folder.path(), {5});
  CHECK(saves_in(folder.path()) == names{"save-5"});
  run(1, [&](auto& world, std::size_t) {
    check_throws([&] { lockstep::checkpoint(world, folder.path(), {0}); }, "must keep at least 1");
  });
}

TEST_CASE("a load falls back aloud on any damage, and the next save keeps the sound one") {
  for (const std::string file : {"save-2/shared.safetensors", "save-2/rank-1.safetensors", "checkpoint.json"}) {
    for (const bool removes : {false, true}) {
      CAPTURE(file);
      const test::scratch_folder folder;
      save_each(folder.path(), {1});
      save_each(folder.path(), {2}, {2});
      removes ? void(std::filesystem::remove(folder / file)) : flip_last_byte(folder / file);
      const int sound = file == "checkpoint.json" ? 2 : 1;
      const std::string warnings = run(2, [&](auto& world, std::size_t) {
        floats w(3);
        lockstep::checkpoint state(world, folder.path(), {2});
        state.add({"w", w});
        state.prepare();
        state.load();
        CHECK(w[2] == static_cast<float>(sound));
        state.save();
      });
      check_warns_once(warnings, file + " is damaged");
      check_says(warnings, "falling back to save-" + std::to_string(sound));
      CHECK(saves_in(folder.path()) == names{"save-" + std::to_string(sound), "save-3"});
    }
  }
}

TEST_CASE("a load does not fall back from a save that does not fit, and names the newest if none is sound") {
  const test::scratch_folder folder;
  save_each(folder.path(), {1}, {2});
  run(1, [&](auto& world, std::size_t) {
    floats w(4);
    lockstep::checkpoint state(world, folder.path(), {2});
    state.add({"w", w});
    state.save();
    w.resize(3);
    check_throws([&] { state.load(); }, "does not fit this model");
    flip_last_byte(folder / "save-1/shared.safetensors");
    flip_last_byte(folder / "save-2/shared.safetensors");
    check_throws([&] { state.load(); }, "save-2/shared.safetensors is damaged: its checksum is wrong, and no older");
  });
}

TEST_CASE("a manifest that is too deep or too long is refused unread, with the limit") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    lockstep::checkpoint state(world, folder.path());
    if (rank == 0) test::write_file(folder / "checkpoint.json", std::string(200'000, '[') + std::string(200'000, ']'));
    check_throws([&] { state.load(); }, "checkpoint.json is too large, or damaged: its JSON is nested deeper than");
    if (rank == 0) std::filesystem::resize_file(folder / "checkpoint.json", std::uintmax_t{3} << 30U);
    check_throws([&] { state.load(); }, "longer than the limit of 64000000 bytes");
  });
}

TEST_CASE("non-finite state is named, and the last finite save stays beside it") {
  const test::scratch_folder folder;
  check_warns_once(save_each(folder.path(), {1, 2, std::nanf(""), -infinity, infinity}),
                   "NaN or infinity in \"w\"; save-2, from before that, stays");
  CHECK(saves_in(folder.path()) == names{"save-2", "save-5"});
  check_warns_once(check_loads(folder.path(), infinity), "has loaded NaN or infinity into \"w\"");
  check_warns_once(check_loads(folder.path(), 2, {1, true}), "falling back to save-2");
  save_each(folder.path(), {6});
  CHECK(saves_in(folder.path()) == names{"save-6"});
}

TEST_CASE("a mask that is always infinite takes no more room, and does not hide a divergence") {
  const test::scratch_folder folder;
  run(1, [&](auto& world, std::size_t) {
    floats mask{0, -infinity}, w{1};
    lockstep::checkpoint state(world, folder.path());
    state.add({"mask", mask});
    state.add({"w", w});
    state.save();
    state.save();
    CHECK(saves_in(folder.path()) == names{"save-2"});
    w[0] = std::nanf("");
    state.save();
    state.save();
    CHECK(saves_in(folder.path()) == names{"save-2", "save-4"});
  });
}

TEST_CASE("each tensor's last finite save stays, whenever another became infinite") {
  const test::scratch_folder folder;
  run(1, [&](auto& world, std::size_t) {
    floats limit{1}, w{1};
    lockstep::checkpoint state(world, folder.path());
    state.add({"limit", limit});
    state.add({"w", w});
    for (int save = 1; save <= 7; ++save) {
      if (save == 2) limit[0] = infinity;
      if (save == 6) w[0] = std::nanf("");
      state.save();
    }
  });
  CHECK(saves_in(folder.path()) == names{"save-1", "save-5", "save-7"});
}

TEST_CASE("a folder that a rank could not see at one save is tried again at the next") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    std::string own = "state";
    lockstep::checkpoint state(world, folder / (rank == 0 ? "disk" : "mount"));
    state.add_rank_state("own", own);
    check_throws([&] { state.save(); }, "of which each rank has its own");
    if (rank == 1) std::filesystem::create_symlink(folder / "disk", folder / "mount");
    state.save();
  });
  CHECK(saves_in(folder / "disk").size() == 1);
}

TEST_CASE("require_finite fails a save of NaN in any float type, at any place and on any rank") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    using lockstep::dtype;
    for (const dtype type : {dtype::f64, dtype::f32, dtype::f16, dtype::bf16, dtype::i32}) {
      const std::size_t width = lockstep::size_of(type);
      std::vector<std::uint8_t> bytes(19 * width, 0x7b);  // Large, and finite in every type.
      lockstep::checkpoint state(world, folder.path(), {1, true});
      state.add_part({"m", lockstep::host_view(bytes.data(), 19, type)}, 38, 19 * rank);
      state.save();
      for (const std::size_t place : {0U, 5U, 18U}) {
        if (rank == 1) std::fill_n(&bytes[place * width], width, 0xff);
        const std::string message = test::message_of([&] { state.save(); });
        CHECK(test::contains(message, "NaN or infinity is in \"m\"") == (type != dtype::i32));
        if (type != dtype::i32) state.load();
        if (type != dtype::i32) CHECK(bytes[place * width] == 0x7b);
      }
    }
  });
}

TEST_CASE("a second job may load from a folder but not save to it, until the first has ended") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    floats w(3, 1);
    {
      lockstep::checkpoint first(world, folder.path());
      first.add({"w", w});
      first.save();
    }
    lockstep::checkpoint(world, folder.path() + "/.").prepare();
    lockstep::checkpoint(world.split(0, -static_cast<int>(rank)), folder.path()).prepare();
    if (rank != 0) return;
    std::thread([&] {
      check_throws([&] { save_each(folder.path(), {2}); }, "another job (process " + std::to_string(::getpid()));
      check_loads(folder.path(), 1);
    }).join();
  });
  save_each(folder.path(), {3});
  check_loads(folder.path(), 3);
}

TEST_CASE("a job that saves after another has moved on is told, and the other's save stays") {
  const test::scratch_folder folder;
  const std::string warnings = run(1, [&](auto& world, std::size_t) {
    lockstep::checkpoint state(world, folder.path());
    state.load();
    std::thread([&] { save_each(folder.path(), {1}); }).join();
    state.save();
  });
  check_warns_once(warnings, "another job has saved");
  CHECK(saves_in(folder.path()) == names{"save-1", "save-2"});
}

TEST_CASE("a job may save to more folders than it keeps locks") {
  const test::scratch_folder folder;
  run(1, [&](auto& world, std::size_t) {
    const std::size_t before = test::names_in("/proc/self/fd").size();
    for (int epoch = 0; epoch < 50; ++epoch) lockstep::checkpoint(world, folder / std::to_string(epoch)).prepare();
    CHECK(test::names_in("/proc/self/fd").size() <= before + 32);
  });
}

TEST_CASE("prepare removes what killed saves have left, and names a folder that cannot take a save") {
  const test::scratch_folder folder;
  save_each(folder.path(), {1});
  std::filesystem::copy(folder / "save-1", folder / "save-2");
  test::write_file(folder / ".partial-7", "left");
  run(2, [&](auto& world, std::size_t) {
    lockstep::checkpoint(world, folder.path()).prepare();
    CHECK(saves_in(folder.path()) == names{"save-1"});
    check_throws([&] { lockstep::checkpoint(world, folder / "checkpoint.json").prepare(); }, "Not a directory");
    lockstep::checkpoint huge(world, folder.path());
    float never_read = 0;
    huge.add({"w", lockstep::host_view(&never_read, std::size_t{1} << 58U)});
    check_throws([&] { huge.prepare(); }, "make room, or choose another folder");
  });
}

TEST_CASE("ranks with folders of their own save and resume replicated state, in any order") {
  const test::scratch_folder folder;
  const auto train = [&](std::size_t shift, float resumed) {
    return run(3, [&](auto& world, std::size_t rank) {
      floats w, large(1'100'000);
      lockstep::checkpoint state(world, folder / std::to_string((rank + shift) % 3 / 2));
      state.add({"w", w});
      state.add({"large", large});
      state.prepare();
      if (!state.load()) w.assign(2, 0);
      CHECK(w == floats(2, resumed));
      CHECK(large.back() == resumed);
      w.assign(2, large.back() = resumed + 1);
      state.save_async();
    });
  };
  CHECK(train(0, 0) == "");
  CHECK(train(0, 1) == "");
  check_warns_once(train(2, 2), "rank 1 has a newer checkpoint");
  check_warns_once(train(0, 3), "rank 2 has a newer checkpoint");
}

TEST_CASE("state of each rank's own needs one folder to be saved, but not to be loaded") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    const floats right{static_cast<float>(rank), static_cast<float>(rank + 2)};
    floats rows = right;
    std::string generator(rank + 1, 'x');
    lockstep::checkpoint apart(world, folder / std::to_string(rank));
    lockstep::checkpoint together(world, folder / "0");
    for (lockstep::checkpoint* state : {&apart, &together}) {
      state->add_rows({"rows", rows}, {4, 1, rank, 2});
      state->add_rank_state("generator", generator);
    }
    check_throws([&] { apart.prepare(); }, "rank 1: cannot save \"rows\", of which each rank has its own: its folder");
    check_throws([&] { apart.save(); }, "is not the one that rank 0 sees");
    together.save();
    rows.assign(2, 9);
    generator.clear();
    apart.load();
    CHECK(rows == right);
    CHECK(generator.size() == rank + 1);
  });
}

TEST_CASE("a rank that has the files sends each other rank its own state, and a copy needs no such help") {
  const test::scratch_folder folder;
  const auto with_state = [&](int ranks, const std::string& homes, bool saves) {
    std::vector<std::uint64_t> collectives(homes.size());
    run(ranks, [&](auto& world, std::size_t rank) {
      const std::string right(rank * 3, static_cast<char>('a' + rank));
      std::string generator = saves ? right : "old";
      lockstep::checkpoint state(world, folder / homes.substr(rank, 1));
      state.add_rank_state("generator", generator);
      if (saves) return state.save();
      state.load();
      CHECK(generator == (rank < 5 ? right : "old"));
      collectives[rank] = test::log_of(world).collectives();
    });
    return collectives[0];
  };
  with_state(5, "aaaaa", true);
  std::filesystem::copy(folder / "a", folder / "b", std::filesystem::copy_options::recursive);
  const std::uint64_t relayed = with_state(2, "xa", false);
  CHECK(with_state(6, "xxxabx", false) == relayed);
  CHECK(with_state(3, "xab", false) == relayed);
  CHECK(with_state(3, "bab", false) < relayed);
}

TEST_CASE("a rank reads its part without opening the files of ranks that are far from it") {
  const test::scratch_folder folder;
  run(8, [&](auto& world, std::size_t rank) {
    floats part{static_cast<float>(rank)};
    lockstep::checkpoint state(world, folder.path());
    state.add_part({"w", part}, 8, rank);
    state.save();
  });
  const auto saved = lockstep::detail::manifest::read(folder / "checkpoint.json");
  for (const std::size_t rank : {0U, 1U, 2U, 6U, 7U}) std::filesystem::remove(saved.file_path(folder.path(), rank + 1));
  floats part(2);
  lockstep::detail::saved_state(saved, folder.path(), 2, 4)
      .read("w", lockstep::detail::part_layout::range(4, 2), reinterpret_cast<std::byte*>(part.data()), 0, 2);
  CHECK(part == floats{4, 5});
}

TEST_CASE("a save in the background holds the state of its call, and commits by itself") {
  const test::scratch_folder folder;
  run(3, [&](auto& world, std::size_t rank) {
    floats w(1000, 1), part(1000, 1);
    std::string generator = "one";
    lockstep::checkpoint state(world, folder.path());
    state.add({"w", w});
    state.add_part({"part", part}, 3000, 1000 * rank);
    state.add_rank_state("generator", generator);
    state.save_async();
    w = part = floats(1000, 2);
    generator = "two";
    while (world.min(test::contains(test::read_file(folder / "checkpoint.json"), "\"save\": 1") ? 1 : 0) == 0) {
      std::this_thread::yield();
    }
    state.load();
    CHECK((w == floats(1000, 1) && part == w && generator == "one"));
  });
}

TEST_CASE("another object waits for a save in the background to the same folder") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t) {
    floats w(3), back(3);
    lockstep::checkpoint writer(world, folder.path()), reader(world, folder.path() + "/");
    writer.add({"w", w});
    reader.add({"w", back});
    for (w[0] = 1; w[0] < 5; ++w[0]) {
      writer.save_async();
      reader.load();
      CHECK(back == w);
    }
  });
}

TEST_CASE("a save that fails in the background throws on every rank at the next call, or else fails the job") {
  const test::scratch_folder folder;
  save_each(folder.path(), {1});
  const auto diverge = [&](auto& world, std::size_t) {
    floats w(3, infinity);
    lockstep::checkpoint state(world, folder.path(), {1, true});
    state.add({"w", w});
    state.save_async();
    check_throws([&] { state.wait(); }, "training has diverged");
    state.wait();
    state.save_async();
    check_throws([&] { state.save_async(); }, "training has diverged");
    world.barrier();
    state.save_async();
  };
  for (const int ranks : {1, 2}) check_throws([&] { run(ranks, diverge); }, "the last save in the background failed");
  check_loads(folder.path(), 1);
  CHECK(saves_in(folder.path()) == names{"save-1"});
}

TEST_CASE("an exception does not lose the save in the background, and a failed job does not wait for it") {
  const test::scratch_folder folder;
  const auto stop = [&](bool fails_first, float value) {
    run(2, [&](auto& world, std::size_t rank) {
      floats w(3, value);
      lockstep::checkpoint state(world, folder.path());
      state.add({"w", w});
      state.save_async();
      if (rank == 1 && fails_first) world.job().fail(std::runtime_error("given up"));
      if (rank == 1) throw std::runtime_error("given up");
    });
  };
  check_throws([&] { stop(false, 7); }, "given up");
  check_loads(folder.path(), 7);
  check_throws([&] { stop(true, 7); }, "given up");
  check_loads(folder.path(), 7);
}

}  // namespace checkpoint_test
