// What each rank tells rank 0 about itself at start-up, and the place that rank 0 gives it in return.
#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "lockstep/detail/control/wire.hpp"
#include "lockstep/detail/os/topology.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"

namespace lockstep::detail {

struct rank_hello {
  std::string job_name;
  std::string token;
  int rank = 0;
  int size = 1;
  std::uint64_t host = 0;
  std::uint64_t output = 0;  ///< Equal for ranks whose stderr ends up in the same place.
  int quota = 1;
  std::vector<int> cpus;  ///< Ascending.
};

/// Plain data, which travels as it is.
struct rank_assignment {
  std::uint64_t nonce = 0;  ///< Random, and the same on every rank.
  std::uint64_t host = 0;   ///< As in its hello.
  int local_rank = 0;
  int local_size = 1;
  int hosts = 1;
  int host_cores = 1;  ///< That this host's ranks have between them.
  int cores = 1;       ///< This rank's share of those; 0 if there are too few to go round.
  int printing_rank = 0;
  int backup_printing_rank = 1;
  int unused = 0;
};

inline std::uint64_t file_identity(std::uint64_t hash, const char* path) noexcept {
  struct stat facts{};
  ::stat(path, &facts);
  return fold(fold(hash, facts.st_dev), facts.st_ino);
}

LOCKSTEP_DETAIL_COLD inline rank_hello introduce(const launch_environment& launch) {
  // Ranks that can reach the same abstract socket share a host.
  const std::uint64_t boot = fold_text(0, read_system_file("/proc/sys/kernel/random/boot_id") + this_host_name());
  const std::uint64_t host = file_identity(boot, "/proc/self/ns/net");
  const bool merged_output = launch.under_mpirun() || launch.launcher == launcher_kind::slurm;
  const std::uint64_t output = merged_output ? 0 : file_identity(boot, "/proc/self/fd/2");
  return {launch.job_name, launch.token, launch.rank, launch.size, host, output, quota_cores(), cpu_mask::allowed()};
}

LOCKSTEP_DETAIL_COLD inline std::string encode_hello(const rank_hello& hello) {
  std::string mask(most_cpus / 8, '\0');
  for (const int cpu : hello.cpus) {
    char& byte = mask[static_cast<std::size_t>(cpu / 8)];
    byte = static_cast<char>(byte | 1 << cpu % 8);
  }
  wire_writer out;
  out.put_text(hello.job_name).put_text(hello.token).put(hello.rank).put(hello.size).put(hello.host).put(hello.output);
  return out.put(hello.quota).put_text(mask.substr(0, mask.find_last_not_of('\0') + 1)).bytes();
}

LOCKSTEP_DETAIL_COLD inline rank_hello decode_hello(std::string_view bytes) {
  wire_reader in(bytes);
  rank_hello hello{std::string(in.get_text()), std::string(in.get_text()), in.get<int>(), in.get<int>(),
                   in.get<std::uint64_t>(),    in.get<std::uint64_t>(),    in.get<int>(), {}};
  const std::string_view mask = in.get_text();
  wire_reader::require(mask.size() <= most_cpus / 8);
  for (std::size_t cpu = 0; cpu < mask.size() * 8; ++cpu) {
    if ((static_cast<unsigned char>(mask[cpu / 8]) >> cpu % 8 & 1) != 0) hello.cpus.push_back(static_cast<int>(cpu));
  }
  wire_reader::require(hello.rank >= 0 && hello.rank < hello.size && hello.quota >= 1 && !hello.cpus.empty());
  return hello;
}

/// The ranks, in sets that agree in one field.
LOCKSTEP_DETAIL_COLD inline std::vector<std::vector<std::size_t>> ranks_by(const std::vector<rank_hello>& roster,
                                                                           std::uint64_t rank_hello::* field) {
  std::map<std::uint64_t, std::size_t> set_of;
  for (const rank_hello& hello : roster) set_of.emplace(hello.*field, set_of.size());
  std::vector<std::vector<std::size_t>> sets(set_of.size());
  for (std::size_t rank = 0; rank < roster.size(); ++rank) sets[set_of.at(roster[rank].*field)].push_back(rank);
  return sets;
}

/// `roster[r]` is rank r's. A processor that several ranks may use counts for each in part.
LOCKSTEP_DETAIL_COLD inline std::vector<rank_assignment> assign_ranks(const std::vector<rank_hello>& roster,
                                                                      std::uint64_t nonce) {
  const auto hosts = ranks_by(roster, &rank_hello::host);
  std::vector<rank_assignment> assignments(roster.size());
  for (const auto& host : hosts) {
    const auto local_size = static_cast<int>(host.size());
    std::vector<int> users(most_cpus);
    int cpus = 0;
    for (const std::size_t rank : host) {
      for (const int cpu : roster[rank].cpus) cpus += users[static_cast<std::size_t>(cpu)]++ == 0 ? 1 : 0;
    }
    int local_rank = 0;
    for (const std::size_t rank : host) {
      double share = 1e-6;
      for (const int cpu : roster[rank].cpus) share += 1.0 / users[static_cast<std::size_t>(cpu)];
      assignments[rank] = {nonce,
                           roster[rank].host,
                           local_rank++,
                           local_size,
                           static_cast<int>(hosts.size()),
                           std::min(cpus, roster[rank].quota),
                           std::min(static_cast<int>(share), roster[rank].quota / local_size)};
    }
  }
  for (const auto& same_output : ranks_by(roster, &rank_hello::output)) {
    for (const std::size_t rank : same_output) {
      assignments[rank].printing_rank = static_cast<int>(same_output[0]);
      assignments[rank].backup_printing_rank = same_output.size() > 1 ? static_cast<int>(same_output[1]) : -1;
    }
  }
  return assignments;
}

}  // namespace lockstep::detail
