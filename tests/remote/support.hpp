// What the tests of remote calls share.
#pragma once

#include <doctest/doctest.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "lockstep/remote.hpp"
#include "support/host_backend.hpp"

namespace test {

namespace remote = lockstep::remote;

inline constexpr lockstep::global_rank rank_0(0);
inline constexpr lockstep::global_rank rank_1(1);
inline constexpr lockstep::global_rank rank_2(2);

/// Holds handlers up until a test lets them go.
class gate {
 public:
  void open() {
    const std::lock_guard lock(mutex_);
    is_open_ = true;
    opened_.notify_all();
  }

  void pass() {
    std::unique_lock lock(mutex_);
    opened_.wait(lock, [this] { return is_open_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool is_open_ = false;
};

/// For what another rank does in its own time.
inline bool eventually(const std::function<bool()>& holds) {
  for (int naps = 0; naps < 30'000 && !holds(); ++naps) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return holds();
}

/// What `action` throws. It is a test's failure if that is nothing.
inline lockstep::error error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const lockstep::error& failure) {
    return failure;
  }
  FAIL_CHECK("nothing was thrown");
  return {lockstep::error_kind::system, "nothing"};
}

}  // namespace test

#define CHECK_SAYS(text, part) CHECK_MESSAGE(test::contains(text, part), std::string(text))
