// Starts one host's ranks once, watches them, and ends them all when the job fails.
#pragma once

#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/launch/child.hpp"
#include "lockstep/detail/launch/descendants.hpp"
#include "lockstep/detail/launch/other_hosts.hpp"
#include "lockstep/detail/launch/outcome.hpp"
#include "lockstep/detail/launch/regrouping.hpp"

namespace lockstep::detail {

/// One start of the ranks.
class launch_attempt {
 public:
  LOCKSTEP_DETAIL_COLD launch_attempt(const launch_plan& plan, const signal_inbox& signals, int restarts, met_hosts met)
      : plan_(plan),
        place_(met.place),
        master_address_(met.master_address),
        restarts_(restarts),
        signals_(signals),
        causes_(make_socket_pair(SOCK_SEQPACKET)),
        regrouping_(regrouping_for(met)),
        others_(std::move(met.links), met.place.index == 0) {
    try {
      for (std::size_t local = 0; local < places_.size(); ++local) ranks_.push_back(start_rank(local, rank_of(local)));
    } catch (const std::exception& failure) {
      tell_other_hosts(failure.what());
      signal_all(SIGKILL);
      for (const rank_process& rank : ranks_) ::waitpid(rank.pid, nullptr, 0);
      throw;
    }
  }

  launch_attempt(const launch_attempt&) = delete;
  launch_attempt& operator=(const launch_attempt&) = delete;

  /// Blocks until every rank has ended and its output has been passed on.
  LOCKSTEP_DETAIL_COLD launch_result wait() {
    while (running_ > 0 || is_busy_behind_scripts() || (regrouping_ && regrouping_->must_stay())) attend();
    if (regrouping_) {
      regrouping_->conclude();
      heed_regrouping();
    }
    kill_at_.reset();
    deal_with_descendants();
    for (line_relay& relay : relays_) relay.finish(out_);
    hear_ranks();
    const bool restarts_whole = !regrouping_ || regrouping_->allows_restart();
    if (!failed_ && !interrupted() && restarts_whole) wait_for_other_hosts();
    if (failed_ && (!interrupted() || expects_saving())) {
      if (!told_) tell();
      const std::string explanation = outcome_.explanation();
      if (buried_) out_.notice("the first cause was: " + explanation.substr(0, explanation.find('\n')));
    }
    while (!out_.empty() && !interrupted()) attend();
    handle_signals();
    launch_result result{outcome_.status(), false, call_statuses_,
                         interruption_,     {},    regrouping_ ? regrouping_->speaks_for_job() : place_.index == 0};
    if (failed_ && (!interrupted() || expects_saving())) result.failure = outcome_.explanation();
    for (const rank_process& rank : ranks_) result.calls.resize(std::min(result.calls.size(), rank.run_calls));
    if (!interrupted()) {
      if (failed_ || out_.has_lost_output()) result.status = std::max(result.status, 1);
      result.may_restart = failed_ && restarts_whole && place_.may_restart != 0 &&
                           restarts_ < plan_.hosts.max_restarts && out_.has_reader(STDOUT_FILENO);
      return result;
    }
    out_.notice(concat("stopped by ", signal_text(interruption_)));
    for (const double end = clock_.now() + unwind_seconds; !out_.empty() && clock_.now() < end;) attend();
    result.status = 128 + interruption_;
    return result;
  }

 private:
  /// Survivors get this long to throw, unwind and exit by themselves, then as long as after Ctrl-C.
  static constexpr double unwind_seconds = 1;
  static constexpr double short_grace_seconds = 2;

  struct rank_process {
    int number;  ///< Its rank, in the last job that it was given.
    int first_local_rank;
    int restarts;
    pid_t pid = 0;  ///< 0 once ended.
    double stopped_since = 0;
    int joins = 0;  ///< How many jobs it has begun to join.
    bool waits_to_join = false;
    bool is_rank_itself = false;  ///< Known not to be a script with the rank behind it.
    pid_t session = 0;            ///< If it has its own.
    int status = 0;
    std::size_t run_calls = 0;
    std::vector<std::size_t> relays = {};  // NOLINT(readability-redundant-member-init): it is left out of a list
  };

