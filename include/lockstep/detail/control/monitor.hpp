// Each rank's end of the control connection: it sends heartbeats, and turns the verdict into an exception.
#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "lockstep/detail/control/coordinator.hpp"
#include "lockstep/detail/control/subscription.hpp"

namespace lockstep::detail {

/// Thread-safe, but for `start` and `leave`.
class monitor {
 public:
  monitor(const call_log& calls, int rank, int size, double timeout, voice out)
      : calls_(calls), rank_(rank), size_(size), timeout_(timeout), voice_(out) {}
  monitor(const monitor&) = delete;
  monitor& operator=(const monitor&) = delete;
  ~monitor() { leave(false); }

  /// Rank 0 passes its links to ranks 1 and up, in order; another rank passes its link to rank 0.
  void start(std::vector<control_link> links, int speaker = 0, int deputy = 1) {
    const std::lock_guard lock(mutex_);
    if (started_ || verdict_) return;
    voice_.speaker = speaker;
    voice_.deputy = deputy;
    wake_ = checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event descriptor");
    if (rank_ == 0) {
      fd_pair ends = make_socket_pair();
      link_ = control_link(std::move(ends.first));
      links.emplace(links.begin(), std::move(ends.second));
      coordinator_ = std::make_unique<coordinator>(std::move(links), timeout_, voice_);
      hub_thread_ = start_service_thread("lockstep-hub", [this] { coordinator_->serve(); });
    } else {
      link_ = std::move(links.front());
    }
    thread_ = start_service_thread("lockstep-watch", [this] { watch(); });
    watcher_ = thread_.get_id();
    started_ = true;
  }

  bool started() const {
    const std::lock_guard lock(mutex_);
    return started_;
  }

  double timeout_seconds() const noexcept { return timeout_; }

  bool failed() const noexcept { return failed_.load(std::memory_order_acquire); }

  void throw_if_failed() const {
    if (failed()) throw cause().as_error();
  }

  /// Why the job failed, once `failed()`. It waits a moment for the coordinator to say which cause came first.
  LOCKSTEP_DETAIL_COLD fault cause() const {
    std::unique_lock lock(mutex_);
    if (halted_by_ && !complaint_ && !verdict_) return *halted_by_;
    if (std::this_thread::get_id() != watcher_) {
      changed_.wait_for(lock, std::chrono::seconds(2 * verdict_wait_seconds), [this] { return verdict_.has_value(); });
    }
    return verdict_ ? *verdict_ : *complaint_;
  }

  /// Fails the job on every rank. It does not wait.
  void report(const error& failure) noexcept { complain(fault_of(failure, size_ > 1 ? rank_ : -1)); }

  /// Fails the job, then throws its first cause, which may be another.
  [[noreturn]] void raise(const error& failure) {
    report(failure);
    throw cause().as_error();
  }

  /// Ends this rank's waits while an exception is on its way to `job.fail`, whose text is the better cause.
  /// If none is reported within a second, `stand_in` is.
  void halt(const error& stand_in) noexcept {
    const std::lock_guard lock(mutex_);
    if (failed()) return;
    halted_by_ = fault_of(stand_in, rank_);
    failed_.store(true, std::memory_order_release);
  }

  void complain(const fault& found) noexcept {
    std::unique_lock lock(mutex_);
    if (complaint_ || verdict_) return;
    complaint_ = found;
    failed_.store(true, std::memory_order_release);
    if (started_ && !released_) return post(message_kind::complaint, encode_fault(found));
    settle(found, true);
    lock.unlock();
    on_failure_.run_once();
  }

  void warn(std::string_view text) const noexcept { voice_.warn(text); }

  /// Runs once, on the monitor's thread, or at once if the job has already failed.
  [[nodiscard]] subscription on_failure(std::function<void()> callback) { return {on_failure_, std::move(callback)}; }

  /// Runs about every 100 ms on the monitor's thread until the job fails. What it throws fails the job.
  [[nodiscard]] subscription on_tick(std::function<void()> callback) {
    if (size_ == 1) start({});
    return {on_tick_, std::move(callback)};
  }

  /// Collective. Returns once every rank is known to have made the same calls up to here.
  void verify_calls() {
    if (size_ == 1) return throw_if_failed();
    exchange(exchange_kind::verify, wire_writer().put(calls_.last().running_hash).bytes());
  }

  /// Collective, one at a time. Blocks until the coordinator has every rank's part, and returns its answer.
  control_message exchange(exchange_kind kind, std::string_view part, int descriptor = -1) {
    std::unique_lock lock(mutex_);
    if (!failed()) {
      if (!started_) {
        throw error(error_kind::launch,
                    "the ranks of this mpirun job are on several hosts and have not met: export MASTER_ADDR "
                    "(rank 0's host) to every rank, or call lockstep::mpi::connect or lockstep::mpi::meet first");
      }
      post(message_kind::contribution, wire_writer().put(kind).put_text(part).bytes(), descriptor);
      changed_.wait(lock, [this] { return outcome_ || verdict_; });
      if (outcome_) return *std::exchange(outcome_, std::nullopt);
    }
    lock.unlock();
    throw cause().as_error();
  }

  /// Tells the others that this rank is done. Rank 0 always waits for them, since it holds the coordinator.
  /// It gets each rank's `words`.
  std::vector<std::string> leave(bool wait_for_all, std::string_view words = {}) noexcept {
    if (thread_.joinable()) {
      {
        const std::lock_guard lock(mutex_);
        if (!failed())
          post(message_kind::leaving, concat(wire_writer().put(wait_for_all || rank_ == 0).bytes(), words));
      }
      thread_.join();
    }
    link_.close();
    if (hub_thread_.joinable()) hub_thread_.join();
    return coordinator_ ? coordinator_->take_parting_words() : std::vector<std::string>();
  }

