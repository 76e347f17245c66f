// Starts a real program, and collects what it prints.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/detail/launch/child.hpp"
#include "lockstep/detail/os/socket.hpp"
#include "lockstep/job.hpp"
#include "support/ranks.hpp"

namespace test {

using lockstep::detail::concat;
using words = std::vector<std::string>;

/// Far beyond what anything here needs, and far below the jobs' own default deadline. So a job that ends in time
/// has diagnosed its fault, and has not merely timed out.
constexpr double hang_seconds = 60;

/// Meson passes the paths of the programs under test.
inline std::string program(const char* variable) {
  const char* path = std::getenv(variable);
  if (path == nullptr) throw std::runtime_error(concat(variable, " is not set: run this through meson test"));
  return path;
}

inline words operator+(words first, const words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The parts that `text` lacks, so that a failed check shows them.
inline std::string lacks(const std::string& text, std::initializer_list<std::string> parts) {
  std::string missing;
  for (const std::string& part : parts) {
    if (occurrences(text, part) == 0) missing += concat("'", part, "' ");
  }
  return missing.empty() ? missing : concat(missing, "in:\n", text);
}

inline bool eventually(const std::function<bool()>& condition) {
  for (lockstep::detail::awake_clock clock; !condition(); lockstep::detail::pause_for(0.002)) {
    if (clock.now() > hang_seconds) return false;
  }
  return true;
}

/// 'R', 'S', 'T' for stopped, and so on; 'Z' if the process has ended.
inline char state_of_process(pid_t pid) {
  const std::string facts = lockstep::detail::read_system_file(concat("/proc/", pid, "/stat"));
  return facts.empty() ? 'Z' : facts[facts.rfind(')') + 2];
}

/// A loopback listener of the test's own.
struct held_port {
  lockstep::detail::unique_fd socket =
      lockstep::detail::listen_on(lockstep::detail::resolve_host("127.0.0.1", 0).at(0)).socket;
  int number = lockstep::detail::local_address_of(socket.get()).port();
};

/// A port that is free. The kernel gives it to nobody else while this lives, but a job may still listen on it.
struct free_port {
  lockstep::detail::unique_fd socket =
      lockstep::detail::bind_to(lockstep::detail::resolve_host("127.0.0.1", 0).at(0)).socket;
  int number = lockstep::detail::local_address_of(socket.get()).port();
};

class process {
 public:
  static constexpr int hung = -1;

  explicit process(const words& command, const words& variables = {})
      : pid_(lockstep::detail::start_child(
            {command.at(0), command, variables, {}, output_.get(), errors_.get(), {-1, -1}, true})) {}
  process(const process&) = delete;
  process& operator=(const process&) = delete;
  ~process() {
    if (status_) return;
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  pid_t pid() const noexcept { return pid_; }
  void signal(int number) const noexcept {
    if (!status_) ::kill(pid_, number);
  }

  std::string output() const { return contents(output_.get()); }
  std::string errors() const { return contents(errors_.get()); }

  /// Waits until it has printed `part` so many times.
  bool prints(const std::string& part, int times = 1) const {
    return eventually([&] { return occurrences(output() + errors(), part) >= times; });
  }

  /// The status as a shell gives it, or `hung`.
  int finish() {
    int raw = 0;
    if (!status_ && eventually([&] { return ::waitpid(pid_, &raw, WNOHANG) == pid_; })) {
      status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    }
    return status_.value_or(hung);
  }

  /// Of the scenario's ranks that have said that they joined, or of one of them.
  std::vector<pid_t> rank_pids(int rank = -1) const {
    const std::string text = output();
    std::vector<pid_t> pids;
    for (const std::string_view line : lockstep::detail::split_text(text, '\n')) {
      const bool wanted = line.find(rank < 0 ? "joined " : concat("joined ", rank, " ")) != std::string_view::npos;
      const auto pid = lockstep::detail::parse_integer(line.substr(line.rfind(' ') + 1));
      if (wanted && pid) pids.push_back(static_cast<pid_t>(*pid));
    }
    return pids;
  }

  bool ranks_are_gone() const {
    const auto pids = rank_pids();
    return std::all_of(pids.begin(), pids.end(), [](pid_t pid) { return state_of_process(pid) == 'Z'; });
  }

 private:
  static lockstep::detail::unique_fd make_log() {
    auto log = lockstep::detail::checked_fd(::memfd_create("log", MFD_CLOEXEC), "make a log");
    ::fcntl(log.get(), F_SETFL, O_APPEND);
    return log;
  }

  static std::string contents(int log) { return lockstep::detail::read_system_file(concat("/proc/self/fd/", log)); }

  lockstep::detail::unique_fd output_ = make_log();
  lockstep::detail::unique_fd errors_ = make_log();
  pid_t pid_;
  std::optional<int> status_;
};

/// The four variables with which a user starts a rank by hand.
inline words by_hand(int rank, int size, int port, const std::string& address = "127.0.0.1") {
  return {concat("RANK=", rank), concat("WORLD_SIZE=", size), "MASTER_ADDR=" + address, concat("MASTER_PORT=", port)};
}

inline words lockstep_run(int ranks, const words& rest) {
  return words{program("LOCKSTEP_RUN"), "--nproc-per-node", concat(ranks)} + rest;
}

inline words two_hosts(int host, int port, const words& rest) {
  return lockstep_run(2, words{"--nnodes=2", concat("--node_rank=", host), concat("--master_port=", port)} + rest);
}

inline words shell(const std::string& script) { return {"sh", "-c", script}; }

inline words scenario(const std::string& mode) { return {program("SCENARIO"), mode}; }

}  // namespace test
