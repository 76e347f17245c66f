// Starts one host's ranks, watches them, and ends them all when one fails. `run` and lockstep-run share it.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/launch/child.hpp"
#include "lockstep/detail/launch/relay.hpp"
#include "lockstep/detail/rendezvous/rendezvous.hpp"

namespace lockstep::detail {

enum class output_mode : std::uint8_t {
  inherit,   ///< Ranks write straight to ours, and stay in our process group.
  untagged,  ///< Whole lines.
  tagged,    ///< Whole lines, tagged but for rank 0's stdout, which is the job's result, and its terminal.
  all_tagged,
};

struct launch_plan {
  std::string program;
  std::vector<std::string> arguments;  ///< From argv[0].
  int local_size = 1;
  int hosts = 1;
  int host_index = 0;
  std::string master_address = "127.0.0.1";
  int master_port = 0;  ///< 0 if the user chose none.
  std::string run_id;   ///< Empty: random on one host, so that two jobs never meet.
  int max_restarts = 0;
  bool bind = true;
  output_mode output = output_mode::inherit;
  double timeout_seconds = 0;    ///< As in `job_options`.
  double shutdown_seconds = 10;  ///< Between a forwarded SIGTERM or SIGHUP and SIGKILL.
};

/// One start of the ranks.
class launch_attempt {
 public:
  LOCKSTEP_DETAIL_COLD launch_attempt(const launch_plan& plan, const signal_inbox& signals, int restarts)
      : plan_(plan), signals_(signals), causes_(make_socket_pair(SOCK_SEQPACKET)) {
    if (restarts > 0) out_.notice(concat("restarting the job (", restarts, " of ", plan.max_restarts, ")"));
    const auto places = place_ranks(read_topology(cpu_mask::allowed()), quota_cores(), plan.local_size);
    try {
      for (const rank_place& place : places) start_rank(place, restarts);
    } catch (...) {
      signal_all(SIGKILL);
      for (const rank_process& rank : ranks_) ::waitpid(rank.pid, nullptr, 0);
      throw;
    }
  }

  /// Blocks until every rank has ended and its output has been passed on, and returns the status to exit with.
  LOCKSTEP_DETAIL_COLD int wait() {
    while (running_ > 0) attend();
    for (line_relay& relay : relays_) relay.finish(out_);
    hear_ranks();
    if (failed_ && !interrupted()) {
      if (!told_) tell();
      if (buried_) out_.notice("the first cause was: " + explanation().substr(0, explanation().find('\n')));
    }
    while (!out_.empty() && !interrupted()) attend();
    if (!interrupted()) return !failed_ ? 0 : std::max(status_, 1);
    out_.notice(concat("stopped by ", signal_text(interruption_)));
    for (const double end = clock_.now() + unwind_seconds; !out_.empty() && clock_.now() < end;) attend();
    return 128 + interruption_;
  }

  bool interrupted() const noexcept { return interruption_ != 0; }

 private:
  /// Survivors get this long to throw, unwind and exit by themselves, then as long as after Ctrl-C.
  static constexpr double unwind_seconds = 1;
  static constexpr double short_grace_seconds = 2;

  struct rank_process {
    pid_t pid = 0;  ///< 0 once ended.
    double stopped_since = 0;
    int joins = 0;  ///< How many jobs it has begun to join.
    bool waits_to_join = false;
  };

  static std::string signal_text(int number) { return concat("signal ", number, " (", ::strsignal(number), ")"); }

  bool own_sessions() const noexcept { return plan_.output != output_mode::inherit; }
  int rank_of(std::size_t local) const noexcept {
    return plan_.host_index * plan_.local_size + static_cast<int>(local);
  }

  LOCKSTEP_DETAIL_COLD std::vector<std::string> variables_for(std::size_t local, int threads, int restarts) const {
    const int size = plan_.hosts * plan_.local_size;
    std::vector<std::string> variables{concat("RANK=", rank_of(local)),
                                       concat("WORLD_SIZE=", size),
                                       concat("LOCAL_RANK=", local),
                                       concat("LOCAL_WORLD_SIZE=", plan_.local_size),
                                       concat("GROUP_RANK=", plan_.host_index),
                                       concat("GROUP_WORLD_SIZE=", plan_.hosts),
                                       "ROLE_NAME=default",
                                       concat("ROLE_RANK=", rank_of(local)),
                                       concat("ROLE_WORLD_SIZE=", size),
                                       concat("MASTER_ADDR=", plan_.master_address),
                                       concat("MASTER_PORT=", plan_.master_port),
                                       concat("TORCHELASTIC_RESTART_COUNT=", restarts),
                                       concat("TORCHELASTIC_MAX_RESTARTS=", plan_.max_restarts),
                                       concat("TORCHELASTIC_RUN_ID=", plan_.run_id),
                                       "TORCHELASTIC_USE_AGENT_STORE=False",
                                       concat("LOCKSTEP_LAUNCHER_SOCKET=", name_launcher_socket(causes_.second.get()))};
    // OpenBLAS and MKL follow this too, unless the user has set their own variables.
    if (environment_reader().text("OMP_NUM_THREADS").empty()) variables.push_back(concat("OMP_NUM_THREADS=", threads));
    return variables;
  }

