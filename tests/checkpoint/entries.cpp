// What a checkpoint makes of the program's tensors.
#include <deque>
#include <numeric>
#include <optional>

#include "lockstep/data_parallel.hpp"
#include "support.hpp"

namespace checkpoint_test {

struct handle {
  floats* data;
};

}  // namespace checkpoint_test

template <>
struct lockstep::tensor_traits<checkpoint_test::handle> {
  static tensor_view view(checkpoint_test::handle& tensor) {
    return host_view(tensor.data->data(), tensor.data->size());
  }
};

namespace checkpoint_test {
namespace {

lockstep::tensor_view by_columns(floats& values) {
  return lockstep::host_view(values.data(), 6).with_shape({2, 3}, {1, 2});
}

/// A bias, and a weight of [2, 3, 5] in one of two layouts, with state whose value tells each element's logical place.
struct optimized_model {
  optimized_model(lockstep::host::communicator& world, bool sharded, bool channels_last) : permuted(channels_last) {
    lockstep::data_parallel_options options;
    options.shard_optimizer = sharded;
    options.bucket_bytes = 64;
    replica.emplace(world, list(true), options);
  }

  lockstep::parameters list(bool with_bias) {
    const auto shaped = [this](floats& values) {
      const lockstep::tensor_view flat = lockstep::host_view(values.data(), values.size());
      return permuted ? flat.with_shape({2, 3, 5}, {15, 1, 3}) : flat.with_shape({2, 3, 5});
    };
    lockstep::parameters parameters;
    parameters.add("w", shaped(w), shaped(dw));
    if (with_bias) parameters.add("b", b, db);
    return parameters;
  }

  floats right_state() const {
    floats state(replica->shard_size());
    for (const lockstep::shard& part : replica->shards()) {
      for (std::size_t i = 0; i < part.size; ++i) {
        const std::size_t at = part.offset + i;
        const std::size_t logical = permuted ? at / 15 * 15 + at % 3 * 5 + at % 15 / 3 : at;
        state[part.state_offset + i] = static_cast<float>(part.parameter.index() == 0 ? logical : 100 + at);
      }
    }
    return state;
  }

  /// As a program does that has only `add_part`.
  void add_by_hand(lockstep::checkpoint& state, floats& flat) const {
    for (const lockstep::shard& part : replica->shards()) {
      const bool is_weight = part.parameter.index() == 0;
      state.add_part({is_weight ? "m.w" : "m.b", lockstep::host_view(&flat[part.state_offset], part.size)},
                     is_weight ? w.size() : b.size(), part.offset);
    }
  }

  bool permuted;
  floats w = floats(30), dw = floats(30), b = floats(7), db = floats(7);
  std::optional<lockstep::data_parallel<lockstep::host::transport>> replica;
};

}  // namespace

TEST_CASE("a checkpoint follows tensors whose data moves, and makes empty ones fit") {
  const test::scratch_folder folder;
  for (const bool resumes : {false, true}) {
    CHECK(run(2, [&](auto& world, std::size_t rank) {
            floats w(4), part(2), momentum, by_callable, never_made;
            lockstep::checkpoint state(world, folder.path());
            state.add({"w", w});
            state.add_part({"part", part}, 4, 2 * rank);
            state.add({"momentum", momentum});
            state.add({"callable", [&]() -> floats& { return by_callable; }});
            state.add({"never", never_made});
            w = floats(4, resumes ? 0 : 3);
            part = floats(2, resumes ? 0 : static_cast<float>(rank + 1));
            if (resumes) {
              state.load();
            } else {
              momentum.assign(5, 7);
              by_callable.assign(2, 9);
              state.save();
            }
            CHECK(w == floats(4, 3));
            CHECK(part == floats(2, static_cast<float>(rank + 1)));
            CHECK(momentum == floats(5, 7));
            CHECK(by_callable == floats(2, 9));
            CHECK(never_made.empty());
          }) == "");
  }
}

TEST_CASE("a part that changes its size, a tensor that was moved away and a callable's copy are refused by name") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    floats part(2), w(2);
    lockstep::checkpoint state(world, folder.path());
    state.add_part({"part", part}, 4, 2 * rank);
    state.add({"w", w});
    part.resize(2 + rank);
    check_throws([&] { state.save(); }, "rank 1: the checkpoint's entry \"part\": this part was added with 2 elements");
    part.resize(2);
    floats other;
    other.swap(w);
    check_throws([&] { state.save(); }, "\"w\": it had elements when it was added");
    other.swap(w);
    state.add({"copy", [&] { return w; }});
    check_throws([&] { state.save(); }, "\"copy\": its callable returns a copy");
  });
}

