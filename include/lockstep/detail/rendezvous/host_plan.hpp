// How many hosts a job has and where they meet, from torchrun's flags, their PET_ variables, or SageMaker's.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/os/gpu_count.hpp"
#include "lockstep/detail/os/topology.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"

namespace lockstep::detail {

/// torchrun's settings: each is a flag such as --node-rank, or else a variable such as PET_NODE_RANK.
class launch_settings {
 public:
  /// `flags` gives a flag's value by its name without the first two hyphens.
  explicit launch_settings(
      environment_reader variables, variable_source flags = [](const char*) { return nullptr; })
      : variables_(std::move(variables)), flags_(std::move(flags)) {}

  const environment_reader& variables() const noexcept { return variables_; }
  bool is_flag(const char* name) const { return flags_(name) != nullptr; }
  bool has(const char* name) const { return !text(name).empty(); }
  std::string text(const char* name) const {
    return is_flag(name) ? flags_(name) : variables_.text(source(name).c_str());
  }
  bool is_on(const char* name) const { return is_true(text(name)); }

  static bool is_true(std::string_view text) noexcept {
    return !text.empty() && std::string_view("0fFnN").find(text.front()) == std::string_view::npos;
  }

  /// The flag or variable, as the user wrote it.
  LOCKSTEP_DETAIL_COLD std::string source(const char* name) const {
    if (is_flag(name)) return concat("--", name);
    std::string variable = "PET_";
    for (const char letter : std::string_view(name))
      variable += letter == '-' ? '_' : static_cast<char>(letter - 'a' + 'A');
    return variable;
  }

  [[noreturn]] void refuse(const char* name, const std::string& reason) const {
    throw error(is_flag(name) ? error_kind::usage : error_kind::launch,
                concat(source(name), " is '", text(name).substr(0, 200), "', but ", reason));
  }

  int number(const char* name, int least, int most, int otherwise) const {
    if (!has(name) && !is_flag(name)) return otherwise;
    const auto value = parse_integer(text(name));
    if (value && *value >= least && *value <= most) return static_cast<int>(*value);
    refuse(name, concat("it must be a whole number from ", least, " to ", most));
  }

 private:
  environment_reader variables_;
  variable_source flags_;
};

struct host_plan {
  int least_hosts = 1;
  int most_hosts = 1;
  bool standalone = false;
  int index = 0;              ///< This host's number. If the meeting assigns those, it only orders the hosts.
  bool assigns = false;       ///< As torchrun's c10d does: the host at `address` is host 0.
  std::optional<bool> leads;  ///< Whether that is this host, if the user says so.
  std::string address = "127.0.0.1";
  std::string endpoint;  ///< The host that --rdzv-endpoint names, even if a job on one host has no use for it.
  int port = 0;          ///< 0 on one host, if the user chose none.
  std::string run_id;    ///< Empty: random on one host, so that two jobs never meet.
  std::string role = "default";
  std::string token;
  int max_restarts = 0;
  int min_ranks = 0;              ///< 0 unless the job is to go on without ranks that it loses.
  double last_call_seconds = 30;  ///< How long `least_hosts` wait for more.
  double join_seconds = 0;        ///< 0 for the job's timeout.
};

/// The names in a JSON list such as ["algo-1","algo-2"], or nothing if it is none.
LOCKSTEP_DETAIL_COLD inline std::vector<std::string> parse_host_list(std::string_view json) {
  const auto parts = split_text(json, '"');
  std::vector<std::string> names;
  for (std::size_t i = 0; i < parts.size(); i += 2) {
    const bool is_last = i + 1 == parts.size();
    const std::string_view between = parts[i];
    const std::size_t mark = between.find_first_not_of(" \t\n");
    if (mark == std::string_view::npos || mark != between.find_last_not_of(" \t\n")) return {};
    if (between[mark] != (i == 0 ? '[' : is_last ? ']' : ',')) return {};
    if (is_last) return names;
    if (parts[i + 1].empty() || parts[i + 1].size() > longest_host_name) return {};
    names.emplace_back(parts[i + 1]);
  }
  return {};
}

class host_plan_reader {
 public:
  explicit host_plan_reader(const launch_settings& settings) : settings_(settings) {}

