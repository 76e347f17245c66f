// Feeds any bytes to each parser of the job layer. A parser may refuse with lockstep::error, and may do nothing else.
#pragma once

#include <map>
#include <stdexcept>

#include "lockstep/detail/control/coordinator.hpp"
#include "lockstep/detail/rendezvous/larger_job.hpp"
#include "lockstep/detail/rendezvous/roster.hpp"

namespace lockstep::detail::fuzzing {

inline void expect(bool holds) {
  if (!holds) throw std::logic_error("a parser accepted what it must not");
}

/// Lines of NAME=value.
inline void feed_environment(std::string_view bytes) {
  std::map<std::string, std::string> variables;
  for (const std::string_view line : split_text(bytes, '\n')) {
    variables[std::string(line.substr(0, line.find('=')))] = line.substr(line.find('=') + 1);
  }
  const environment_reader reader([&](const char* name) { return variables[name].c_str(); });
  expect(reader.requested_threads() >= 0 && reader.timeout_seconds(0) > 0);
  variables.erase("PBS_NODEFILE");  // It names a file to read.
  larger_job_warning(reader, {});
  const host_plan hosts = host_plan_reader(launch_settings(reader)).read();
  expect(hosts.least_hosts >= 1 && hosts.least_hosts <= hosts.most_hosts && hosts.most_hosts <= most_ranks);
  expect(hosts.most_hosts == 1 || ((hosts.assigns || hosts.index < hosts.most_hosts) && hosts.port > 0));
  const launch_environment found = reader.launch();
  expect(found.rank >= 0 && found.rank < found.size && found.size <= most_ranks);
  expect(found.local_size <= found.size && found.local_rank < (found.local_size > 0 ? found.local_size : found.size));
  expect(found.size == 1 || (found.master_port > 0 && found.master_port < 65536));
}

inline void feed_hello(std::string_view bytes) {
  const rank_hello hello = decode_hello(bytes);
  expect(decode_hello(encode_hello(hello)).cpus == hello.cpus);
  expect(assign_ranks({hello}, 0).front().cores >= 1);
}

/// All that a rank says to a coordinator, which must come to an end whatever it is.
inline void feed_coordinator(std::string_view bytes) {
  std::vector<control_link> links;
  for (const std::string_view said : {bytes.substr(0, 16384), bytes.substr(0, bytes.size() / 2).substr(0, 16384)}) {
    fd_pair ends = make_socket_pair();
    write_fully(ends.second.get(), said);
    links.emplace_back(std::move(ends.first), 16384);
  }
  notifier mute;
  mute.silent = true;
  coordinator(std::move(links), 600, mute).serve();
}

inline void feed_cpu_list(std::string_view bytes) {
  for (const int cpu : parse_cpu_list(bytes)) expect(cpu >= 0 && cpu < most_cpus);
}

constexpr std::array targets{feed_environment, feed_hello, feed_coordinator, feed_cpu_list};

/// Whether the parser took the bytes.
inline bool feed(std::size_t target, std::string_view bytes) {
  try {
    targets.at(target)(bytes);
    return true;
  } catch (const error&) {
    return false;
  }
}

}  // namespace lockstep::detail::fuzzing