  bool interrupted() const noexcept { return interruption_ != 0; }
  /// Then a failure after the signal is news: the work has not been saved.
  bool expects_saving() const noexcept { return interruption_ == SIGTERM && ranks_catch_sigterm_; }
  bool own_sessions() const noexcept { return static_cast<bool>(plan_.output); }
  int rank_of(std::size_t local) const noexcept { return place_.first_rank + static_cast<int>(local); }

  /// No other attempt has the same, so it also marks all that these ranks start.
  std::string socket_setting() const {
    return concat("LOCKSTEP_LAUNCHER_SOCKET=", name_launcher_socket(causes_.second.get()));
  }

  /// Of all ranks, or only of those that may be scripts.
  LOCKSTEP_DETAIL_COLD std::vector<pid_t> descendants(bool only_behind_scripts) const {
    std::vector<pid_t> sessions;
    if (!own_sessions() && !only_behind_scripts) sessions.push_back(::getsid(0));
    for (const rank_process& rank : ranks_) {
      if (own_sessions() && !(only_behind_scripts && rank.is_rank_itself)) sessions.push_back(rank.session);
    }
    return find_descendants(sessions, socket_setting());
  }

  /// A signal ends a script without `exec` at once, and the grace is for the rank behind it.
  bool is_busy_behind_scripts() {
    return interrupted() && kill_at_ && clock_.now() < *kill_at_ + short_grace_seconds && !descendants(true).empty();
  }

  /// After a job that was cut short, nothing stays. After one that finished, a process may be meant to.
  LOCKSTEP_DETAIL_COLD void deal_with_descendants() {
    std::vector<pid_t> left = descendants(false);
    if (!failed_ && !interrupted() && (outcome_.status() == 0 || outcome_.status() == stopped_status)) {
      // Many end by themselves once their rank has.
      for (int turn = 0; turn < 25 && !left.empty(); ++turn, left = descendants(false)) pause_for(0.01);
      if (left.empty()) return;
      return out_.notice(concat("warning: the ranks have left ", counted(left.size(), "program"),
                                " running, such as process ", left.front(), "; a rank should wait for what it starts"));
    }
    for (const double end = clock_.now() + short_grace_seconds; !left.empty() && clock_.now() < end;) {
      for (const pid_t pid : left) ::kill(pid, SIGKILL);
      pause_for(0.002);
      left = descendants(false);
    }
  }

  std::optional<output_route> route_of(int stream, const rank_process& rank, int local_rank) const {
    return plan_.output ? plan_.output({stream, rank.number, local_rank, rank.restarts, rank.first_local_rank})
                        : std::nullopt;
  }

  /// The pipe's end for the rank, or nothing if it is to write to `stream` itself.
  LOCKSTEP_DETAIL_COLD unique_fd relay(int stream, rank_process& rank) {
    auto route = route_of(stream, rank, rank.first_local_rank);
    if (!route) return {};
    fd_pair pipe = make_pipe();
    rank.relays.push_back(relays_.size());
    relays_.emplace_back(std::move(pipe.first), stream, std::move(*route));
    return std::move(pipe.second);
  }

