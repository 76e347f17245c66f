// A word in shared memory that one rank changes and others wait on: briefly spinning, then asleep.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>
#include <functional>
#include <utility>

#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail::shm {

/// One turn of a spin.
inline void relax() noexcept {
#if defined(__x86_64__)
  __asm__ __volatile__("pause");
#elif defined(__aarch64__)
  __asm__ __volatile__("yield");
#endif
}

/// All-zero bytes are a valid one.
struct signal_word {
  std::atomic<std::uint32_t> value;
  std::atomic<std::uint32_t> sleepers;

  void post(std::uint32_t next) noexcept {
    value.store(next);
    wake();
  }

  /// For a word that several ranks change.
  void advance() noexcept {
    value.fetch_add(1);
    wake();
  }

  void wake() noexcept {
    if (sleepers.load() != 0) ::syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  /// May return early. The limit bounds how long a failure of the job can go unseen.
  void sleep_while(std::uint32_t seen, long nanoseconds = 50'000'000) noexcept {
    const timespec limit{0, nanoseconds};
    sleepers.fetch_add(1);
    if (value.load() == seen) ::syscall(SYS_futex, &value, FUTEX_WAIT, seen, &limit, nullptr, 0);
    sleepers.fetch_sub(1);
  }
};

static_assert(std::atomic<std::uint32_t>::is_always_lock_free && std::atomic<std::uint64_t>::is_always_lock_free,
              "atomics in shared memory must not hide a lock");

class word_waiter {
 public:
  explicit word_waiter(const group& members) noexcept
      : monitor_(members.monitor()),
        networks_(members.job().idle_polls()),
        spins_(!members.membership().oversubscribed()) {}

  /// For transfers elsewhere that move only while they are polled: while this lives, a wait keeps calling `advance`
  /// until that says that they are done.
  class polling {
   public:
    polling(word_waiter& waiter, std::function<bool()> advance) noexcept : waiter_(waiter) {
      waiter_.advance_ = std::move(advance);
    }
    polling(const polling&) = delete;
    polling& operator=(const polling&) = delete;
    ~polling() { waiter_.advance_ = nullptr; }

   private:
    word_waiter& waiter_;
  };

  /// Returns once `done(word.value)` holds. Throws if the job fails first; the monitor keeps the deadline.
  template <class Done>
  void until(signal_word& word, const Done& done) const {
    const auto is_done = [&] { return done(word.value.load(std::memory_order_acquire)); };
    if (is_done()) return;
    for (int turn = 0; advance_ && !monitor_.failed() && !advance_(); turn += turn < yields_while_polling ? 1 : 0) {
      const std::uint32_t seen = word.value.load(std::memory_order_acquire);
      if (done(seen)) return;
      turn < yields_while_polling ? static_cast<void>(::sched_yield()) : word.sleep_while(seen, 100'000);
    }
    if (spins_) {
      // Waking a sleeper costs tens of microseconds, so spin through the usual skew between ranks.
      // Yielding now and then lets a rank that shares this core after all get its turn.
      std::chrono::steady_clock::time_point give_up{};
      for (unsigned round = 0;; ++round) {
        for (int spin = 0; spin < 512; ++spin) {
          relax();
          if (is_done()) return;
        }
        const auto now = std::chrono::steady_clock::now();
        if (round == 0) give_up = now + std::chrono::milliseconds(2);
        if (now > give_up) break;
        networks_.run();
        ::sched_yield();
      }
    } else {
      for (int turn = 0; turn < 4; ++turn) {
        ::sched_yield();
        if (is_done()) return;
      }
    }
    while (true) {
      // In this order, a peer that finished this call and failed afterwards does not fail the call.
      const bool failed = monitor_.failed();
      const std::uint32_t seen = word.value.load(std::memory_order_acquire);
      if (done(seen)) return;
      if (failed) monitor_.throw_if_failed();
      networks_.run() ? word.sleep_while(seen, 500'000) : word.sleep_while(seen);
    }
  }

 private:
  static constexpr int yields_while_polling = 16;

  monitor& monitor_;
  idle_polls& networks_;
  bool spins_;
  std::function<bool()> advance_;
};

}  // namespace lockstep::detail::shm
