// Kills, stops and delays a random rank at a random moment, from before start-up to after shutdown.
#include "failure/soak.hpp"

#include <list>
#include <random>
#include <thread>

namespace test {
namespace {

struct soak_round {
  int ranks = 0;
  int victim = 0;
  harm kind = harm::kill;
  bool launched = false;  ///< By lockstep-run; otherwise by hand, where nothing ends the survivors for them.
  double moment = 0;
  double pause = 0;
};

soak_round draw_round(std::uint64_t seed, double job_seconds) {
  std::mt19937_64 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % static_cast<unsigned>(bound)); };
  soak_round round;
  round.ranks = 2 + below(3);
  round.victim = below(round.ranks);
  round.kind = std::array{harm::kill, harm::kill, harm::delay, harm::delay, harm::stop}[random() % 5];
  round.launched = round.kind != harm::delay && below(2) == 0;
  // Squared, since start-up is short and has the most states.
  const double fraction = below(1100) / 1000.0;
  round.moment = job_seconds * fraction * fraction;
  round.pause = below(300) / 1000.0;
  return round;
}

round_record play_round(const soak_round& round, int deadline_seconds) {
  round_record record;
  const int signal = round.kind == harm::kill ? SIGKILL : SIGSTOP;
  const words deadline{concat("LOCKSTEP_TIMEOUT=", round.kind == harm::delay ? 600 : deadline_seconds)};
  if (round.launched) {
    const auto microseconds = static_cast<long>(round.moment * 1e6);
    process job(lockstep_run(round.ranks, scenario("soak")),
                deadline + words{concat("SCENARIO_SIGNAL=", round.victim, " ", signal, " ", microseconds)});
    record.add(job);
    return record;
  }
  const free_port port;
  std::list<process> survivors;
  for (int rank = 0; rank < round.ranks; ++rank) {
    if (rank != round.victim)
      survivors.emplace_back(scenario("soak"), by_hand(rank, round.ranks, port.number) + deadline);
  }
  process victim(scenario("soak"), by_hand(round.victim, round.ranks, port.number) + deadline);
  std::this_thread::sleep_for(std::chrono::duration<double>(round.moment));
  victim.signal(signal);
  if (round.kind == harm::delay) {
    lockstep::detail::pause_for(round.pause);
    victim.signal(SIGCONT);
    record.add(victim);
  }
  for (process& survivor : survivors) record.add(survivor);
  record.output += victim.output().find("WRONG") == std::string::npos ? "" : "WRONG";
  return record;
}

constexpr const char* unnamed = "the victim was not named";

/// What is wrong with a round, or nothing.
std::string judge_round(const soak_round& round, const round_record& record) {
  if (record.hung) return "it hung";
  if (record.leftovers) return "a rank was left running";
  if (occurrences(record.output, "WRONG") != 0) return "a rank got wrong data";
  if (round.kind == harm::delay && record.failed != 0) return "a delay failed the job";
  if (record.failed == 0) {
    const int watched = round.launched || round.kind == harm::delay ? round.ranks : round.ranks - 1;
    return occurrences(record.output, "done") == watched ? "" : "it succeeded without finishing";
  }
  const std::string victim = concat("rank ", round.victim);
  for (const char* charge : {": died", ": has not answered", ": stopped answering", " was killed", " has been stopped",
                             " of ", " from rank"}) {
    if (occurrences(record.errors, victim + charge) != 0) return {};
  }
  return unnamed;
}

}  // namespace

TEST_CASE("soak: no hang, no wrong data and no leftovers") {
  double job_seconds = hang_seconds;
  for (int trial = 0; trial < 3; ++trial) {
    const double start = lockstep::detail::monotonic_seconds();
    REQUIRE(process(lockstep_run(3, scenario("soak"))).finish() == 0);
    job_seconds = std::min(job_seconds, lockstep::detail::monotonic_seconds() - start);
  }

  play_rounds(16, [&](std::uint64_t seed, soak_tally& endings) {
    const soak_round round = draw_round(seed, job_seconds);
    round_record record = play_round(round, 2);
    // On a busy machine a sound rank can miss so short a deadline too.
    if (judge_round(round, record) == unnamed && occurrences(record.errors, "LOCKSTEP_TIMEOUT") != 0) {
      record = play_round(round, 20);
      endings.count("repeated with a longer deadline");
    }
    CHECK_MESSAGE(judge_round(round, record) == "", "SOAK_SEED=", seed, ", victim ", round.victim, "\n", record.output,
                  record.errors);
    endings.count(round.kind == harm::delay                   ? "delayed"
                  : record.failed == 0                        ? "struck too late to matter"
                  : occurrences(record.output, "joined") == 0 ? "struck in start-up"
                  : occurrences(record.output, "done") == 0   ? "struck in training"
                                                              : "struck in shutdown");
  });
}

}  // namespace test