TEST_CASE("a variable that stands for one tensor after another keeps the views that it had, and is named") {
  const test::scratch_folder folder;
  const std::string warnings = run(1, [&](auto& world, std::size_t) {
    std::vector<floats> layers{{1}, {2}, {3, 4}};
    lockstep::checkpoint state(world, folder.path());
    {
      handle each{};
      for (std::size_t i = 0; i < layers.size(); ++i) {
        each.data = &layers[i];
        state.add({std::to_string(i), each});
      }
    }
    state.save();
    for (floats& layer : layers) layer.front() = 0;
    state.load();
    CHECK(layers == std::vector<floats>{{1}, {2}, {3, 4}});
  });
  check_warns_once(warnings, "got \"0\", \"1\", \"2\" through one variable");
}

TEST_CASE("a handle that views other memory than at add is followed, and named once unless it is behind a callable") {
  for (const bool by_callable : {false, true}) {
    const test::scratch_folder folder;
    const std::string warnings = run(1, [&](auto& world, std::size_t) {
      floats first(3, 1), second(3, 2);
      handle w{&first};
      lockstep::checkpoint state(world, folder.path());
      by_callable ? state.add({"w", [&] { return w; }}) : state.add({"w", w});
      state.save();
      w = {&second};
      state.save();
      state.save();
    });
    CHECK(test::occurrences(warnings, "other memory behind the handle of \"w\"") == (by_callable ? 0 : 1));
    check_loads(folder.path(), 2);
  }
}

TEST_CASE("entries that overlap load if the save agrees with itself, and are named if not") {
  const test::scratch_folder folder;
  const auto use = [&](std::size_t second_at, const std::function<void(lockstep::checkpoint&, floats&)>& action) {
    return run(1, [&](auto& world, std::size_t) {
      floats memory{1, 2, 3, 4};
      lockstep::checkpoint state(world, folder.path());
      state.add({"a", lockstep::host_view(memory.data(), 2)});
      state.add({"b", lockstep::host_view(&memory[second_at], 2)});
      action(state, memory);
    });
  };
  for (const std::size_t second_at : {0U, 1U, 2U}) {
    CHECK(use(second_at, [](auto& state, floats& memory) {
            state.save();
            memory[1] = 0;
            state.load();
            CHECK(memory == floats{1, 2, 3, 4});
          }) == "");
  }
  use(1, [](auto& state, floats&) { check_throws([&] { state.load(); }, "has loaded another entry over \"a\""); });
  check_warns_once(use(0, [](auto& state, floats&) { state.load(); }), "\"a\" into a tensor that has another name");
}

TEST_CASE("an entry that is added after the load is named, and its old values stay") {
  const test::scratch_folder folder;
  const auto train = [&](bool loads_again) {
    return run(2, [&](auto& world, std::size_t) {
      floats w{0}, m{0};
      lockstep::checkpoint state(world, folder.path());
      state.add({"w", w});
      state.load();
      state.add({"m", m});
      if (loads_again) state.load();
      CHECK(m[0] == (loads_again ? 2 : 0));
      for (int step = 0; step < 2; ++step) {
        ++m[0];
        state.save();
      }
    });
  };
  CHECK(train(false) == "");
  check_warns_once(train(false), "holds \"m\", added only after load()");
  CHECK(saves_in(folder.path()) == names{"save-2", "save-4"});
  CHECK(train(true) == "");
}

TEST_CASE("a save that leaves out what the loaded one held says so") {
  const test::scratch_folder folder;
  save_each(folder.path(), {1});
  const std::string warnings = run(2, [&](auto& world, std::size_t) {
    lockstep::checkpoint state(world, folder.path());
    state.load();
    state.save();
    state.save();
  });
  check_warns_once(warnings, "held \"w\", which this program has not added");
}

TEST_CASE("state that differs between ranks is named once, and rank 0's is saved") {
  const test::scratch_folder folder;
  const std::string warnings = run(3, [&](auto& world, std::size_t rank) {
    floats same(100, 1), differs(100, 1), only_last(1);
    floats turned = rank == 0 ? floats{0, 1, 2, 3, 4, 5} : floats{0, 3, 1, 4, 2, 5};
    differs.back() = rank == 2 ? 5 : 1;
    lockstep::checkpoint state(world, folder.path());
    state.add({"same", same});
    state.add({"differs", differs});
    state.add({"turned", rank == 0 ? lockstep::host_view(turned.data(), 6).with_shape({2, 3}) : by_columns(turned)});
    if (rank == 2) state.add({"only", only_last});
    state.make_optional("only");
    state.save();
    state.save_async();
    state.load();
    CHECK(differs == floats(100, 1));
  });
  check_warns_once(warnings, "only rank 0's \"differs\", \"only\", which rank 2 added with other contents");
}

