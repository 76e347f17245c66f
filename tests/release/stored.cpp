// The stored formats. The release wrote stored/checkpoint, stored/weights.safetensors and stored/orders.txt, when this
// suite was compiled against its headers and run as
//
//     RELEASE_RECORD=tests/release/stored release_tests --test-case='today*'
//
// It also gave the literals below. programs.sh says how it wrote the trainers' files.
#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "any_transport.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/lockstep.hpp"
#include "support.hpp"

namespace release {
namespace {

std::string stored(const std::string& name) { return RELEASE_STORED "/" + name; }

std::string contents_of(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  REQUIRE_MESSAGE(file.is_open(), path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

/// Whole tensors of every dtype and layout. When `filled`, they hold what the stored files do, and otherwise zeros.
struct whole_tensors {
  explicit whole_tensors(bool filled) {
    if (!filled) return;
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::uint8_t>(37 * i + 11);
    matrix = {1, 2, 3, 4, 5, 6};
    by_columns = {10, 13, 11, 14, 12, 15};
  }

  std::vector<lockstep::named_view> views() {
    using lockstep::dtype;
    const std::array<std::pair<const char*, dtype>, 12> types{{{"f64", dtype::f64},
                                                               {"f32", dtype::f32},
                                                               {"f16", dtype::f16},
                                                               {"bf16", dtype::bf16},
                                                               {"i8", dtype::i8},
                                                               {"u8", dtype::u8},
                                                               {"i16", dtype::i16},
                                                               {"u16", dtype::u16},
                                                               {"i32", dtype::i32},
                                                               {"u32", dtype::u32},
                                                               {"i64", dtype::i64},
                                                               {"u64", dtype::u64}}};
    std::vector<lockstep::named_view> named{
        {"matrix", lockstep::host_view(matrix.data(), 6).with_shape({2, 3})},
        {"by_columns", lockstep::host_view(by_columns.data(), 6).with_shape({2, 3}, {1, 2})},
        {"empty", lockstep::host_view(matrix.data(), 0)}};
    for (std::size_t i = 0; i < types.size(); ++i) {
      const auto& [name, type] = types[i];
      named.emplace_back(name, lockstep::host_view(&bytes[16 * i], 16 / lockstep::size_of(type), type));
    }
    return named;
  }

  void check() const {
    const whole_tensors expected(true);
    CHECK(bytes == expected.bytes);
    CHECK(matrix == expected.matrix);
    CHECK(by_columns == expected.by_columns);
  }

  alignas(8) std::array<std::uint8_t, 192> bytes{};
  std::array<float, 6> matrix{};
  std::array<float, 6> by_columns{};
};

/// One rank's share of every kind of entry. Element i of each sharded tensor is 100, 200, 300 or 400, plus i.
struct training_state {
  training_state(const place& here, bool filled)
      : whole(filled),
        // Unequal, and rank 0's is empty on three ranks.
        first(11 * here.rank * here.rank * here.rank / (here.size * here.size * here.size)),
        uneven(counting(
            11 * (here.rank + 1) * (here.rank + 1) * (here.rank + 1) / (here.size * here.size * here.size) - first,
            100 + static_cast<float>(first))),
        first_row(7 * here.rank / here.size),
        block(counting(2 * (7 * (here.rank + 1) / here.size - first_row), 300 + 2 * static_cast<float>(first_row))) {
    if (here.rank + 1 == here.size) lone = counting(4, 200);
    for (std::size_t row = here.rank; row < 7; row += here.size) {
      dealt.push_back(400 + 2 * static_cast<float>(row));
      dealt.push_back(dealt.back() + 1);
    }
    if (filled) {
      steps = 0x0102030405060708;
      rate = 0.375;
      position = {3, 1234567890123};
      scaler = {1024, 77};
      generator = std::string("own\0\xff", 5) + std::string(here.rank, 'x');
    } else {
      for (floats* part : {&uneven, &lone, &block, &dealt}) part->assign(part->size(), 0);
    }
  }

  void add_to(lockstep::checkpoint& state, const place& here) {
    for (const lockstep::named_view& each : whole.views()) state.add(each);
    state.add_value("steps", steps);
    state.add_value("rate", rate);
    state.add_value("position", position);
    state.add_value("scaler", scaler);
    state.add_part({"uneven", uneven}, 11, first);
    if (!lone.empty()) {
      state.add_part({"lone", lockstep::host_view(&lone[1], 3)}, 4, 1);
      state.add_part({"lone", lockstep::host_view(lone.data(), 1)}, 4, 0);
    }
    lockstep::row_layout layout;
    layout.rows = 7;
    layout.row_size = 2;
    layout.first = first_row;
    layout.step = 1;
    state.add_rows({"block", block}, layout);
    state.add_rows({"dealt", dealt}, {7, 2, here.rank, here.size});
    state.add_rank_state("generator", generator);
  }

  whole_tensors whole;
  std::uint64_t steps = 0;
  double rate = 0;
  lockstep::sampler_position position;
  lockstep::loss_scaler_state scaler;
  std::size_t first;
  floats uneven;
  floats lone;
  std::size_t first_row;
  floats block;
  floats dealt;
  std::string generator = "untouched";
};

std::map<std::string, std::string> weights_metadata() { return {{"format", "pt"}, {"note", "a \"quote\", \xc3\xa9"}}; }

struct bare_world {
  int rank() const { return own; }
  int size() const { return all; }
  int own;
  int all;
};

/// A line for each epoch and place in a world. A step is written as
/// `global batch / offset: own samples / padding > next epoch.samples consumed`.
template <class Make>
void write_orders(std::ostream& out, const std::string& title, const Make& make) {
  using sampler_type = decltype(make(bare_world{}));
  const auto write = [&](bare_world world, std::uint64_t epoch, bool resumed) {
    const sampler_type sampler = make(world);
    const lockstep::sampler_position second = (*sampler.epoch(epoch).begin()).next_position();
    out << title << ", rank " << world.own << " of " << world.all << ", epoch " << epoch << (resumed ? " resumed" : "");
    for (const typename sampler_type::batch& batch : sampler.epoch(epoch, resumed ? second.samples_consumed : 0)) {
      out << " |";
      for (std::size_t i = 0; i < batch.global_size(); ++i) out << ' ' << batch.global(i);
      out << " / " << batch.offset() << ':';
      for (const std::uint64_t index : batch) out << ' ' << index;
      out << " / " << batch.padding() << " > " << batch.next_position().epoch << '.'
          << batch.next_position().samples_consumed;
      CHECK(batch.empty() == (batch.size() == 0));
      if (!batch.empty()) CHECK(batch[0] == *batch.begin());
    }
    out << '\n';
  };
  write({0, 1}, 0, false);
  write({1, 2}, 1, false);
  write({0, 3}, 7, true);
  write({2, 3}, 7, true);
}

std::string all_orders() {
  std::ostringstream out;
  const std::vector<std::uint32_t> lengths{5, 1, 9, 3, 3, 12, 7, 2, 8, 4, 6, 11, 1, 10};
  const std::vector<double> weights{1, 0, 2.5, 0.125, 7, 3};
  const std::uint64_t large_seed = 0xfedcba9876543210;
  const std::map<std::string, lockstep::sampler_options> choices{{"default", {}},
                                                                 {"seed", {large_seed, true, false, false}},
                                                                 {"in order", {0, false, false, false}},
                                                                 {"drop", {1, true, true, false}},
                                                                 {"pad", {2, true, false, true}}};
  for (const auto& choice : choices) {
    const lockstep::sampler_options& options = choice.second;
    write_orders(out, "batch " + choice.first,
                 [&](bare_world w) { return lockstep::batch_sampler(w, 11, 4, options); });
    if (options.shuffle) {
      write_orders(out, "weighted " + choice.first,
                   [&](bare_world w) { return lockstep::weighted_sampler(w, weights, 10, 4, options); });
    }
    if (!options.pad) {
      write_orders(out, "grouped " + choice.first,
                   [&](bare_world w) { return lockstep::length_grouped_sampler(w, lengths, 4, options, 2); });
    }
  }
  write_orders(out, "grouped by 50", [&](bare_world w) { return lockstep::length_grouped_sampler(w, lengths, 4); });
  write_orders(out, "budget default", [&](bare_world w) { return lockstep::token_budget_sampler(w, lengths, 30); });
  const std::map<std::string, lockstep::token_budget_options> budgets{{"groups", {large_seed, true, true, 6}},
                                                                      {"unpadded", {1, true, false, 16384}},
                                                                      {"in order", {0, false, true, 8}}};
  for (const auto& choice : budgets) {
    write_orders(out, "budget " + choice.first,
                 [&](bare_world w) { return lockstep::token_budget_sampler(w, lengths, 30, choice.second); });
  }

  // The shuffle depends on the size of the data set.
  for (const std::uint64_t samples :
       {1ULL, 2ULL, 3ULL, 64ULL, 65ULL, 1000ULL, 60000ULL, (1ULL << 32U) + 1, 1ULL << 62U}) {
    const lockstep::batch_sampler sampler(bare_world{0, 1}, samples, 6, {42, true, false, false});
    out << "first batch of " << samples << ':';
    const auto epoch = sampler.epoch(2);
    const lockstep::batch_sampler::batch batch = *epoch.begin();
    for (const std::uint64_t index : batch) out << ' ' << index;
    out << '\n';
  }
  return out.str();
}

}  // namespace

TEST_CASE("today's code writes what the release wrote") {
  const scratch_folder folder;
  const std::string in = folder.path() + "/";
  on_ranks(3, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    training_state values(place(world), true);
    lockstep::checkpoint state(world, in + "checkpoint");
    values.add_to(state, place(world));
    state.save();
    lockstep::save_safetensors(world, in + "together.safetensors", values.whole.views(), weights_metadata());
  });
  lockstep::save_safetensors(in + "weights.safetensors", whole_tensors(true).views(), weights_metadata());
  std::ofstream(in + "orders.txt") << all_orders();
  if (const char* to = std::getenv("RELEASE_RECORD")) {
    for (const std::string name : {"checkpoint", "weights.safetensors", "orders.txt"}) {
      std::filesystem::copy(in + name, std::filesystem::path(to) / name, std::filesystem::copy_options::recursive);
    }
  }

  for (const std::string name :
       {"checkpoint/checkpoint.json", "checkpoint/save-1/shared.safetensors", "checkpoint/save-1/rank-0.safetensors",
        "checkpoint/save-1/rank-1.safetensors", "checkpoint/save-1/rank-2.safetensors", "weights.safetensors"}) {
    CHECK_MESSAGE((contents_of(in + name) == contents_of(stored(name))), name);
  }
  CHECK((contents_of(in + "together.safetensors") == contents_of(stored("weights.safetensors"))));
}

TEST_CASE("the release's checkpoint loads on any number of ranks") {
  for (const int ranks : {1, 2, 3, 4}) {
    on_ranks(ranks, [](lockstep::job& job) {
      const auto world = lockstep::host::connect(job);
      const place here(world);
      training_state found(here, false);
      lockstep::checkpoint state(world, stored("checkpoint"));
      found.add_to(state, here);
      const std::optional<lockstep::loaded_checkpoint> loaded = state.load();
      CHECK(loaded.value().world_size == 3);

      const training_state expected(here, true);
      found.whole.check();
      CHECK(found.steps == expected.steps);
      CHECK(found.rate == expected.rate);
      CHECK(found.position.epoch == 3);
      CHECK(found.position.samples_consumed == 1234567890123);
      CHECK(found.scaler.scale == 1024);
      CHECK(found.scaler.clean_steps == 77);
      CHECK(found.uneven == expected.uneven);
      CHECK(found.lone == expected.lone);
      CHECK(found.block == expected.block);
      CHECK(found.dealt == expected.dealt);
      CHECK(found.generator == (here.rank < 3 ? expected.generator : "untouched"));
    });
  }
}

TEST_CASE("the release's sharded tensors load whole, and its folder takes another save") {
  const scratch_folder folder;
  std::filesystem::copy(stored("checkpoint"), folder.path() + "/run", std::filesystem::copy_options::recursive);
  on_ranks(2, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    CHECK(!lockstep::checkpoint(world, folder.path() + "/none").load());
    floats uneven(11);
    floats lone(4);
    floats block(14);
    floats dealt(14);
    floats by_rows(6);
    lockstep::checkpoint state(world, folder.path() + "/run");
    state.add({"uneven", uneven});
    state.add({"lone", lone});
    state.add({"block", block});
    state.add({"dealt", dealt});
    state.add({"by_columns", by_rows});
    CHECK(state.load().value().world_size == 3);
    CHECK(uneven == counting(11, 100));
    CHECK(lone == counting(4, 200));
    CHECK(block == counting(14, 300));
    CHECK(dealt == counting(14, 400));
    CHECK(by_rows == counting(6, 10));
    state.save();
    CHECK(state.load().value().world_size == 2);
  });
}

TEST_CASE("the release's weights load") {
  whole_tensors alone(false);
  lockstep::load_safetensors(stored("weights.safetensors"), alone.views());
  alone.check();

  floats w{1, 2};
  const lockstep::named_view named{"w", w};
  CHECK(named.name == "w");
  CHECK(named.view.size() == 2);
  CHECK(kind_thrown_by([&] { lockstep::load_safetensors(stored("weights.safetensors"), {named}); }) ==
        lockstep::error_kind::data);

  const scratch_folder folder;
  lockstep::save_safetensors(folder.path() + "/alone", {{"w", w}});
  on_ranks(2, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    whole_tensors together(false);
    lockstep::load_safetensors(world, stored("weights.safetensors"), together.views());
    together.check();
    lockstep::save_safetensors(world, folder.path() + "/together", {{"w", w}});
  });
  CHECK((contents_of(folder.path() + "/alone") == contents_of(folder.path() + "/together")));
}

