// Kills and stalls ranks and whole hosts at random moments of a job that can go on, recoveries included.
#include <random>
#include <thread>

#include "failure/soak.hpp"
#include "failure/survival.hpp"
#include "support/scratch_folder.hpp"

namespace test {
namespace {

struct survival_round {
  std::vector<int> hosts;  ///< The ranks of each.
  int ranks = 0;
  int least = 1;
  int restarts = 0;
  bool saves = false;
  std::string signals;  ///< For single ranks.
  int victims = 0;      ///< Those, and the struck host's.
  bool stalls = false;
  std::optional<std::size_t> struck_host;
  int host_signal = SIGKILL;
  double host_moment = 0;
  std::optional<double> host_wakes;  ///< After so many deadlines; otherwise once the others have ended.
};

survival_round draw_survival_round(std::uint64_t seed, double job_seconds) {
  std::mt19937_64 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % static_cast<unsigned>(bound)); };
  survival_round round;
  const int hosts = below(3) == 0 && plays_hosts() ? 2 + below(3) : 1;
  for (int host = 0; host < hosts; ++host)
    round.ranks += round.hosts.emplace_back(hosts == 1 ? 2 + below(4) : 1 + below(2));
  round.least = below(4) == 0 ? 1 + below(round.ranks) : 1;
  round.restarts = below(3) == 0 ? 1 + below(2) : 0;
  round.saves = below(3) == 0;
  const double span = job_seconds * (hosts == 1 ? 1.1 : 2.5);
  double moment = span * below(1000) / 1000;
  if (hosts > 1 && below(3) != 0) {
    round.struck_host = static_cast<std::size_t>(below(hosts));
    round.victims = round.hosts[*round.struck_host];
    round.stalls = below(3) == 0;
    round.host_signal = round.stalls ? SIGSTOP : SIGKILL;
    round.host_moment = moment;
    if (below(2) == 0) round.host_wakes = 0.5 + below(100) / 100.0;
  }
  for (int left = round.struck_host ? below(2) : 1 + below(3); left > 0; --left, ++round.victims) {
    const bool stalls = below(5) == 0;
    round.stalls = round.stalls || stalls;
    round.signals +=
        concat(below(round.ranks), " ", stalls ? SIGSTOP : SIGKILL, " ", static_cast<long>(moment * 1e6), ",");
    // The next blow mostly falls in the recovery from this one.
    moment += span * below(1000) / (below(3) == 0 ? 1000 : 5000);
  }
  return round;
}

struct survival_record : round_record {
  int finished = 0;  ///< Launchers that were not struck, and exited with 0.
  int unfinished = 0;
  bool is_disk_sound = true;
};

survival_record play_survival_round(const survival_round& round, int deadline) {
  const scratch_folder folder;
  const words saving{"SURVIVOR_FOLDER=" + (round.saves ? folder.path() : "")};
  played_hosts hosts(
      round.hosts, round.least,
      saving + words{"SURVIVOR_SIGNALS=" + round.signals, concat("LOCKSTEP_TIMEOUT=", round.stalls ? deadline : 600)},
      {concat("--max-restarts=", round.restarts)});
  if (round.struck_host) {
    for (std::size_t host = 0; host < hosts.size(); ++host) hosts[host].prints("joined ");
    lockstep::detail::pause_for(round.host_moment);
    hosts.signal_host(*round.struck_host, round.host_signal);
    if (round.host_wakes && round.host_signal == SIGSTOP) {
      lockstep::detail::pause_for(*round.host_wakes * deadline);
      hosts.signal_host(*round.struck_host, SIGCONT);
    }
  }
  survival_record record;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    if (host == round.struck_host) continue;
    record.add(hosts[host]);
    ++(hosts[host].finish() == 0 ? record.finished : record.unfinished);
  }
  if (round.struck_host) {
    process& struck = hosts[*round.struck_host];
    hosts.signal_host(*round.struck_host, SIGCONT);
    eventually([&] { return struck.finish() == process::hung || struck.ranks_are_gone(); });
    record.add(struck);
  }
  if (round.saves) {
    process resumed({program("SURVIVOR")}, saving);
    record.is_disk_sound = resumed.finish() == 0 && resumed.errors().empty() && !results_in(resumed.output()).empty();
    record.output += resumed.output().substr(0, resumed.output().find(" on rank")) + " on the disk\n";
    record.errors += resumed.errors();
  }
  return record;
}

constexpr const char* divided = "WRONG: the launchers disagree";
constexpr const char* unfounded = "WRONG: it failed though the rules let it go on";

/// How the round has ended. It begins with WRONG if it may not.
std::string ending_of(const survival_round& round, const survival_record& record, const std::set<std::string>& right) {
  const auto says = [&](const char* part) { return occurrences(record.errors, part) != 0; };
  const std::set<std::string> results = results_in(record.output);
  if (record.hung) return "WRONG: it hung";
  if (record.leftovers) return "WRONG: a rank was left running";
  if (!results.empty() && results != right) return "WRONG: other bits";
  if (!record.is_disk_sound) return "WRONG: the checkpoint does not resume";
  if (record.unfinished == 0) {
    if (occurrences(record.output, " on rank ") == 0) return "WRONG: it succeeded without finishing";
    return says("goes on with") ? "recovered" : "struck too late or too briefly to matter";
  }
  if (record.finished != 0 && !says("after the job had finished")) return divided;
  if (says("and --min-ranks is")) return round.ranks - round.victims < round.least ? "too few ranks" : unfounded;
  if (says("cannot come back from memory")) return round.victims >= 2 ? "a part lost with its partner" : unfounded;
  // The ranks that the other hosts have lost by then no longer count.
  const bool may_lack_majority = round.struck_host && round.ranks - round.victims <= round.hosts[*round.struck_host];
  return says("only a majority goes on") && may_lack_majority ? "no majority" : unfounded;
}

}  // namespace

TEST_CASE("survival soak: an undisturbed run's bits or a failure that the rules allow, and no hang or leftover") {
  const std::set<std::string> right = undisturbed_results();
  double job_seconds = hang_seconds;
  for (int trial = 0; trial < 2; ++trial) {
    const double start = lockstep::detail::monotonic_seconds();
    REQUIRE(process(surviving(4, 1)).finish() == 0);
    job_seconds = std::min(job_seconds, lockstep::detail::monotonic_seconds() - start);
  }
  play_rounds(12, [&](std::uint64_t seed, soak_tally& endings) {
    const survival_round round = draw_survival_round(seed, 1.5 * job_seconds);
    survival_record record = play_survival_round(round, 1);
    // On a busy machine a sound rank can miss so short a deadline too.
    if (const std::string first = ending_of(round, record, right);
        round.stalls && (first == unfounded || first == divided)) {
      MESSAGE("SOAK_SEED=", seed, " is repeated with a longer deadline:\n", record.errors);
      record = play_survival_round(round, 15);
      endings.count("repeated with a longer deadline");
    }
    const std::string ending = ending_of(round, record, right);
    CHECK_MESSAGE(ending.rfind("WRONG", 0) != 0, ending, "; SOAK_SEED=", seed, "\n", record.output, record.errors);
    endings.count(ending);
  });
}

}  // namespace test