  LOCKSTEP_DETAIL_COLD rank_process start_rank(std::size_t local, int number) {
    rank_process rank{number, static_cast<int>(local), restarts_};
    const unique_fd output = relay(STDOUT_FILENO, rank);
    const unique_fd errors = relay(STDERR_FILENO, rank);
    const unique_fd survival = regrouping_ ? regrouping_->slots().open_socket(local) : unique_fd();
    const launcher_share share{plan_.bind && may_bind() ? places_[local].cpus : std::vector<int>(), cpus_,
                               environment_reader().text("OMP_NUM_THREADS").empty() ? places_[local].threads : 0};
    auto variables = rank_variables(plan_, place_, master_address_, rank.first_local_rank, share, restarts_);
    variables.push_back(socket_setting());
    variables.push_back(concat(survival_socket_variable, "=", name_launcher_socket(survival.get())));
    rank.session = rank.pid = start_child({plan_.program,
                                           plan_.arguments,
                                           std::move(variables),
                                           share.cpus,
                                           output.get(),
                                           errors.get(),
                                           {causes_.second.get(), survival.get()},
                                           own_sessions()});
    ++running_;
    return rank;
  }

  LOCKSTEP_DETAIL_COLD std::unique_ptr<regrouping> regrouping_for(met_hosts& met) {
    if (plan_.hosts.min_ranks == 0) return nullptr;
    process_controls controls;
    controls.kill = [this](std::size_t local) { kill_with_script(ranks_[local]); };
    controls.replace = [this](std::size_t local) {
      if (restarts_ >= plan_.hosts.max_restarts) return 0;
      ++restarts_;
      ranks_[local] = start_rank(local, ranks_[local].number);
      return restarts_;
    };
    controls.renumber = [this](std::size_t local, int number, int local_rank) {
      rank_process& rank = ranks_[local];
      rank.number = number;
      has_plain_job_ = false;
      for (const std::size_t at : rank.relays)
        relays_[at].reroute(route_of(relays_[at].stream(), rank, local_rank).value_or(output_route()), out_);
    };
    return std::make_unique<regrouping>(plan_, met, std::move(controls),
                                        [this](std::string_view text) { out_.notice(text); });
  }

  /// A script may have put the rank in a process group of its own, as `timeout` does.
  LOCKSTEP_DETAIL_COLD void kill_with_script(const rank_process& rank) const {
    if (rank.pid != 0) ::kill(-rank.pid, SIGKILL);
    if (rank.is_rank_itself) return;
    for (const pid_t pid : find_descendants({rank.session}, socket_setting())) ::kill(pid, SIGKILL);
  }

  bool can_lose_rank() const noexcept { return regrouping_ && regrouping_->goes_on() && !has_plain_job_; }

  LOCKSTEP_DETAIL_COLD void heed_regrouping() {
    regrouping_->attend();
    const std::vector<process_end> lost = regrouping_->slots().lost_ends();
    if (failed_ || (regrouping_->failure().empty() && (!has_plain_job_ || lost.empty()))) return;
    if (!regrouping_->failure().empty()) outcome_.note_cause(regrouping_->failure());
    for (const process_end& end : lost) outcome_.note_end(end);
    begin_failure();
  }

  LOCKSTEP_DETAIL_COLD void attend() {
    std::vector<pollfd> watched;
    watched.reserve(relays_.size() + 3);
    for (const line_relay& relay : relays_) watched.push_back(relay.interest(out_));
    watched.push_back({signals_.descriptor(), POLLIN, 0});
    watched.push_back({causes_.first.get(), POLLIN, 0});
    watched.push_back(out_.interest());
    if (regrouping_) regrouping_->add_interest(watched);
    others_.add_interest(watched);
    poll_for(watched.data(), watched.size(), 0.05);
    out_.flush();
    for (std::size_t i = 0; i < relays_.size(); ++i) {
      if (watched[i].revents != 0 && relays_[i].pump(out_)) buried_ = told_;
    }
    handle_signals();
    others_.hear(watched);
    if (!others_.interruption().empty() && !can_lose_rank()) outcome_.note_cause(others_.interruption());
    reap();
    hear_ranks();
    heed_other_hosts();
    watch_stops();
    if (regrouping_) heed_regrouping();
    find_absentee();
    escalate();
  }

