// What happens in a child that the program forks. It gets a copy of the library's objects but none of its threads, and
// shares its parent's descriptors, so it must give those up before it can keep a connection open or a folder locked.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <new>
#include <utility>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// Runs an action in every child that is forked while this lives, before `fork` returns there. The action must not
/// block or allocate. As a member, it is declared after what the action touches.
class fork_hook {
 public:
  explicit fork_hook(std::function<void()> action) noexcept;
  fork_hook(const fork_hook&) = delete;
  fork_hook& operator=(const fork_hook&) = delete;
  ~fork_hook();

 private:
  friend class fork_registry;

  std::function<void()> action_;
  fork_hook* next_ = nullptr;
  fork_hook** link_to_this_ = nullptr;
};

/// For a hook: replaces what another thread may have held or been changing at the fork, without destroying it.
template <class... Objects>
void renew(Objects&... objects) noexcept {
  (::new (static_cast<void*>(&objects)) Objects(), ...);
}

/// A fork handler takes no context, so this is static. Its lock is held across a fork, and never while waiting.
class LOCKSTEP_DETAIL_EXPORT fork_registry {
 public:
  /// Differs between a parent and its child, once anything has been registered.
  static unsigned generation() noexcept { return state_.generation.load(std::memory_order_relaxed); }

  /// A child closes the descriptors that are owned.
  static void set_owned(int fd, bool is_owned) noexcept {
    const auto word = static_cast<std::size_t>(fd) / 64;
    if (word >= state_.owned.size()) return;
    const std::lock_guard lock(mutex());
    const std::uint64_t bit = std::uint64_t{1} << static_cast<unsigned>(fd % 64);
    state_.owned[word] = is_owned ? state_.owned[word] | bit : state_.owned[word] & ~bit;
    state_.words_in_use = std::max(state_.words_in_use, word + 1);
  }

  /// For the library's own children, which need its descriptors, and soon exec or exit.
  static pid_t fork_keeping_descriptors() noexcept {
    keeps_descriptors_ = true;
    const pid_t child = ::fork();
    keeps_descriptors_ = false;
    return child;
  }

 private:
  friend class fork_hook;

  struct state {
    std::mutex mutex;
    std::atomic<unsigned> generation;
    fork_hook* hooks;
    std::size_t words_in_use;
    std::array<std::uint64_t, (1U << 20U) / 64> owned;  ///< A bit for each descriptor that Linux allows by default.
  };

  static std::mutex& mutex() noexcept {
    ::pthread_once(&installed_,
                   [] { ::pthread_atfork([] { state_.mutex.lock(); }, [] { state_.mutex.unlock(); }, enter_child); });
    return state_.mutex;
  }

  LOCKSTEP_DETAIL_COLD static void enter_child() noexcept {
    if (!keeps_descriptors_) {
      ++state_.generation;
      for (std::size_t word = 0; word < state_.words_in_use; ++word) {
        for (std::uint64_t& bits = state_.owned[word]; bits != 0; bits &= bits - 1) {
          ::close(static_cast<int>(word * 64) + __builtin_ctzll(bits));
        }
      }
      for (const fork_hook* hook = state_.hooks; hook != nullptr; hook = hook->next_) hook->action_();
    }
    state_.mutex.unlock();
  }

  static inline state state_{};
  static inline pthread_once_t installed_ = PTHREAD_ONCE_INIT;
  static inline thread_local bool keeps_descriptors_ = false;
};

inline fork_hook::fork_hook(std::function<void()> action) noexcept : action_(std::move(action)) {
  const std::lock_guard lock(fork_registry::mutex());
  link_to_this_ = &fork_registry::state_.hooks;
  next_ = std::exchange(*link_to_this_, this);
  if (next_ != nullptr) next_->link_to_this_ = &next_;
}

inline fork_hook::~fork_hook() {
  const std::lock_guard lock(fork_registry::mutex());
  *link_to_this_ = next_;
  if (next_ != nullptr) next_->link_to_this_ = link_to_this_;
}

/// Remembers the process that made it.
class process_mark {
 public:
  /// Whether this is a forked child's copy.
  bool is_inherited() const noexcept { return generation_ != fork_registry::generation(); }

 private:
  unsigned generation_ = fork_registry::generation();
};

}  // namespace lockstep::detail