 private:
  /// How long a rank that has complained waits for the verdict before it trusts its own.
  static constexpr int verdict_wait_seconds = 2;

  /// With the mutex held. A status goes first, so that the coordinator judges the message on current facts.
  void post(message_kind kind, std::string_view body, int descriptor = -1) {
    link_.send(message_kind::status, encode_status(calls_, reported_));
    link_.send(kind, body, descriptor);
    if (link_.backlogged()) ::eventfd_write(wake_.get(), 1);
  }

  /// With the mutex held.
  void settle(const fault& found, bool aloud) {
    if (verdict_) return;
    voice_.tell(found.as_error().what(), aloud);
    verdict_ = found;
    failed_.store(true, std::memory_order_release);
    changed_.notify_all();
  }

  void watch() noexcept {
    awake_clock clock;
    std::unique_lock lock(mutex_);
    for (double now = 0, next_beat = 0; !verdict_ && !released_;) {
      // Only a hang-up is of interest on the launcher's socket.
      std::array<pollfd, 3> watched{link_.interest(), pollfd{wake_.get(), POLLIN, 0},
                                    pollfd{failed() ? -1 : voice_.launcher_socket, 0, 0}};
      lock.unlock();
      poll_for(watched.data(), watched.size(), next_beat - now);
      now = clock.now();
      if (eventfd_t count = 0; watched[1].revents != 0) ::eventfd_read(wake_.get(), &count);
      const bool orphaned = voice_.launcher_process != 0 && ::getppid() != voice_.launcher_process;
      if (orphaned || (watched[2].revents & POLLHUP) != 0)
        report(error(error_kind::rank_lost, "its launcher has died"));
      const bool beat = now >= next_beat;
      if (beat) {
        next_beat = now + heartbeat_seconds;
        tick();
      }
      lock.lock();
      try {
        converse(now, beat);
      } catch (const std::exception& failure) {
        settle(fault_of(failure, rank_), true);
      }
    }
    link_.close();
    lock.unlock();
    if (failed()) on_failure_.run_once();
  }

  void tick() noexcept {
    try {
      if (!failed()) on_tick_.run();
    } catch (const std::exception& failure) {
      complain(fault_of(failure, rank_));
    }
  }

  void converse(double now, bool beat) {
    link_.flush();
    while (auto message = link_.receive()) {
      heard_ = now;
      warned_ = false;
      handle(*message);
      if (verdict_ || released_) return;
    }
    if (beat && !link_.backlogged()) link_.send(message_kind::status, encode_status(calls_, reported_));
    if (!halted_by_) running_at_ = now;
    if (!complaint_) healthy_at_ = now;
    if (!complaint_ && now - running_at_ > 1) post(message_kind::complaint, encode_fault(*(complaint_ = halted_by_)));
    if (!link_.open()) return lose_coordinator(error_kind::rank_lost, death_causes);
    if (now - healthy_at_ > verdict_wait_seconds) return settle(*complaint_, true);
    if (now - heard_ < patience_for(timeout_)) return;
    const std::string silence = concat("has not answered for ", seconds_text(now - heard_), ": ", silence_causes);
    if (now - heard_ >= timeout_) return lose_coordinator(error_kind::timeout, silence + deadline_hint);
    if (!std::exchange(warned_, true) && voice_.speaks(rank_, fault{error_kind::timeout, 0, {}, true})) {
      warn(concat("warning: rank 0: ", silence, "; the job fails after ", seconds_text(timeout_)));
    }
  }

  void handle(control_message& message) {
    switch (message.kind) {
      case message_kind::heartbeat: break;
      case message_kind::status_request: link_.send(message_kind::last_status, encode_status(calls_, reported_)); break;
      case message_kind::outcome:
        outcome_ = std::move(message);
        changed_.notify_all();
        break;
      case message_kind::verdict: {
        const fault found = decode_fault(message.body);
        // The coordinator has spoken for those that share rank 0's stderr.
        settle(found, voice_.speaker != 0 && voice_.speaks(rank_, found));
        break;
      }
      case message_kind::released:
        released_ = true;
        if (complaint_) settle(*complaint_, true);
        break;
      default: wire_reader::require(false);
    }
  }

  /// Without the coordinator, a rank knows only its own calls.
  void lose_coordinator(error_kind kind, const std::string& text) {
    fault found{kind, 0, text, true};
    if (const auto last = calls_.recent(calls_shown); !last.empty()) {
      found.text += concat("\n  last calls of rank ", rank_, ":", list_calls(last, calls_.waiting_in()));
    }
    settle(found, voice_.speaks(rank_, found));
  }

  const call_log& calls_;
  const int rank_;
  const int size_;
  const double timeout_;
  voice voice_;
  std::atomic<bool> failed_{false};
  callback_list on_failure_;
  callback_list on_tick_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  control_link link_;
  std::uint64_t reported_ = 0;
  std::optional<fault> halted_by_;
  std::optional<fault> complaint_;
  std::optional<fault> verdict_;
  std::optional<control_message> outcome_;
  double heard_ = 0;
  double running_at_ = 0;
  double healthy_at_ = 0;
  bool warned_ = false;
  bool started_ = false;
  bool released_ = false;
  std::thread::id watcher_;

  unique_fd wake_;
  std::unique_ptr<coordinator> coordinator_;
  std::thread hub_thread_;
  std::thread thread_;
};

}  // namespace lockstep::detail