  void signal_all(int number) const {
    std::vector<pid_t> orphaned;
    for (const rank_process& rank : ranks_) {
      if (rank.pid != 0) ::kill(own_sessions() ? -rank.pid : rank.pid, number);
      if (rank.pid == 0 && own_sessions() && !rank.is_rank_itself) orphaned.push_back(rank.session);
    }
    for (const pid_t pid : find_descendants(orphaned, socket_setting())) ::kill(pid, number);
  }

  void handle_signals() {
    while (const auto signal = signals_.next()) handle(*signal);
  }

  LOCKSTEP_DETAIL_COLD void handle(const signal_inbox::arrival& signal) {
    if (signal.number == SIGCHLD || signal.number == SIGPIPE || signal.number == SIGXFSZ) return;
    if (signal.number == SIGTSTP) {
      signal_all(SIGSTOP);
      ::raise(SIGSTOP);
      return signal_all(SIGCONT);
    }
    if (signal.number == SIGINT || signal.number == SIGQUIT)
      others_.tell_interruption(concat("the launcher of ", own_host(), " was stopped by ", signal_text(signal.number)));
    if (own_sessions() || signal.from_terminal == 0) signal_all(signal.number);
    if (signal.number == SIGUSR1 || signal.number == SIGUSR2) return;
    signal_all(SIGCONT);
    const bool patient = signal.number == SIGTERM || signal.number == SIGHUP;
    // A second Ctrl-C means now. A second SIGTERM does not: `timeout` and schedulers send to the group as well.
    if (interrupted()) {
      if (!patient) kill_at_ = clock_.now();
      return;
    }
    if (failed_ && !told_) tell();
    interruption_ = signal.number;
    if (regrouping_) regrouping_->withdraw();
    terminate_at_.reset();
    // After a failure there is nothing to save, and the ranks may have been given less.
    if (!kill_at_) kill_at_ = clock_.now() + (patient ? plan_.shutdown_seconds : short_grace_seconds);
  }

  void begin_failure() {
    if (std::exchange(failed_, true) || interrupted()) return;
    terminate_at_ = clock_.now() + unwind_seconds;
    tell_other_hosts(outcome_.explanation());
  }

  std::string own_host() const { return concat("host ", place_.index, " (", this_host_name(), ")"); }

  /// Where hosts may be put out, only those that are still in must be heard.
  void tell_other_hosts(const std::string& cause) {
    const std::string text = concat(own_host(), " reports: ", cause);
    regrouping_ ? regrouping_->fail(cause, text) : others_.tell_failure(text);
  }

  LOCKSTEP_DETAIL_COLD void heed_other_hosts() {
    if (failed_ || interrupted()) return;
    const std::string news = others_.failure().empty() ? others_.absence_from(awaited_job()) : others_.failure();
    if (news.empty()) return;
    outcome_.note_finding(news);
    failed_elsewhere_ = true;
    begin_failure();
  }

  /// A rank elsewhere may yet fail, and then all hosts restart. Without a restart left, each host's status is its own.
  LOCKSTEP_DETAIL_COLD void wait_for_other_hosts() {
    if (place_.index != 0) others_.leave();
    const double end = clock_.now() + plan_.timeout_seconds;
    while (place_.may_restart != 0 && outcome_.status() == 0 && !others_.have_left() && !failed_ && !interrupted()) {
      if (clock_.now() >= end) {
        out_.notice(concat("warning: other hosts' ranks still run ", seconds_text(plan_.timeout_seconds),
                           " after this host's ended; it leaves, so the job cannot restart", deadline_hint));
        break;
      }
      attend();
    }
    if (place_.index == 0 && !failed_) others_.leave();
  }