TEST_CASE("the samplers give the release's orders") {
  std::istringstream found(all_orders());
  std::istringstream expected(contents_of(stored("orders.txt")));
  std::string line;
  for (std::string wanted; std::getline(expected, wanted);) {
    std::getline(found, line);
    CHECK(line == wanted);
  }
  CHECK(std::getline(found, line).fail());

  const bare_world world{1, 2};
  const std::vector<int> sizes{1, 2, 3, 4, 5};
  CHECK(lockstep::batch_sampler(world, 11, 4).samples() == 11);
  CHECK(lockstep::batch_sampler(world, 11, 4).steps_per_epoch() == 3);
  CHECK(lockstep::weighted_sampler(world, floats{1, 2}, 9, 2).steps_per_epoch() == 5);
  CHECK(lockstep::length_grouped_sampler(world, sizes, 2).steps_per_epoch() == 3);
  CHECK(lockstep::token_budget_sampler(world, sizes, 25).steps(0) == 1);
}

TEST_CASE("documents are cut into the release's blocks") {
  const std::vector<std::uint64_t> lengths{3, 0, 9, 1, 2};
  const lockstep::document_blocks blocks(lengths, 4);
  std::ostringstream out;
  for (std::uint64_t block = 0; block < blocks.size(); ++block) {
    out << blocks.first_token(block) << '+' << blocks.length(block) << ':';
    for (const lockstep::block_piece& piece : blocks.pieces(block)) {
      out << ' ' << piece.document << ',' << piece.offset << ',' << piece.length;
    }
    out << ';';
  }
  CHECK(out.str() == "0+4: 0,0,3 2,0,1;4+4: 2,1,4;8+4: 2,5,4;12+3: 3,0,1 4,0,2;");
  CHECK(lockstep::document_blocks(lengths, 4, lockstep::block_options{true}).size() == 3);
}

