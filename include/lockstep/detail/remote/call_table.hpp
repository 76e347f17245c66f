// The calls that a rank has made: their room on each callee, their deadlines, and the threads that wait for them.
//
// A call takes room in a window, which the callee gives back when the handler has returned. There is a window for each
// depth of nesting. A handler waits only for deeper calls, so full windows never wait for each other.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "lockstep/detail/group/warning.hpp"
#include "lockstep/detail/remote/handler_pool.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class call_table {
 public:
  /// Calls that nobody waits for may form a chain of any length, so after this depth comes 1 again.
  static constexpr int deepest_window = 64;

  call_table(mailbox& mail, const group& members, double timeout_seconds)
      : mailbox_(mail),
        group_(members),
        timeout_(timeout_seconds),
        windows_(static_cast<std::size_t>(members.size())) {}

  /// Blocks until there is room, and gives the call's number.
  std::uint64_t enter(const std::shared_ptr<pending_call>& made, message_writer& arguments) {
    const std::size_t depth = made->depth;
    std::unique_lock lock(mutex_);
    made->started = clock_.now();
    made->deadline = made->started + (made->function.timeout_seconds > 0 ? made->function.timeout_seconds : timeout_);
    while (!closed_by_ && is_full(window_of(made->callee, depth))) wait_for_room(*made, arguments, lock);
    if (closed_by_) throw error(*closed_by_);
    window& own = window_of(made->callee, depth);
    own.unhandled.add(made->charge);
    own.unanswered.add(made->charge);
    open_.emplace(++last_number_, made);
    return made->number = last_number_;
  }

  void give_room(int callee, const frame_header& credit) {
    const std::lock_guard lock(mutex_);
    load& own = window_of(callee, credit.depth).unhandled;
    message_reader::require(own.calls != 0 && own.bytes >= credit.charge);
    make_room(own, credit.charge);
    if (credit.kind != frame_kind::credit) return;
    if (const auto open = open_.find(credit.call); open != open_.end()) open->second->is_deferred = true;
  }

  /// Null if the call's deadline has passed.
  std::shared_ptr<pending_call> find(int callee, std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(number);
    return found != open_.end() && found->second->callee == callee ? found->second : nullptr;
  }

  /// The caller keeps the call alive. Nothing happens if it has ended already.
  void finish(pending_call& made, std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    end(made, std::move(failure));
  }

  void wait(pending_call& made, double most_seconds) {
    const auto is_done = [&] { return made.is_done.load(std::memory_order_acquire); };
    if (is_done() || !(most_seconds > 0)) return;
    const handler_pool::yielded_turn others_run;
    if (mailbox::poller(mailbox_).until(is_done, std::min(most_seconds, polling_seconds))) return;
    std::condition_variable came;
    std::unique_lock lock(mutex_);
    made.sleeper = &came;
    const double give_up = clock_.now() + most_seconds;
    while (!is_done()) {
      const double now = clock_.now();
      if (now >= give_up) break;
      now < made.deadline ? sleep(came, std::min(made.deadline, give_up) - now, lock) : expire(made);
    }
    made.sleeper = nullptr;
  }

  void abandon(pending_call& made) {
    if (std::uncaught_exceptions() != 0) return;
    const std::lock_guard lock(mutex_);
    made.is_abandoned = true;
    if (made.is_done && !closed_by_) warn_if_lost(made);
  }

  bool is_empty() {
    const std::lock_guard lock(mutex_);
    return open_.empty();
  }

  /// Ends the calls that are past their deadline, and warns of slow ones. It also keeps the clock awake.
  LOCKSTEP_DETAIL_COLD void tick() {
    std::vector<std::shared_ptr<pending_call>> overdue;
    const std::lock_guard lock(mutex_);
    const double now = clock_.now();
    for (const auto& [number, made] : open_) {
      now < made->deadline ? warn_if_slow(*made, now) : overdue.push_back(made);
    }
    for (const auto& made : overdue) expire(*made);
  }

  /// Every open call and every later one fails with this.
  LOCKSTEP_DETAIL_COLD void close(const error& cause) {
    std::vector<std::shared_ptr<pending_call>> all;
    const std::lock_guard lock(mutex_);
    if (closed_by_) return;
    closed_by_ = cause;
    all.reserve(open_.size());
    for (const auto& each : open_) all.push_back(each.second);
    const pending_call* oldest_on_lost = nullptr;
    for (const auto& made : all) {
      const bool is_on_lost =
          cause.kind() == error_kind::rank_lost && cause.rank() == group_.job_rank(made->callee) && !made->is_deferred;
      if (is_on_lost && (oldest_on_lost == nullptr || made->number < oldest_on_lost->number))
        oldest_on_lost = made.get();
      end(*made, std::make_exception_ptr(cause));
    }
    // A handler that crashes cannot say so itself.
    if (oldest_on_lost != nullptr && cause.rank() != group_.job_rank())
      warn("lost", concat("its call of '", oldest_on_lost->function.name, "' was open on the rank that was lost"));
    ++rooms_given_;
    room_came_.notify_all();
  }

  LOCKSTEP_DETAIL_COLD void warn_once(const std::string& subject, const std::string& text) {
    const std::lock_guard lock(mutex_);
    warn(subject, text);
  }

 private:
  /// A sleeper is woken by the listener, which is itself asleep. That takes tens of microseconds.
  static constexpr double polling_seconds = 1e-3;

  struct load {
    std::size_t calls = 0;
    std::size_t bytes = 0;

    void add(std::size_t charge) noexcept {
      ++calls;
      bytes += charge;
    }
  };

  /// A call that is answered later has been handled, but its callee probably keeps its arguments.
  struct window {
    load unhandled;
    load unanswered;
  };

  static bool is_full(const window& own) noexcept {
    constexpr std::size_t mib = std::size_t{1} << 20U;
    return own.unhandled.calls >= 256 || own.unhandled.bytes >= 64 * mib || own.unanswered.calls >= 16'384 ||
           own.unanswered.bytes >= 1024 * mib;
  }

  // The rest need the mutex.
  window& window_of(int callee, std::size_t depth) {
    std::vector<window>& own = windows_[static_cast<std::size_t>(callee)];
    if (own.size() <= depth) own.resize(depth + 1);
    return own[depth];
  }

  static void sleep(std::condition_variable& woken, double seconds, std::unique_lock<std::mutex>& lock) {
    woken.wait_for(lock, std::chrono::duration<double>(std::min(seconds, 0.5)));
  }

  void make_room(load& own, std::size_t charge) noexcept {
    --own.calls;
    own.bytes -= charge;
    ++rooms_given_;
    room_came_.notify_all();
  }

  void wait_for_room(const pending_call& made, message_writer& arguments, std::unique_lock<std::mutex>& lock) {
    const double now = clock_.now();
    if (now >= made.deadline) {
      const window& full = window_of(made.callee, made.depth);
      const load& own = full.unhandled.calls > full.unanswered.calls ? full.unhandled : full.unanswered;
      throw error(error_kind::timeout, group_.job_rank(made.callee),
                  concat("had no room for ", describe(made), " within ", made.deadline - made.started,
                         " s, so it was not sent; ", counted(own.calls, "earlier call"), " of that rank's, with ",
                         own.bytes, " bytes, are not done"));
    }
    warn_if_slow(made, now);
    const std::uint64_t before = rooms_given_;
    const auto has_changed = [&] { return rooms_given_ != before; };
    lock.unlock();
    // The handlers that run meanwhile may change what the arguments borrow.
    if (handler_pool::this_worker() != nullptr) arguments.copy_bulk();
    {
      const handler_pool::yielded_turn others_run;
      if (!mailbox::poller(mailbox_).until(has_changed, polling_seconds)) {
        std::unique_lock asleep(mutex_);
        if (!has_changed()) sleep(room_came_, made.deadline - now, asleep);
      }
    }
    lock.lock();
  }

  /// The exception has one owner at a time, since ThreadSanitizer cannot see the standard library count them.
  void end(pending_call& made, std::exception_ptr failure) {
    if (made.is_done.load(std::memory_order_relaxed)) return;
    made.failure = std::move(failure);
    if (made.is_abandoned && !closed_by_) warn_if_lost(made);
    made.is_done.store(true, std::memory_order_release);
    if (made.sleeper != nullptr) made.sleeper->notify_one();
    make_room(window_of(made.callee, made.depth).unanswered, made.charge);
    open_.erase(made.number);
  }

  LOCKSTEP_DETAIL_COLD std::string describe(const pending_call& made) const {
    return concat("rank ", group_.job_rank().value(), "'s call of '", made.function.name, "'");
  }

  LOCKSTEP_DETAIL_COLD void expire(pending_call& made) {
    const char* const cause =
        made.is_deferred
            ? "its handler has kept the remote::reply, as for a batch that has not filled"
            : "that handler or one before it is slow or blocked, or the rank is stopped, and the call may still run";
    end(made, std::make_exception_ptr(
                  error(error_kind::timeout, group_.job_rank(made.callee),
                        concat("did not answer ", describe(made), " within ", made.deadline - made.started,
                               " s: ", cause, " (with_timeout and service_options set the deadline)"))));
  }

  /// A program that has set a deadline for the function knows how long it takes.
  LOCKSTEP_DETAIL_COLD void warn_if_slow(const pending_call& made, double now) {
    if (made.function.timeout_seconds > 0 || now - made.started < patience_for(timeout_)) return;
    warn(concat("slow ", made.callee, made.function.name),
         concat("has waited ", seconds_text(now - made.started), " for rank ", group_.job_rank(made.callee).value(),
                " to answer '", made.function.name, "'; the call fails after ", seconds_text(timeout_)));
  }

  LOCKSTEP_DETAIL_COLD void warn_if_lost(const pending_call& made) {
    try {
      if (made.failure) std::rethrow_exception(made.failure);
    } catch (const std::exception& failure) {
      warn("lost " + made.function.name, concat("dropped the future of a call that failed: ", failure.what()));
    }
  }

  LOCKSTEP_DETAIL_COLD void warn(const std::string& subject, const std::string& text) {
    if (warned_of_.insert(subject).second) warn_as(group_, text);
  }

  mailbox& mailbox_;
  const group& group_;
  const double timeout_;

  std::mutex mutex_;
  std::condition_variable room_came_;
  awake_clock clock_;
  std::vector<std::vector<window>> windows_;  // by callee and depth
  std::atomic<std::uint64_t> rooms_given_{0};
  std::unordered_map<std::uint64_t, std::shared_ptr<pending_call>> open_;
  std::uint64_t last_number_ = 0;
  std::optional<error> closed_by_;
  std::set<std::string> warned_of_;
};

}  // namespace lockstep::detail::rpc