TEST_CASE("parts that are the whole on every rank are saved once, if they are the same") {
  const test::scratch_folder folder;
  CHECK(run(3, [&](auto& world, std::size_t rank) {
          optimized_model model(world, false, false);
          floats flat = model.right_state();
          lockstep::checkpoint state(world, folder.path());
          model.add_by_hand(state, flat);
          state.prepare();
          state.save();
          flat.assign(flat.size(), static_cast<float>(rank));
          check_throws([&] { state.save(); }, "parts of \"m.w\" overlap");
          state.load();
          CHECK(flat == model.right_state());
        }) == "");
}

TEST_CASE("flat parts and a permuted tensor meet in the order of memory, both ways") {
  const test::scratch_folder folder;
  for (const bool saves_parts : {true, false}) {
    const std::string warnings = run(2, [&](auto& world, std::size_t rank) {
      const floats right{0, 1, 2, 3, 4, 5};
      const floats right_part = rank == 0 ? floats{0, 1, 2} : floats{3, 4, 5};
      floats whole = saves_parts ? floats(6) : right;
      floats part = saves_parts ? right_part : floats(3);
      lockstep::checkpoint of_whole(world, folder.path());
      lockstep::checkpoint of_parts(world, folder.path());
      of_whole.add({"m", by_columns(whole)});
      of_parts.add_part({"m", part}, 6, 3 * rank);
      (saves_parts ? of_parts : of_whole).save();
      (saves_parts ? of_whole : of_parts).load();
      CHECK(whole == right);
      CHECK(part == right_part);
    });
    check_warns_once(warnings, "loads \"m\" between flat parts and a layout that is not row-major");
  }
}

TEST_CASE("rows, and parts that have a shape, stay row-major beside a permuted tensor") {
  const test::scratch_folder folder;
  CHECK(run(1, [&](auto& world, std::size_t) {
          floats columns{0, 3, 1, 4, 2, 5}, rows(6), back(6);
          lockstep::checkpoint as_part(world, folder.path()), as_whole(world, folder.path()),
              as_rows(world, folder.path());
          as_part.add_part({"m", by_columns(columns)}, 6, 0);
          as_whole.add({"m", by_columns(back)});
          as_rows.add_rows({"m", rows}, {2, 3, 0, 1});
          back = columns;
          as_whole.save();
          as_rows.load();
          CHECK(rows == floats{0, 1, 2, 3, 4, 5});
          as_part.save();
          back.assign(6, 0);
          as_whole.load();
          CHECK(back == columns);
        }) == "");
}

TEST_CASE("optimizer state resumes sharded or not, on any number of ranks, in any layout") {
  for (unsigned way = 0; way < 16; ++way) {
    CAPTURE(way);
    const test::scratch_folder folder;
    for (const bool resumes : {false, true}) {
      const unsigned bits = resumes ? way / 4 : way % 4;
      CHECK(run(resumes ? 3 : 2, [&](auto& world, std::size_t) {
              optimized_model model(world, bits % 2 != 0, bits / 2 != 0);
              floats flat = resumes ? floats() : model.right_state();
              lockstep::checkpoint state(world, folder.path());
              state.add_optimizer_state(*model.replica, {"m", flat});
              if (!resumes) return state.save_async();
              state.load();
              CHECK(flat == model.right_state());
            }) == "");
    }
  }
}

TEST_CASE("optimizer state that was saved shard by shard loads with one call") {
  for (const bool resumes_sharded : {false, true}) {
    const test::scratch_folder folder;
    for (const bool resumes : {false, true}) {
      run(2, [&](auto& world, std::size_t) {
        optimized_model model(world, !resumes || resumes_sharded, true);
        floats flat = resumes ? floats(model.replica->shard_size()) : model.right_state();
        lockstep::checkpoint state(world, folder.path());
        resumes ? state.add_optimizer_state(*model.replica, {"m", flat}) : model.add_by_hand(state, flat);
        if (!resumes) return state.save();
        state.load();
        CHECK(flat == model.right_state());
      });
    }
  }
}

