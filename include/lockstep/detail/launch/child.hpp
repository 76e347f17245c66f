// Starts one rank as a process, with its cores, variables and output in place before its first instruction.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <string>
#include <vector>

#include "lockstep/detail/launch/placement.hpp"

namespace lockstep::detail {

struct child_plan {
  std::string program;
  std::vector<std::string> arguments;  ///< From argv[0].
  std::vector<std::string> variables;  ///< "NAME=value", over this process's own.
  std::vector<int> cpus;
  int output = -1;  ///< -1 inherits.
  int errors = -1;
  std::array<int, 2> inherited{-1, -1};  ///< Descriptors that stay open.
  bool own_session = false;
};

inline std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

/// The child is killed when the calling thread ends. Throws if the program cannot be run.
LOCKSTEP_DETAIL_COLD inline pid_t start_child(child_plan plan) {
  const auto chosen = static_cast<std::ptrdiff_t>(plan.variables.size());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::string_view(*entry).find('=') + 1);
    const auto overrides = [&](const std::string& own) { return own.compare(0, name.size(), name) == 0; };
    if (std::none_of(plan.variables.begin(), plan.variables.begin() + chosen, overrides)) {
      plan.variables.emplace_back(*entry);
    }
  }
  // Between fork and exec nothing may allocate: another thread may have held the allocator's lock.
  const std::vector<char*> arguments = pointers_to(plan.arguments);
  const std::vector<char*> variables = pointers_to(plan.variables);
  const cpu_mask mask(plan.cpus);
  fd_pair excuse = make_pipe();
  const pid_t parent = ::getpid();
  const pid_t child = fork_registry::fork_keeping_descriptors();
  int failure = errno;
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(127);
    if (plan.own_session) ::setsid();
    if (!plan.cpus.empty()) mask.apply();
    if (plan.output >= 0) ::dup2(plan.output, STDOUT_FILENO);
    if (plan.errors >= 0) ::dup2(plan.errors, STDERR_FILENO);
    for (const int kept : plan.inherited) {
      if (kept >= 0) ::fcntl(kept, F_SETFD, 0);
    }
    ::execvpe(plan.program.c_str(), arguments.data(), variables.data());
    failure = errno;
    ::_exit(::write(excuse.second.get(), &failure, sizeof failure) < 0 ? 126 : 127);
  }
  excuse.second.reset();
  if (child > 0) {
    ssize_t got = 0;
    while ((got = ::read(excuse.first.get(), &failure, sizeof failure)) < 0 && errno == EINTR) {
    }
    if (got <= 0) return child;
    ::waitpid(child, nullptr, 0);
  }
  throw error(error_kind::launch, concat("cannot run '", plan.program, "': ", errno_text(failure)));
}

/// Turns the signals that a launcher cares about into a readable pipe, while it lives. Never used in a rank.
class signal_inbox {
 public:
  struct arrival {
    int number;
    int from_terminal;  ///< Then the launcher's whole process group has had it.
  };

  LOCKSTEP_DETAIL_COLD signal_inbox() : pipe_(make_pipe(O_NONBLOCK)) {
    target() = pipe_.second.get();
    struct sigaction action{};
    action.sa_sigaction = &deliver;
    action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP;
    for (std::size_t i = 0; i < watched.size(); ++i) {
      ::sigaction(watched[i], nullptr, &before_[i]);
      // As under nohup. The ranks inherit that.
      const bool stays_ignored = (watched[i] == SIGHUP || watched[i] == SIGXFSZ) && before_[i].sa_handler == SIG_IGN;
      if (!stays_ignored) ::sigaction(watched[i], &action, nullptr);
    }
  }
  signal_inbox(const signal_inbox&) = delete;
  signal_inbox& operator=(const signal_inbox&) = delete;
  ~signal_inbox() {
    for (std::size_t i = 0; i < watched.size(); ++i) ::sigaction(watched[i], &before_[i], nullptr);
  }

  int descriptor() const noexcept { return pipe_.first.get(); }

  std::optional<arrival> next() const noexcept {
    arrival signal{};
    if (::read(descriptor(), &signal, sizeof signal) != sizeof signal) return std::nullopt;
    return signal;
  }

 private:
  static constexpr std::array<int, 10> watched{SIGCHLD, SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                               SIGUSR1, SIGUSR2, SIGPIPE, SIGXFSZ, SIGTSTP};

  /// A handler takes no context, so this one value has to be static.
  static volatile std::sig_atomic_t& target() noexcept {
    static volatile std::sig_atomic_t descriptor = -1;
    return descriptor;
  }

  static void deliver(int number, siginfo_t* facts, void* /*context*/) noexcept {
    const int saved = errno;
    const arrival signal{number, facts->si_code == SI_KERNEL ? 1 : 0};
    [[maybe_unused]] const ssize_t written = ::write(target(), &signal, sizeof signal);
    errno = saved;
  }

  fd_pair pipe_;
  std::array<struct sigaction, watched.size()> before_{};
};

}  // namespace lockstep::detail