  /// Throws, naming the flag or variable.
  LOCKSTEP_DETAIL_COLD host_plan read() && {
    plan_.max_restarts = settings_.number("max-restarts", 0, 1 << 30, 0);
    plan_.run_id = settings_.text("rdzv-id");
    if (settings_.has("role")) plan_.role = settings_.text("role");
    plan_.token = settings_.variables().token();
    read_counts();
    const int port = settings_.number("master-port", 0, 65535, 0);
    plan_.standalone = is_standalone();
    if (plan_.standalone) return std::move(plan_);
    read_sagemaker();
    read_backend();
    read_configuration();
    plan_.index = settings_.number("node-rank", 0, most_ranks - 1, plan_.index);
    if (plan_.most_hosts == 1 && !settings_.is_flag("node-rank")) plan_.index = 0;
    if (!plan_.assigns && plan_.index >= plan_.most_hosts) {
      settings_.refuse("node-rank", concat("it must be below --nnodes, which is ", plan_.most_hosts));
    }
    if (settings_.has("master-addr")) set_address("master-addr", settings_.text("master-addr"));
    if (port != 0) plan_.port = port;
    if (settings_.has("rdzv-endpoint")) read_endpoint();
    if (plan_.most_hosts > 1 && plan_.port == 0) plan_.port = plan_.assigns ? default_c10d_port : default_master_port;
    // There the endpoint is only for meeting other hosts, so it may be taken, or another host's.
    if (plan_.most_hosts == 1 && plan_.assigns) {
      plan_.address = host_plan().address;
      plan_.port = 0;
    }
    return std::move(plan_);
  }

 private:
  static constexpr int default_c10d_port = 29400;
  static constexpr int sagemaker_port = 7777;

  LOCKSTEP_DETAIL_COLD void read_counts() {
    if (!settings_.has("nnodes") && !settings_.is_flag("nnodes")) return;
    const std::string text = settings_.text("nnodes");
    const auto bounds = split_text(text, ':');
    const long long least = parse_integer(bounds.front()).value_or(0);
    const long long most = parse_integer(bounds.back()).value_or(0);
    if (bounds.size() > 2 || least < 1 || least > most || most > most_ranks) {
      settings_.refuse("nnodes", concat("it must be a number from 1 to ", most_ranks, ", or a range such as 1:4"));
    }
    plan_.least_hosts = static_cast<int>(least);
    plan_.most_hosts = static_cast<int>(most);
  }

  /// A flag counts for more than a variable.
  LOCKSTEP_DETAIL_COLD bool is_standalone() {
    if (!settings_.is_on("standalone")) return false;
    if (plan_.least_hosts > 1 && settings_.is_flag("nnodes") && !settings_.is_flag("standalone")) return false;
    if (plan_.least_hosts > 1 && settings_.is_flag("nnodes") == settings_.is_flag("standalone")) {
      settings_.refuse("nnodes", concat(settings_.source("standalone"), " means one host"));
    }
    plan_.least_hosts = plan_.most_hosts = 1;
    return true;
  }

  /// As SageMaker's toolkit starts torchrun, unless the user has asked for another number of hosts.
  LOCKSTEP_DETAIL_COLD void read_sagemaker() {
    const environment_reader& variables = settings_.variables();
    if (!variables.has("SM_HOSTS")) return;
    const auto names = parse_host_list(variables.text("SM_HOSTS"));
    const auto count = static_cast<int>(std::min<std::size_t>(names.size(), most_ranks + 1));
    if (settings_.has("nnodes") && plan_.most_hosts != count) return;
    if (count == 0 || count > most_ranks) {
      variables.refuse("SM_HOSTS", R"(it must be a list of hosts, such as ["algo-1","algo-2"])");
    }
    if (count == 1) return;
    const auto own = std::find(names.begin(), names.end(), variables.text("SM_CURRENT_HOST"));
    if (own == names.end()) variables.refuse("SM_CURRENT_HOST", "it must be one of SM_HOSTS");
    plan_.least_hosts = plan_.most_hosts = count;
    plan_.index = static_cast<int>(own - names.begin());
    plan_.address = names.front();
    plan_.port = sagemaker_port;
  }