  /// The pipe's end for the rank, or nothing if it is to write to `stream` itself.
  LOCKSTEP_DETAIL_COLD unique_fd relay(int stream, int rank) {
    const bool leads = rank == 0 && plan_.output != output_mode::all_tagged;
    if (plan_.output == output_mode::inherit || (leads && ::isatty(stream) != 0)) return {};
    const bool bare = plan_.output == output_mode::untagged || (leads && stream == STDOUT_FILENO);
    fd_pair pipe = make_pipe();
    relays_.emplace_back(std::move(pipe.first), stream, bare ? "" : concat("[rank ", rank, "] "));
    return std::move(pipe.second);
  }

  LOCKSTEP_DETAIL_COLD void start_rank(const rank_place& place, int restarts) {
    const std::size_t local = ranks_.size();
    const unique_fd output = relay(STDOUT_FILENO, rank_of(local));
    const unique_fd errors = relay(STDERR_FILENO, rank_of(local));
    ranks_.push_back({start_child({plan_.program, plan_.arguments, variables_for(local, place.threads, restarts),
                                   plan_.bind ? place.cpus : std::vector<int>(), output.get(), errors.get(),
                                   causes_.second.get(), own_sessions()})});
    ++running_;
  }

  LOCKSTEP_DETAIL_COLD void attend() {
    std::vector<pollfd> watched;
    watched.reserve(relays_.size() + 3);
    for (const line_relay& relay : relays_) watched.push_back(relay.interest(out_));
    watched.push_back({signals_.descriptor(), POLLIN, 0});
    watched.push_back({causes_.first.get(), POLLIN, 0});
    watched.push_back(out_.interest());
    poll_for(watched.data(), watched.size(), 0.05);
    out_.flush();
    for (std::size_t i = 0; i < relays_.size(); ++i) {
      if (watched[i].revents != 0 && relays_[i].pump(out_)) buried_ = told_;
    }
    while (const auto signal = signals_.next()) handle(*signal);
    reap();
    hear_ranks();
    watch_stops();
    find_absentee();
    escalate();
  }

  void signal_all(int number) const noexcept {
    for (const rank_process& rank : ranks_) {
      if (rank.pid != 0) ::kill(own_sessions() ? -rank.pid : rank.pid, number);
    }
  }

  LOCKSTEP_DETAIL_COLD void handle(const signal_inbox::arrival& signal) {
    if (signal.number == SIGCHLD || signal.number == SIGPIPE) return;
    if (signal.number == SIGTSTP) {
      signal_all(SIGSTOP);
      ::raise(SIGSTOP);
      return signal_all(SIGCONT);
    }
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
    terminate_at_.reset();
    kill_at_ = clock_.now() + (patient ? plan_.shutdown_seconds : short_grace_seconds);
  }

  void begin_failure() {
    if (!std::exchange(failed_, true) && !interrupted()) terminate_at_ = clock_.now() + unwind_seconds;
  }

  LOCKSTEP_DETAIL_COLD void hear_ranks() {
    std::array<char, 2 * fault::longest_text> text;
    for (ssize_t got = 0; (got = ::recv(causes_.first.get(), text.data(), text.size(), MSG_DONTWAIT)) > 0;) {
      if (joining_notice notice; got == sizeof notice && text[0] == 0) {
        std::memcpy(&notice, text.data(), sizeof notice);
        const auto local = static_cast<std::size_t>(notice.rank - rank_of(0));
        if (local >= ranks_.size()) continue;
        ranks_[local].waits_to_join = notice.waiting != 0;
        ranks_[local].joins += notice.waiting;
        continue;
      }
      // Once we have begun to end ranks, what they report is our own doing.
      if (cause_.empty() && !told_) cause_.assign(text.data(), static_cast<std::size_t>(got));
      begin_failure();
    }
  }

