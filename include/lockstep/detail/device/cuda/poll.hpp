// Waiting for a GPU without handing the thread to the driver, which would not give it back if a peer died.
#pragma once

#include <chrono>
#include <thread>

namespace lockstep::detail {

/// Returns true once `done()`, or false after `limit`. It spins for a millisecond, then sleeps between looks.
template <class Done>
bool poll_until(const Done& done, std::chrono::nanoseconds limit = std::chrono::nanoseconds::max()) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > limit) return false;
    if (waited < std::chrono::milliseconds(1)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(waited < std::chrono::seconds(1) ? 20 : 1000));
    }
  }
  return true;
}

}  // namespace lockstep::detail