TEST_CASE("optimizer state may be unmade, follows a rebind, and must have the replica's size") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t) {
    optimized_model model(world, true, false);
    floats flat;
    lockstep::checkpoint state(world, folder.path());
    state.add_optimizer_state(*model.replica, {"m", flat});
    state.save();
    CHECK(state.load().has_value());
    CHECK(flat.empty());
    flat = model.right_state();
    model.replica->rebind(model.list(false));
    check_throws([&] { state.save(); }, "but shard_size() is 15");
    flat = model.right_state();
    state.save();
    flat.assign(15, 0);
    state.load();
    CHECK(flat == model.right_state());
    model.replica.reset();
    check_throws([&] { state.save(); }, "\"m\": its data_parallel has been destroyed");
  });
}

TEST_CASE("optimizer state that is saved after a rebind with no load is named, and the save before it stays") {
  for (const bool loads : {true, false}) {
    const test::scratch_folder folder;
    const std::string warnings = run(2, [&](auto& world, std::size_t) {
      floats a(2), b(2), da(2), db(2), flat{1, 1, 2, 2};
      const auto list = [&](bool is_reversed) {
        lockstep::parameters parameters;
        if (is_reversed) parameters.add("b", b, db);
        parameters.add("a", a, da);
        if (!is_reversed) parameters.add("b", b, db);
        return parameters;
      };
      lockstep::data_parallel replica(world, list(false));
      lockstep::checkpoint state(world, folder.path());
      state.add_optimizer_state(replica, {"m", flat});
      state.save();
      replica.rebind(list(true));
      if (loads) state.load();
      CHECK(flat[0] == (loads ? 2 : 1));
      state.save();
    });
    CHECK(test::occurrences(warnings, "saves \"m\" for shards that `rebind` has changed") == (loads ? 0 : 1));
    CHECK(saves_in(folder.path()).size() == (loads ? 1 : 2));
  }
}

TEST_CASE("two objects that share a folder, and a folder that moves with the directory, are named") {
  const test::scratch_folder folder;
  const std::filesystem::path before = std::filesystem::current_path();
  floats w(1);
  const auto save_as = [&](const char* name, lockstep::checkpoint state) {
    state.add({name, w});
    state.save();
    return state;
  };
  check_warns_once(run(1,
                       [&](auto& world, std::size_t) {
                         save_as("model", {world, folder / "run"});
                         save_as("optimizer", {world, folder / "run"});
                       }),
                   "held \"model\"");
  check_warns_once(run(1,
                       [&](auto& world, std::size_t) {
                         std::filesystem::current_path(folder.path());
                         lockstep::checkpoint state = save_as("w", {world, "relative"});
                         std::filesystem::current_path(folder / "run");
                         state.save();
                         std::filesystem::current_path(before);
                       }),
                   "give an absolute path");
}

TEST_CASE("optional entries stay as they are if the checkpoint lacks them") {
  const test::scratch_folder folder;
  save_each(folder.path(), {4});
  run(2, [&](auto& world, std::size_t rank) {
    floats w(3), average{8}, part{9};
    std::string generator = "fresh";
    lockstep::checkpoint state(world, folder.path());
    state.add({"w", w});
    state.add({"average", average});
    state.add_part({"part", part}, 2, rank);
    state.add_rank_state("generator", generator);
    check_throws([&] { state.load(); }, "call make_optional");
    CHECK_FALSE(state.was_loaded("w"));
    for (const char* name : {"w", "average", "part", "generator"}) state.make_optional(name);
    state.load();
    CHECK((w[2] == 4 && average[0] == 8 && part[0] == 9 && generator == "fresh"));
    for (const std::string name : {"w", "average", "part", "generator"}) CHECK(state.was_loaded(name) == (name == "w"));
    state.save();
    state.load();
    for (const char* name : {"w", "average", "part", "generator"}) CHECK(state.was_loaded(name));
  });
}

TEST_CASE("a checkpoint lists what it holds") {
  const test::scratch_folder folder;
  run(2, [&](auto& world, std::size_t rank) {
    std::vector<std::int64_t> rows(4);
    std::string generator;
    lockstep::checkpoint state(world, folder.path());
    state.add_rows({"table", rows}, {2, 4, rank, 2});
    state.add_rank_state("generator", generator);
    CHECK_FALSE(state.contents().has_value());
    state.save();
  });
  run(3, [&](auto& world, std::size_t) {
    const lockstep::checkpoint_contents held = lockstep::checkpoint(world, folder.path()).contents().value();
    CHECK(held.world_size == 2);
    CHECK(held.rank_state == std::vector<std::string>{"generator"});
    REQUIRE(held.tensors.size() == 1);
    CHECK(held.tensors[0].name + " " + held.tensors[0].type == "table I64");
    CHECK(held.tensors[0].shape == std::vector<std::uint64_t>{2, 4});
  });
}

}  // namespace checkpoint_test
