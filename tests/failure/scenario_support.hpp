// What the programs that the tests start have in common.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <string>

#include "lockstep/detail/rendezvous/environment.hpp"

namespace scenario {

using lockstep::detail::concat;
using lockstep::detail::pause_for;

inline void say(const std::string& line) { lockstep::detail::write_fully(STDOUT_FILENO, line + "\n"); }

/// Plays a rank's part, and says how that has ended.
template <class Play>
void play_and_say(int rank, const Play& play) {
  try {
    play();
  } catch (const lockstep::error& failure) {
    const std::string text = failure.what();
    say(lockstep::detail::concat("caught ", rank, ": ", text.substr(0, text.find('\n'))));
    throw;
  }
  say(lockstep::detail::concat("done ", rank));
}

/// The kernel sends it, so it finds this process wherever it happens to be.
inline void signal_after(int signal, long long microseconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  const itimerspec when{{}, {microseconds / 1'000'000, microseconds % 1'000'000 * 1000 + 1}};
  timer_t timer{};
  if (::timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || ::timer_settime(timer, 0, &when, nullptr) != 0)
    std::abort();
}

}  // namespace scenario