  LOCKSTEP_DETAIL_COLD void hear_ranks() {
    std::array<char, 2 * fault::longest_text> text;
    for (ssize_t got = 0; (got = ::recv(causes_.first.get(), text.data(), text.size(), MSG_DONTWAIT)) > 0;) {
      if (rank_notice notice; got == sizeof notice && text[0] == 0) {
        std::memcpy(&notice, text.data(), sizeof notice);
        const auto local = static_cast<std::size_t>(notice.rank - rank_of(0));
        if (notice.what == rank_notice::kind::catches_sigterm) ranks_catch_sigterm_ = true;
        if (local < ranks_.size()) note(notice, ranks_[local]);
        continue;
      }
      // Once we have begun to end ranks, what they report is our own doing.
      // So is another launcher's ending of the ranks that ours wait for.
      if (!told_ && (!failed_elsewhere_ || awaited_job() == 0))
        outcome_.note_cause({text.data(), static_cast<std::size_t>(got)});
      begin_failure();
    }
  }

  LOCKSTEP_DETAIL_COLD void note(const rank_notice& notice, rank_process& rank) {
    switch (notice.what) {
      case rank_notice::kind::joining:
        rank.waits_to_join = notice.waiting != 0;
        rank.joins += notice.waiting;
        rank.is_rank_itself = notice.value != 0;
        if (regrouping_ && rank.waits_to_join && !std::exchange(has_plain_job_, true)) {
          out_.notice(
              "warning: --min-ranks has no effect, and the job stops if it loses a rank: this program does not "
              "set job_options::survive for lockstep::run");
        }
        break;
      case rank_notice::kind::catches_sigterm: break;
      case rank_notice::kind::calls_run:
        if (rank.run_calls > 0 && call_statuses_[rank.run_calls - 1] == 0) {
          call_statuses_[rank.run_calls - 1] = notice.value;
        }
        call_statuses_.resize(std::max(call_statuses_.size(), ++rank.run_calls));
        break;
    }
  }

  LOCKSTEP_DETAIL_COLD void reap() {
    for (std::size_t local = 0; local < ranks_.size(); ++local) {
      rank_process& rank = ranks_[local];
      siginfo_t facts{};
      if (rank.pid == 0) continue;
      const auto id = static_cast<id_t>(rank.pid);
      if (::waitid(P_PID, id, &facts, WEXITED | WNOHANG | WNOWAIT) == 0 && facts.si_pid == 0) continue;
      // What it said comes before its end. So does a signal that reached it too, as from a scheduler.
      hear_ranks();
      handle_signals();
      const process_end end{rank.number, facts.si_code == CLD_EXITED, facts.si_status};
      const bool may_be_script = interrupted() && !rank.is_rank_itself;
      // While the rank is a zombie its id cannot be reused, so this reaches only what it started.
      if (own_sessions() && !may_be_script && (!end.is_clean() || failed_ || interrupted())) ::kill(-rank.pid, SIGKILL);
      ::waitpid(std::exchange(rank.pid, 0), nullptr, 0);
      rank.status = end.status();
      --running_;
      if (regrouping_ && regrouping_->slots().note_end(local, end) && can_lose_rank()) {
        kill_with_script(rank);
        continue;
      }
      others_.tell_absence(rank.joins, absence_of(local));
      if (may_be_script && end.status() == 128 + interruption_) continue;
      // Those that we have ended say nothing about the cause, but the rank at fault may have been slow to exit.
      if (!told_ || (end.exited && outcome_.blames(end.rank) && !end.is_stop())) outcome_.note_end(end);
      const bool has_joined = rank.joins != 0 || (regrouping_ && regrouping_->has_begun());
      if (end.is_stop() && !has_joined && !give_up_at_) give_up_at_ = clock_.now() + plan_.shutdown_seconds;
      if (!end.is_clean() && !end.is_stop()) begin_failure();
    }
  }

