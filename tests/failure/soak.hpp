// What the soaks share. SOAK_ROUNDS and SOAK_SEED choose the rounds; a failure gives the seed that repeats its choices.
#pragma once

#include <doctest/doctest.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "failure/process.hpp"

namespace test {

enum class harm : std::uint8_t { kill, stop, delay };

struct round_record {
  std::string output;
  std::string errors;
  int failed = 0;
  bool hung = false;
  bool leftovers = false;

  void add(process& ended) {
    const int status = ended.finish();
    hung = hung || status == process::hung;
    failed += status != 0 ? 1 : 0;
    leftovers = leftovers || !ended.ranks_are_gone();
    output += ended.output() + "\n";
    errors += ended.errors() + "\n";
  }
};

class soak_tally {
 public:
  void count(const std::string& ending) {
    const std::lock_guard lock(mutex_);
    ++endings_[ending];
  }

  std::string summary() const {
    std::string text;
    for (const auto& [ending, times] : endings_) text += concat(times, " ", ending, "; ");
    return text;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int> endings_;
};

inline long long soak_setting(const char* name, long long otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : lockstep::detail::parse_integer(text).value();
}

/// Rounds mostly wait for a deadline, so several run at once.
inline void play_rounds(int usual_rounds, const std::function<void(std::uint64_t seed, soak_tally&)>& play) {
  const long long rounds = soak_setting("SOAK_ROUNDS", usual_rounds);
  const long long first_seed = soak_setting("SOAK_SEED", 1);
  std::atomic<long long> next{0};
  soak_tally endings;
  std::array<std::thread, 4> players;
  for (std::thread& player : players) {
    player = std::thread([&] {
      for (long long i = 0; (i = next++) < rounds;) play(static_cast<std::uint64_t>(first_seed + i), endings);
    });
  }
  for (std::thread& player : players) player.join();
  MESSAGE(endings.summary());
}

}  // namespace test
