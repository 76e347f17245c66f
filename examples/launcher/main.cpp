// lockstep-run: starts this host's ranks of a job. It takes torchrun's flags and sets torchrun's variables.
#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

#include "flags.hpp"
#include "lockstep/detail/report/last_word.hpp"
#include "output.hpp"

namespace {

using lockstep::detail::launch_plan;
using lockstep::detail::launch_settings;

/// A cluster's variables are for the job that it has started, and not for a launcher that one of its ranks starts.
launch_settings settings_of(const launcher::command_line& flags) {
  const bool is_below_rank = lockstep::detail::taken_ranks().any();
  lockstep::detail::environment_reader variables([is_below_rank](const char* name) {
    const std::string_view prefix = std::string_view(name).substr(0, 3);
    return is_below_rank && (prefix == "PET" || prefix == "SM_") ? nullptr : std::getenv(name);
  });
  return launch_settings(std::move(variables), [&flags](const char* name) { return flags.value(name); });
}

double read_shutdown_seconds(const launch_settings& settings, double otherwise) {
  if (!settings.has("shutdown-timeout")) return otherwise;
  const std::string text = settings.text("shutdown-timeout");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds >= 0) return seconds;
  settings.refuse("shutdown-timeout", "it must be a number of seconds");
}

launch_plan plan_of(const launcher::command_line& flags) {
  const launch_settings settings = settings_of(flags);
  launch_plan plan;
  plan.arguments = flags.command();
  if (plan.arguments.empty()) {
    throw lockstep::error(lockstep::error_kind::usage,
                          "no program to run; usage: lockstep-run [flags] PROGRAM [arguments]");
  }
  plan.program = plan.arguments.front();
  plan.hosts = lockstep::detail::host_plan_reader(settings).read();
  if (settings.has("local-addr") && plan.hosts.most_hosts > 1) {
    lockstep::detail::print_notice(settings.source("local-addr") +
                                   " is ignored; to choose a network, set UCX_NET_DEVICES or NCCL_SOCKET_IFNAME");
  }
  const auto warn_if_misplaced = [&](const char* name, const char* effect) {
    const auto is_it = [&](const std::string& word) {
      return word.substr(0, word.find('=')) == launcher::concat("--", name);
    };
    if (settings.has(name) || std::none_of(plan.arguments.begin(), plan.arguments.end(), is_it)) return;
    lockstep::detail::print_notice(launcher::concat("warning: --", name, " comes after the program, which gets it, so ",
                                                    effect, "; put the launcher's flags first"));
  };
  if (plan.hosts.most_hosts == 1) warn_if_misplaced("nnodes", "this job has 1 host");
  warn_if_misplaced("min-ranks", "a lost rank fails this job");
  plan.local_size = lockstep::detail::read_ranks_per_host(settings);
  if (plan.local_size == 0) plan.local_size = lockstep::detail::count_gpus();
  if (plan.local_size == 0) plan.local_size = lockstep::detail::count_cores();
  plan.hosts.min_ranks = settings.number("min-ranks", 1, lockstep::detail::most_ranks, 0);
  plan.bind = !settings.is_on("no-bind");
  plan.shutdown_seconds = read_shutdown_seconds(settings, plan.shutdown_seconds);
  plan.output = launcher::output_plan(settings, plan.hosts);
  return plan;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr int bad_usage = 2;
  try {
    const launcher::command_line flags(argc, argv);
    if (flags.value("help") != nullptr)
      return lockstep::detail::write_fully(STDOUT_FILENO, launcher::help_text()) ? 0 : 1;
    return lockstep::detail::reporting::supervise_with_report(plan_of(flags)).status;
  } catch (const lockstep::error& failure) {
    lockstep::detail::print_notice(failure.what());
    return failure.kind() == lockstep::error_kind::usage ? bad_usage : 1;
  } catch (const std::exception& failure) {
    lockstep::detail::print_notice(failure.what());
    return 1;
  }
}