  /// Ranks name a stopped one while it is in the job. This finds one that stops after it has left.
  LOCKSTEP_DETAIL_COLD void watch_stops() {
    const double now = clock_.now();
    for (std::size_t local = 0; local < ranks_.size() && !failed_; ++local) {
      rank_process& rank = ranks_[local];
      if (rank.pid == 0) continue;
      siginfo_t change{};
      ::waitid(P_PID, static_cast<id_t>(rank.pid), &change, WSTOPPED | WNOHANG | WNOWAIT);
      if (change.si_pid == 0) rank.stopped_since = now;
      if (now - rank.stopped_since < plan_.timeout_seconds + (can_lose_rank() ? 0 : short_grace_seconds)) continue;
      const std::string text = concat("has been stopped for ", seconds_text(now - rank.stopped_since), deadline_hint);
      if (can_lose_rank()) {
        regrouping_->put_out(local, text);
        continue;
      }
      outcome_.note_finding(concat("rank ", rank.number, " ", text));
      begin_failure();
    }
  }

  /// 1 if ranks wait to join their first job, and so on; or 0.
  int awaited_job() const noexcept {
    int awaited = 0;
    for (const rank_process& rank : ranks_) {
      if (rank.pid != 0 && rank.waits_to_join) awaited = std::max(awaited, rank.joins);
    }
    return awaited;
  }

  /// A rank that ends well without joining would keep the others waiting until the deadline.
  LOCKSTEP_DETAIL_COLD void find_absentee() {
    if (interrupted()) return;
    const int awaited = awaited_job();
    for (std::size_t local = 0; local < ranks_.size() && !failed_; ++local) {
      if (ranks_[local].pid != 0 || ranks_[local].joins >= awaited) continue;
      outcome_.note_finding(absence_of(local));
      begin_failure();
    }
  }

  std::string absence_of(std::size_t local) const {
    return concat("rank ", rank_of(local), " exited with status ", ranks_[local].status,
                  " before it joined the job, and others wait for it");
  }

  void tell() {
    out_.notice(outcome_.explanation());
    told_ = true;
  }

  LOCKSTEP_DETAIL_COLD void escalate() {
    const double now = clock_.now();
    if (running_ > 0 && terminate_at_ && now >= *terminate_at_) {
      tell();
      signal_all(SIGTERM);
      signal_all(SIGCONT);
      terminate_at_.reset();
      kill_at_ = now + short_grace_seconds;
    }
    if (running_ > 0 && give_up_at_ && now >= *give_up_at_) begin_failure();
    if (!kill_at_ || now < *kill_at_) return;
    if (expects_saving() && !told_) {
      outcome_.note_finding(
          concat("ranks were still running ", seconds_text(plan_.shutdown_seconds),
                 " after SIGTERM, and were killed; lockstep-run --shutdown-timeout gives them longer"));
      tell();
    }
    signal_all(SIGKILL);
  }

  const launch_plan& plan_;
  const host_place place_;
  const std::string master_address_;
  int restarts_;  ///< Of the whole job, and of single ranks.
  const std::vector<int> cpus_ = cpu_mask::allowed();
  const std::vector<rank_place> places_ = place_ranks(read_topology(cpus_), quota_cores(), plan_.local_size);
  const signal_inbox& signals_;
  fd_pair causes_;
  std::unique_ptr<regrouping> regrouping_;  ///< Only under --min-ranks.
  other_hosts others_;
  std::vector<rank_process> ranks_;
  std::size_t running_ = 0;
  std::vector<line_relay> relays_;
  output_queue out_;
  awake_clock clock_;
  std::optional<double> terminate_at_;
  std::optional<double> kill_at_;
  std::optional<double> give_up_at_;  ///< On the others, after a rank that is in no job has stopped.
  launch_outcome outcome_;
  std::vector<int> call_statuses_;
  bool ranks_catch_sigterm_ = false;
  bool has_plain_job_ = false;  ///< Under --min-ranks, a rank has joined a job that cannot go on without another.
  int interruption_ = 0;
  bool failed_ = false;
  bool failed_elsewhere_ = false;
  bool told_ = false;
  bool buried_ = false;  ///< Output has followed the explanation.
};

}  // namespace lockstep::detail
