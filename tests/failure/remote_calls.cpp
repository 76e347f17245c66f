// Remote calls between processes that die, stop and fork. remote_scenario.cpp has the ranks' side, and takes
// SCENARIO_LINK from this program's environment.
#include <list>
#include <random>

#include "failure/soak.hpp"

namespace test::remote_calls {
namespace {

words remote_scenario(const std::string& mode) { return {program("REMOTE_SCENARIO"), mode}; }

void check_ends_well(const std::string& mode) {
  process job(lockstep_run(3, remote_scenario(mode)));
  const int status = job.finish();
  INFO(job.output(), "\n", job.errors());
  CHECK(status == 0);
  CHECK(occurrences(job.output(), "done") == 3);
  CHECK(occurrences(job.output(), "WRONG") == 0);
}

struct call_round {
  int ranks = 0;
  int victim = 0;
  harm kind = harm::kill;
  bool launched = false;    ///< By lockstep-run; otherwise by hand, where nothing ends the survivors for them.
  bool has_server = false;  ///< Rank 0 makes no calls of its own.
  int step = 0;
  int microseconds = 0;
  double pause = 0;
};

call_round draw(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % static_cast<unsigned>(bound)); };
  call_round round;
  round.ranks = 2 + below(3);
  round.victim = below(round.ranks);
  // In turn, so that a short soak has each.
  round.kind = std::array{harm::kill, harm::delay, harm::stop, harm::kill, harm::delay}[seed % 5];
  round.launched = round.kind != harm::delay && below(2) == 0;
  round.has_server = below(3) == 0;
  // Steps from 8 on are the shutdown.
  round.step = std::min(below(13) - 1, 8);
  round.microseconds = below(100) * below(100);
  // On both sides of the 20 ms after which a sender parks what it has left.
  round.pause = below(15) * below(15) / 1000.0;
  return round;
}

round_record play(const call_round& round, int deadline_seconds) {
  const words command = remote_scenario(round.has_server ? "soak-with-server" : "soak");
  // A death must be found without the deadline's help.
  const words settings{concat("LOCKSTEP_TIMEOUT=", round.kind == harm::stop ? deadline_seconds : 600),
                       concat("SCENARIO_STRIKE=", round.victim, " ", round.step, " ",
                              round.kind == harm::kill ? SIGKILL : SIGSTOP, " ", round.microseconds)};
  round_record record;
  if (round.launched) {
    process job(lockstep_run(round.ranks, command), settings);
    record.add(job);
    return record;
  }
  const free_port port;
  std::list<process> survivors;
  for (int rank = 0; rank < round.ranks; ++rank) {
    if (rank != round.victim) survivors.emplace_back(command, by_hand(rank, round.ranks, port.number) + settings);
  }
  process victim(command, by_hand(round.victim, round.ranks, port.number) + settings);
  if (round.kind == harm::delay) {
    eventually([&] { return std::string_view("TZ").find(state_of_process(victim.pid())) != std::string_view::npos; });
    lockstep::detail::pause_for(round.pause);
    victim.signal(SIGCONT);
    record.add(victim);
  }
  for (process& survivor : survivors) record.add(survivor);
  if (round.kind != harm::delay && occurrences(victim.output(), "WRONG") != 0) record.output += victim.output();
  return record;
}

constexpr const char* misnamed = "a survivor did not name the victim";

/// What is wrong with a round, or nothing.
std::string judge(const call_round& round, const round_record& record) {
  if (record.hung) return "it hung";
  if (record.leftovers) return "a rank was left running";
  if (occurrences(record.output, "WRONG") != 0) return "a call went wrong";
  if (occurrences(record.errors, "Sanitizer") != 0) return "a sanitizer found a fault";
  if (round.kind == harm::delay && record.failed != 0) return "a delay failed the job";
  const int watched = round.launched || round.kind == harm::delay ? round.ranks : round.ranks - 1;
  if (record.failed == 0) return occurrences(record.output, "done") == watched ? "" : "it succeeded without finishing";
  const std::string victim = concat("rank ", round.victim);
  int accounted = 0;
  for (int rank = 0; rank < round.ranks; ++rank) {
    if (rank == round.victim) continue;
    const std::string caught = concat("caught ", rank, ": ");
    if (occurrences(record.output, caught) != occurrences(record.output, concat(caught, victim, ": "))) return misnamed;
    accounted += occurrences(record.output, caught) + occurrences(record.output, concat("done ", rank));
  }
  if (occurrences(record.errors, victim) == 0) return misnamed;
  // A launcher may end a survivor before it has spoken.
  return round.launched || accounted == round.ranks - 1 ? "" : misnamed;
}

std::string ending_of(const call_round& round, const round_record& record) {
  const char* const fate = round.kind == harm::kill ? "killed" : round.kind == harm::stop ? "stopped" : "delayed";
  if (round.kind != harm::delay && record.failed == 0) return "struck too late to matter";
  return concat(fate, round.step < 0 ? " in set-up" : round.step < 8 ? " in calls" : " in shutdown");
}

}  // namespace

TEST_SUITE_BEGIN("remote");

TEST_CASE("a killed callee fails its blocked callers long before their deadline") {
  for (const auto& [mode, callee] : {std::pair("kill-callee", 1), std::pair("kill-first-callee", 0)}) {
    const free_port port;
    std::list<process> ranks;
    for (int rank = 0; rank < 3; ++rank)
      ranks.emplace_back(remote_scenario(mode), by_hand(rank, 3, port.number) + words{"LOCKSTEP_TIMEOUT=600"});
    int rank = 0;
    for (process& each : ranks) {
      CHECK(each.finish() == (rank == callee ? 128 + SIGKILL : 1));
      if (rank != callee) CHECK(lacks(each.output(), {concat("caught ", rank, ": rank ", callee, ": ")}) == "");
      ++rank;
    }
  }
}

TEST_CASE("a rank that stops in a nested call is named, and not the callee that waits for it") {
  std::string output;
  // On a busy machine a sound rank can miss a short deadline too.
  for (const int seconds : {2, 20}) {
    const free_port port;
    std::list<process> ranks;
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back(remote_scenario("stop-in-nested-call"),
                         by_hand(rank, 3, port.number) + words{concat("LOCKSTEP_TIMEOUT=", seconds)});
    }
    CHECK(ranks.front().finish() == 1);
    output = ranks.front().output();
    if (contains(output, "caught 0: rank 2: ")) break;
  }
  CHECK(lacks(output, {"caught 0: rank 2: has not answered"}) == "");
}

TEST_CASE("a server goes on serving while a caller is stopped in the middle of a large answer") {
  check_ends_well("stop-in-answer");
}

TEST_CASE("a large call to a stopped rank times out, and the job goes on once that is continued") {
  check_ends_well("call-stopped");
}

TEST_CASE("a forked child that uses or destroys the service does its parent no harm") { check_ends_well("fork"); }

TEST_CASE("soak of remote calls: no hang, no wrong answer, no leftovers, and the victim is named") {
  play_rounds(10, [](std::uint64_t seed, soak_tally& endings) {
    const call_round round = draw(seed);
    round_record record = play(round, 2);
    // On a busy machine a sound rank can miss so short a deadline too.
    if (round.kind == harm::stop && judge(round, record) == misnamed) {
      record = play(round, 20);
      endings.count("repeated with a longer deadline");
    }
    CHECK_MESSAGE(judge(round, record) == "", "SOAK_SEED=", seed, ", victim ", round.victim, "\n", record.output,
                  record.errors);
    endings.count(ending_of(round, record));
  });
}

TEST_SUITE_END();

}  // namespace test::remote_calls