TEST_CASE("derive_seed gives the release's seeds") {
  CHECK(lockstep::derive_seed(0, 0) == 0xed10172cc0c96cf8U);
  CHECK(lockstep::derive_seed(0, 1) == 0x914aab64bdba0fa1U);
  CHECK(lockstep::derive_seed(1, 0) == 0xca74a130dbeeecb1U);
  CHECK(lockstep::derive_seed(0, 0, 1) == 0x1789cc1c12701b28U);
  CHECK(lockstep::derive_seed(42, 7) == 0x5cb4e0ffc6ac5949U);
  CHECK(lockstep::derive_seed(42, 7, 0) == 0x5cb4e0ffc6ac5949U);
  CHECK(lockstep::derive_seed(42, 7, 3) == 0x182e8f0f665d1a78U);
  CHECK(lockstep::derive_seed(UINT64_MAX, UINT64_MAX, UINT64_MAX) == 0xfc589cc6cfe23a4bU);
}

TEST_CASE("a reproducible run gives the release's bits") {
  // The order of the sums matters, since the terms differ widely in size. The test's own products are by powers of two,
  // so fusing them with a sum changes nothing.
  const auto train = [](lockstep::job& job, const lockstep::data_parallel_options& options) {
    const auto world = lockstep::host::connect(job);
    floats w(101);
    floats dw(101);
    std::uint64_t digest = 0xcbf29ce484222325;  // FNV-1a, by words, of the weights after every step
    lockstep::parameters parameters;
    parameters.add("w", w, dw);
    lockstep::data_parallel replica(world, parameters, options);
    const lockstep::batch_sampler sampler(world, 47, 21, {5, true, false, false});
    for (const auto& batch : sampler.epoch(0)) {
      for (const lockstep::leaf& leaf : replica.leaves(batch.global_size())) {
        for (std::size_t i = 0; i < w.size(); ++i) {
          dw[i] = 0;
          for (std::size_t at = leaf.begin; at < leaf.end; ++at) {
            const std::uint64_t random = lockstep::derive_seed(9, batch.global(at), i);
            const float whole = static_cast<float>(random >> 40U) - 0x1p23F;
            dw[i] += whole / static_cast<float>(1U << (16 + random % 12)) + w[i];
          }
        }
        replica.add_leaf(leaf, lockstep::sum_over(leaf.size()));
      }
      replica.finish();
      for (const lockstep::shard& own : replica.shards()) {
        for (std::size_t i = own.offset; i < own.offset + own.size; ++i) w[i] -= dw[i] / 4;
      }
      replica.gather_weights();
      for (const float value : w) {
        std::uint32_t word = 0;
        std::memcpy(&word, &value, sizeof word);
        digest = (digest ^ word) * 0x100000001b3;
      }
    }
    return digest;
  };
  for (const int ranks : {1, 2, 3}) {
    on_ranks(ranks, [&](lockstep::job& job) {
      lockstep::data_parallel_options options;
      options.leaves = 8;
      CHECK(train(job, options) == 8979644607262199819U);
      options.leaves = 4;
      options.shard_optimizer = true;
      CHECK(train(job, options) == 7995671777069992222U);
    });
  }
}

