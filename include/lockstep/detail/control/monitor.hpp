// Each rank's end of the control connection: it sends heartbeats, and turns a failure of the job into an exception.
#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/control/coordinator.hpp"
#include "lockstep/detail/control/subscription.hpp"

namespace lockstep::detail {

/// Thread-safe, but for `start` and `leave`. The body of `start` is in api/runtime.ipp.
class monitor {
 public:
  monitor(int rank, int size, double timeout, notifier out)
      : rank_(rank), size_(size), timeout_(timeout), notifier_(out) {}
  monitor(const monitor&) = delete;
  monitor& operator=(const monitor&) = delete;
  ~monitor() { leave(false); }

  /// `links[r]` leads to rank r. Rank 0 has one for every rank, its own still closed; the others have only the first.
  LOCKSTEP_DETAIL_COLD void start(std::vector<control_link> links, int printing_rank = 0, int backup_printing_rank = 1);

  /// Before `start`. It borrows the agent.
  void set_report_agent(report_agent& agent) noexcept { report_ = &agent; }

  bool started() const {
    const std::lock_guard lock(mutex_);
    return started_;
  }

  double timeout_seconds() const noexcept { return timeout_; }

  /// Between this rank and the coordinator, since it called on rank 0.
  link_traffic traffic() const {
    const std::lock_guard lock(mutex_);
    return link_.traffic();
  }

  /// Also once the job has ended, and in a forked child: whenever no call can succeed.
  bool failed() const noexcept { return failed_.load(std::memory_order_acquire); }

  void throw_if_failed() const {
    if (failed()) throw cause().as_error();
  }

  /// Why the job failed, once `failed()`. It waits a moment for the coordinator to say which cause came first.
  LOCKSTEP_DETAIL_COLD fault cause() const {
    if (is_forked_) {
      return {error_kind::usage, rank_,
              "a process that it has forked called the library; only the rank itself can take part in its job"};
    }
    std::unique_lock lock(mutex_);
    if (halted_by_ && !own_fault_ && !first_cause_) return *halted_by_;
    if (std::this_thread::get_id() != watcher_) {
      changed_.wait_for(lock, std::chrono::seconds(2 * answer_wait_seconds()),
                        [this] { return first_cause_.has_value(); });
    }
    return first_cause_ ? *first_cause_ : *own_fault_;
  }

  /// Whether it has connections or threads, which a forked child does not get. A job of one can do without. For hooks.
  bool belongs_to_one_process() const noexcept { return started_ || size_ > 1; }
  /// Whether this is a forked child's copy of such a monitor.
  bool is_forked() const noexcept { return is_forked_; }

  /// After `leave`. What outlives the job throws from now on: the cause if the job failed, and else a usage error.
  LOCKSTEP_DETAIL_COLD void end() noexcept {
    const std::lock_guard lock(mutex_);
    if (first_cause_) return;
    first_cause_ =
        fault{error_kind::usage, rank_,
              "its job has ended, and a communicator, replica or checkpoint of that job was used afterwards; "
              "use them inside the body of lockstep::run, or while the lockstep::job lives"};
    failed_.store(true, std::memory_order_release);
    changed_.notify_all();
  }

  /// Fails the job on every rank. It does not wait.
  void report(const error& failure) noexcept { report(fault_of(failure, size_ > 1 ? rank_ : -1)); }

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
    changed_.notify_all();
  }