  void read_backend() {
    const std::string backend = settings_.text("rdzv-backend");
    plan_.assigns = backend == "c10d" || (plan_.most_hosts == 1 && backend.rfind("etcd", 0) == 0);
    if (plan_.assigns || backend.empty() || backend == "static") return;
    settings_.refuse("rdzv-backend",
                     "it must be static or c10d, which needs no server: make the endpoint one of the job's hosts");
  }

  /// Other keys tune torchrun's store, and it too passes over those that it does not know.
  LOCKSTEP_DETAIL_COLD void read_configuration() {
    std::string text = settings_.text("rdzv-conf");
    text.erase(std::remove(text.begin(), text.end(), ' '), text.end());
    for (const std::string_view entry : split_text(text, ',')) {
      if (entry.empty()) continue;
      const std::size_t equals = entry.find('=');
      if (equals == std::string_view::npos) settings_.refuse("rdzv-conf", "it must be a list of KEY=VALUE");
      const std::string_view key = entry.substr(0, equals);
      const std::string_view value = entry.substr(equals + 1);
      if (key == "is_host") plan_.leads = launch_settings::is_true(value);
      const bool is_deadline = key == (plan_.assigns ? "join_timeout" : "timeout");
      if (!is_deadline && key != "last_call_timeout") continue;
      const auto seconds = parse_seconds(value);
      if (!seconds) settings_.refuse("rdzv-conf", concat(key, " must be a number of seconds"));
      (is_deadline ? plan_.join_seconds : plan_.last_call_seconds) = *seconds;
    }
  }

  LOCKSTEP_DETAIL_COLD void read_endpoint() {
    const std::string text = settings_.text("rdzv-endpoint");
    const std::size_t colon = text.back() == ']' ? std::string::npos : text.rfind(':');
    set_address("rdzv-endpoint", text.substr(0, colon));
    plan_.endpoint = plan_.address;
    if (colon == std::string::npos) return;
    const long long port = parse_integer(text.substr(colon + 1)).value_or(-1);
    const int least = plan_.most_hosts > 1 ? 1 : 0;
    if (port < least || port > 65535) {
      settings_.refuse("rdzv-endpoint", concat("it must be HOST or HOST:PORT, with a port from ", least, " to 65535"));
    }
    plan_.port = static_cast<int>(port);
  }

  void set_address(const char* name, const std::string& host) {
    plan_.address = without_brackets(host);
    if (!plan_.address.empty() && plan_.address.size() <= longest_host_name) return;
    settings_.refuse(name, concat("a host's name has from 1 to ", longest_host_name, " bytes"));
  }

  const launch_settings& settings_;
  host_plan plan_;
};

/// This host's ranks, or 0 if that is left to `auto`.
LOCKSTEP_DETAIL_COLD inline int read_ranks_per_host(const launch_settings& settings) {
  constexpr const char* name = "nproc-per-node";
  const std::string wanted = settings.text(name);
  if (wanted == "auto" || (wanted.empty() && !settings.is_flag(name))) return 0;
  if (wanted == "cpu") return count_cores();
  if (wanted == "gpu") {
    const int gpus = count_gpus();
    if (gpus == 0) settings.refuse(name, "this host has no usable NVIDIA GPU");
    return gpus;
  }
  const long long count = parse_integer(wanted).value_or(0);
  if (count >= 1 && count <= most_ranks) return static_cast<int>(count);
  settings.refuse(name, concat("it must be gpu, cpu, auto or a number from 1 to ", most_ranks));
}

/// Whether Kubeflow or SageMaker has started this process as one host of a job.
inline bool describes_hosts(const environment_reader& variables) {
  return variables.has("PET_NNODES") || variables.has("SM_HOSTS");
}

}  // namespace lockstep::detail