TEST_CASE("report.json has the keys of version 1") {
  const scratch_folder folder;
  const scoped_variable variable("LOCKSTEP_REPORT", folder.path());
  on_ranks(2, [](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    use_marks(world);
  });
  const nlohmann::json report = nlohmann::json::parse(contents_of(folder.path() + "/report.json"));
  const auto has_numbers = [](const nlohmann::json& object, const std::vector<std::string>& keys) {
    for (const std::string& key : keys) CHECK_MESSAGE((object.contains(key) && object.at(key).is_number()), key);
  };
  CHECK(report.at("version").get<int>() == 1);
  CHECK(report.at("world_size").get<int>() == 2);
  CHECK(report.at("steps").get<int>() == 12);
  CHECK(report.at("setting").is_string());
  has_numbers(report, {"timed_steps", "pauses", "paused_share", "step_seconds", "calls_per_step", "latency_seconds",
                       "bytes_per_second"});
  const nlohmann::json& finding = report.at("verdict").at(0);
  for (const char* key : {"kind", "text", "advice"}) CHECK(finding.at(key).is_string());
  CHECK((finding.at("rank").is_null() || finding.at("rank").is_number()));
  has_numbers(finding, {"share"});
  const nlohmann::json& rank = report.at("ranks").at(1);
  CHECK(rank.at("host").is_string());
  has_numbers(rank, {"rank", "step_seconds", "bytes_per_step", "weight_per_step"});
  has_numbers(rank.at("seconds"), {"data", "compute", "optimizer", "communication_exposed", "waiting_for_slowest",
                                   "between_steps", "communication_hidden"});
  has_numbers(rank.at("peak_bytes"), {"lockstep", "process", "device"});
  has_numbers(report.at("forecast").at(0), {"world_size", "step_seconds", "efficiency", "scaled_efficiency"});
  CHECK(!contents_of(folder.path() + "/report.html").empty());
  CHECK(nlohmann::json::parse(contents_of(folder.path() + "/trace.json")).contains("traceEvents"));
}

}  // namespace release