  /// `raise` for a rank that sees another give up. That one's cause is on its way, and is the better one.
  [[noreturn]] LOCKSTEP_DETAIL_COLD void raise_after_peer(const error& stand_in) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, std::chrono::seconds(answer_wait_seconds()), [this] { return failed(); });
    }
    throw_if_failed();
    raise(stand_in);
  }

  LOCKSTEP_DETAIL_COLD void report(const fault& found) noexcept {
    std::unique_lock lock(mutex_);
    // The exception that a stand-in spoke of has come late.
    if (!is_forked_ && found.thrown_on == rank_ && std::exchange(has_sent_stand_in_, false) &&
        found.text != halted_by_->text)
      warn(concat("rank ", rank_, ": its exception was: ", found.text));
    if (is_forked_ || own_fault_ || first_cause_) return;
    own_fault_ = found;
    failed_.store(true, std::memory_order_release);
    if (started_ && !released_) return post(message_kind::own_fault, encode_fault(found));
    settle(found, true);
    lock.unlock();
    on_failure_.run_once();
  }

  void warn(std::string_view text) const noexcept { notifier_.warn(text); }
  void notify_launcher(rank_notice::kind what) const noexcept { notifier_.notify(rank_, what); }

  /// Runs once, on the monitor's thread, or at once if the job has already failed.
  [[nodiscard]] subscription on_failure(std::function<void()> callback) { return {on_failure_, std::move(callback)}; }

  /// Runs about every 100 ms on the monitor's thread until the job fails. What it throws fails the job.
  [[nodiscard]] subscription on_tick(std::function<void()> callback) {
    if (size_ == 1 && !is_forked_) start(std::vector<control_link>(1));
    return {on_tick_, std::move(callback)};
  }

  /// The log of a new group, which heartbeats then report until it is closed.
  std::shared_ptr<call_log> open_log(const group_identity& identity, std::string label) {
    if (is_forked_) throw_if_failed();
    auto log = std::make_shared<call_log>(identity, std::move(label), serials_);
    const std::lock_guard lock(mutex_);
    if (identity.size > 1) logs_.push_back(log);
    return log;
  }

  /// Copies that last as long as the job. Calls point at them, and a failure's history quotes calls of groups that are
  /// gone.
  LOCKSTEP_DETAIL_COLD std::vector<const char*> keep_names(const std::vector<std::string>& names) {
    const std::lock_guard lock(mutex_);
    std::vector<const char*> kept;
    kept.reserve(names.size());
    for (const std::string& name : names) kept.push_back(names_.keep(name));
    return kept;
  }

  /// Where ranks are threads: the calling thread runs this rank's body.
  void set_rank_thread() {
    const std::lock_guard lock(mutex_);
    rank_thread_ = this_thread_id();
  }

  /// Takes an encoded `path_claim`. The coordinator judges it before this rank's next exchange.
  void claim(std::string_view bytes) {
    const std::lock_guard lock(mutex_);
    if (started_ && !failed()) post(message_kind::claim, bytes);
  }

  /// For the call that `log` has entered last, in a group of more than one. Blocks until the coordinator has every
  /// member's part, and gives the parts that this member is to hear.
  LOCKSTEP_DETAIL_COLD std::vector<std::string> exchange(const call_log& log, exchange_shape shape,
                                                         std::string_view part) {
    std::unique_lock lock(mutex_);
    if (!failed()) {
      if (!started_) {
        throw error(error_kind::launch,
                    "the ranks of this mpirun job are on several hosts and have not met: export MASTER_ADDR "
                    "(rank 0's host) to every rank, or call lockstep::mpi::connect or lockstep::mpi::meet first");
      }
      wire_writer out;
      out.put(log.identity()).put(log.last().running_hash).put(shape).put_text(part);
      post(message_kind::contribution, out.bytes());
      for (std::vector<std::string> parts;; changed_.wait(lock)) {
        if (take_outcome(log.identity().id, parts)) return parts;
        if (first_cause_) break;
      }
    }
    lock.unlock();
    throw cause().as_error();
  }

  /// Tells the others that this rank is done. Rank 0 always waits for them, since it holds the coordinator.
  /// `last_records` are for its report.
  LOCKSTEP_DETAIL_COLD void leave(bool wait_for_all, std::string_view last_records = {}) noexcept {
    if (thread_.joinable()) {
      {
        const std::lock_guard lock(mutex_);
        if (!failed())
          post(message_kind::leaving, concat(wire_writer().put(wait_for_all || rank_ == 0).bytes(), last_records));
      }
      thread_.join();
    }
    link_.close();
    if (hub_thread_.joinable()) hub_thread_.join();
  }

 private:
  /// How long a rank that has reported a fault waits for the first cause before it takes its own for that.
  int answer_wait_seconds() const noexcept { return 2 + size_ / 1024; }

  /// With the mutex held. Appends the parts that have arrived for a group, and says whether those are all.
  LOCKSTEP_DETAIL_COLD bool take_outcome(std::uint64_t group, std::vector<std::string>& parts) {
    for (auto each = outcomes_.begin(); each != outcomes_.end();) {
      wire_reader in(each->body);
      if (in.get<std::uint64_t>() != group) {
        ++each;
        continue;
      }
      const bool continues = in.get<bool>();
      while (!in.done()) parts.emplace_back(in.get_text());
      each = outcomes_.erase(each);
      if (!continues) return true;
    }
    return false;
  }

  /// With the mutex held.
  LOCKSTEP_DETAIL_COLD std::string status() {
    rank_status news;
    news.rank_thread = rank_thread_;
    if (lists_threads_) news.threads = take_thread_census();
    for (auto log = logs_.begin(); log != logs_.end();) {
      std::optional<group_status> group = (*log)->report();
      log = group && group->closed ? logs_.erase(log) : std::next(log);
      if (group) news.groups.push_back(std::move(*group));
    }
    return encode_status(news);
  }

  /// With the mutex held. A status goes first, so that the coordinator judges the message on current facts.
  void post(message_kind kind, std::string_view body) {
    link_.send(message_kind::status, status());
    link_.send(kind, body);
    if (link_.backlogged()) ::eventfd_write(wake_.get(), 1);
  }

  /// With the mutex held.
  void settle(const fault& found, bool print_here, bool has_lost_coordinator = false) {
    if (first_cause_) return;
    if (report_ != nullptr) report_->note_failure(found, has_lost_coordinator);
    notifier_.tell(found, print_here);
    first_cause_ = found;
    failed_.store(true, std::memory_order_release);
    changed_.notify_all();
  }

  LOCKSTEP_DETAIL_COLD void watch() noexcept {
    awake_clock clock;
    std::unique_lock lock(mutex_);
    for (double now = 0, next_beat = 0, parent_seen = 0; !first_cause_ && !released_;) {
      // Only a hang-up is of interest on the launcher's socket.
      std::array<pollfd, 3> watched{link_.interest(), pollfd{wake_.get(), POLLIN, 0},
                                    pollfd{failed() ? -1 : notifier_.launcher_socket, 0, 0}};
      lock.unlock();
      poll_for(watched.data(), watched.size(), next_beat - now);
      now = clock.now();
      if (eventfd_t count = 0; watched[1].revents != 0) ::eventfd_read(wake_.get(), &count);
      // A signal to the whole process group may end the parent before the handler here has run.
      if (!notifier_.has_lost_parent()) parent_seen = now;
      if (now - parent_seen > 0.5 || (watched[2].revents & POLLHUP) != 0)
        report(error(error_kind::rank_lost, "its launcher has died"));
      const bool beat = now >= next_beat;
      if (beat) {
        next_beat = now + heartbeat_seconds;
        tick();
      }
      lock.lock();
      try {
        exchange_messages(now, beat);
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
      report(fault_of(failure, rank_));
    }
  }

  LOCKSTEP_DETAIL_COLD void exchange_messages(double now, bool ticks) {
    link_.flush();
    while (auto message = link_.receive()) {
      heard_ = now;
      warned_ = false;
      handle(*message);
      if (first_cause_ || released_) return;
    }
    if (ticks && now >= next_status_ && !link_.backlogged()) {
      // Less half a tick, so that a job which is small enough sends one at every tick.
      next_status_ = now + heartbeat_seconds_for(size_, timeout_) - heartbeat_seconds / 2;
      link_.send(message_kind::status, status());
    }
    if (ticks && report_ != nullptr) serve_report(now);
    if (!halted_by_) running_at_ = now;
    if (!own_fault_) healthy_at_ = now;
    if (!own_fault_ && now - running_at_ > 1) {
      own_fault_ = halted_by_;
      has_sent_stand_in_ = true;
      post(message_kind::own_fault, encode_fault(*own_fault_));
    }
    if (!link_.open()) return lose_coordinator(error_kind::rank_lost, death_causes);
    if (now - healthy_at_ > answer_wait_seconds()) return settle(*own_fault_, true);
    if (now - heard_ < patience_for(timeout_)) return;
    const std::string silence = concat("has not answered for ", seconds_text(now - heard_), ": ", silence_causes);
    if (now - heard_ >= timeout_) return lose_coordinator(error_kind::timeout, silence + deadline_hint);
    if (!std::exchange(warned_, true) && notifier_.prints(rank_, fault{error_kind::timeout, 0, {}, true})) {
      warn(concat("warning: rank 0: ", silence, notifier_.outlook(timeout_)));
    }
  }

  /// With the mutex held. If a step is in the way, the next tick tries again.
  LOCKSTEP_DETAIL_COLD void send_records() {
    const std::optional<std::string> records = report_->records_for(asking_run_);
    if (!records) return;
    asking_run_ = 0;
    if (records->size() <= largest_control_message) link_.send(message_kind::records, *records);
  }

  /// With the mutex held.
  LOCKSTEP_DETAIL_COLD void serve_report(double now) {
    if (asking_run_ != 0) send_records();
    if (now - heard_ < quiet_seconds_for(size_, timeout_) || !report_->stands_in()) return;
    standstill own;
    own.silent_ranks = {0};
    for (const auto& log : logs_) {
      const std::vector<logged_call> waiting = log->peek(0).progress.waiting;
      if (waiting.empty()) continue;
      own.waits.push_back(open_wait::in(waiting[0].made, log->label()));
      own.waits.back().ranks = {rank_};
    }
    report_->note_silent_coordinator(own);
  }

  LOCKSTEP_DETAIL_COLD void handle(control_message& message) {
    switch (message.kind) {
      case message_kind::heartbeat: lists_threads_ = wire_reader(message.body).get<bool>(); break;
      case message_kind::status_request: link_.send(message_kind::last_status, status()); break;
      case message_kind::records_request:
        wire_reader::require(report_ != nullptr);
        asking_run_ = wire_reader(message.body).get<std::uint64_t>();
        send_records();
        break;
      case message_kind::outcome:
        outcomes_.push_back(std::move(message));
        changed_.notify_all();
        break;
      case message_kind::job_failed: {
        const fault found = decode_fault(message.body);
        // The coordinator has printed it for those that share rank 0's stderr.
        settle(found, notifier_.printing_rank != 0 && notifier_.prints(rank_, found));
        break;
      }
      case message_kind::released:
        released_ = true;
        if (own_fault_) settle(*own_fault_, true);
        break;
      default: wire_reader::require(false);
    }
  }

  /// Without the coordinator, a rank knows only its own calls.
  LOCKSTEP_DETAIL_COLD void lose_coordinator(error_kind kind, const std::string& text) {
    fault found{kind, 0, text, true};
    call_history last;
    for (const auto& log : logs_) last.add(log->peek(call_history::calls_shown).calls, log->label());
    for (const auto& log : logs_) last.mark_waiting(log->peek(0).progress.waiting, log->label());
    if (!last.empty()) found.text += concat("\n  last calls of rank ", rank_, ":", last.text());
    settle(found, notifier_.prints(rank_, found), true);
  }

  const int rank_;
  const int size_;
  const double timeout_;
  notifier notifier_;
  std::atomic<bool> failed_{false};
  std::atomic<std::uint64_t> serials_{0};
  callback_list on_failure_;
  callback_list on_tick_;
  report_agent* report_ = nullptr;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  control_link link_;
  file_names names_;
  std::list<std::shared_ptr<call_log>> logs_;
  int rank_thread_ = 0;
  bool lists_threads_ = false;
  std::optional<fault> halted_by_;
  std::optional<fault> own_fault_;
  std::optional<fault> first_cause_;
  std::list<control_message> outcomes_;
  std::uint64_t asking_run_ = 0;  // while a request for records is open
  double heard_ = 0;
  double next_status_ = 0;
  double running_at_ = 0;
  double healthy_at_ = 0;
  bool has_sent_stand_in_ = false;
  bool warned_ = false;
  bool started_ = false;
  bool released_ = false;
  std::thread::id watcher_;

  unique_fd wake_;
  std::unique_ptr<coordinator> coordinator_;
  std::thread hub_thread_;
  std::thread thread_;

  bool is_forked_ = false;
  fork_hook on_fork_{[this] {
    renew(mutex_, changed_, hub_thread_, thread_);
    notifier_.launcher_socket = -1;
    is_forked_ = belongs_to_one_process();
    if (is_forked_) failed_ = true;
  }};
};

}  // namespace lockstep::detail