  LOCKSTEP_DETAIL_COLD void reap() {
    for (std::size_t local = 0; local < ranks_.size(); ++local) {
      siginfo_t end{};
      const pid_t pid = ranks_[local].pid;
      if (pid == 0) continue;
      if (::waitid(P_PID, static_cast<id_t>(pid), &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid == 0) continue;
      const bool exited = end.si_code == CLD_EXITED;
      const bool clean = exited && end.si_status == 0;
      // While the rank is a zombie its id cannot be reused, so this reaches only what it started.
      if (own_sessions() && (!clean || failed_ || interrupted())) ::kill(-pid, SIGKILL);
      ::waitpid(pid, nullptr, 0);
      ranks_[local].pid = 0;
      --running_;
      if (clean || told_) continue;
      begin_failure();
      // A survivor that throws the cause exits with 1, so any other end says more.
      if (status_ > 1 || (status_ == 1 && exited && end.si_status == 1)) continue;
      status_ = exited ? end.si_status : 128 + end.si_status;
      first_end_ = exited ? concat("rank ", rank_of(local), " exited with status ", end.si_status)
                          : concat("rank ", rank_of(local), " was killed by ", signal_text(end.si_status));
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
      if (now - rank.stopped_since < plan_.timeout_seconds + short_grace_seconds) continue;
      first_end_ = concat("rank ", rank_of(local), " has been stopped for ", seconds_text(now - rank.stopped_since),
                          deadline_hint);
      begin_failure();
    }
  }

  /// A rank that ends well without joining would keep the others waiting until the deadline.
  LOCKSTEP_DETAIL_COLD void find_absentee() {
    int awaited = 0;
    for (const rank_process& rank : ranks_) {
      if (rank.pid != 0 && rank.waits_to_join) awaited = std::max(awaited, rank.joins);
    }
    for (std::size_t local = 0; local < ranks_.size() && !failed_; ++local) {
      if (ranks_[local].pid != 0 || ranks_[local].joins >= awaited) continue;
      first_end_ =
          concat("rank ", rank_of(local), " exited with status 0 before it joined the job, and others wait for it");
      begin_failure();
    }
  }

  std::string explanation() const {
    if (cause_.empty()) return first_end_;
    if (status_ <= 1) return cause_;
    return std::string(cause_).insert(std::min(cause_.find('\n'), cause_.size()), concat("; ", first_end_));
  }

  void tell() {
    out_.notice(explanation());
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
    if (kill_at_ && now >= *kill_at_) signal_all(SIGKILL);
  }

  const launch_plan& plan_;
  const signal_inbox& signals_;
  fd_pair causes_;
  std::vector<rank_process> ranks_;
  std::size_t running_ = 0;
  std::vector<line_relay> relays_;
  output_queue out_;
  awake_clock clock_;
  std::optional<double> terminate_at_;
  std::optional<double> kill_at_;
  std::string cause_;
  std::string first_end_;
  int status_ = 0;
  int interruption_ = 0;
  bool failed_ = false;
  bool told_ = false;
  bool buried_ = false;  ///< Output has followed the explanation.
};

/// A port that is free now, for programs that serve MASTER_PORT themselves. Ours do not, on one host.
inline int spare_port() {
  const socket_result bound = bind_to(resolve_host("127.0.0.1", 0, AI_NUMERICHOST).at(0));
  return bound.socket ? local_address_of(bound.socket.get()).port() : default_master_port;
}

/// Runs the plan to its end, restarts included, and returns the status to exit with.
LOCKSTEP_DETAIL_COLD inline int supervise(launch_plan&& plan) {
  if (plan.local_size < 1 || plan.hosts < 1 || plan.local_size > most_ranks / plan.hosts) {
    throw error(error_kind::launch, concat("a job has from 1 to ", most_ranks, " ranks"));
  }
  fill_standard_descriptors();
  if (plan.master_port != 0 && plan.host_index == 0) require_free_port(plan.master_address, plan.master_port);
  if (plan.master_port == 0) plan.master_port = plan.hosts == 1 ? spare_port() : default_master_port;
  if (plan.run_id.empty()) plan.run_id = plan.hosts == 1 ? concat(random_word()) : "none";
  plan.timeout_seconds = environment_reader().timeout_seconds(plan.timeout_seconds);
  const signal_inbox signals;
  for (int restarts = 0;; ++restarts) {
    launch_attempt attempt(plan, signals, restarts);
    const int status = attempt.wait();
    if (status == 0 || attempt.interrupted() || restarts == plan.max_restarts) return status;
  }
}

}  // namespace lockstep::detail
