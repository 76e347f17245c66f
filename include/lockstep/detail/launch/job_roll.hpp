// Who is in a job that can lose ranks, and what each launcher tells the others. It touches no socket.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/detail/control/survival_messages.hpp"

namespace lockstep::detail {

/// The members of one job. A slot is the local rank that a process was started with.
struct job_roll {
  struct host {
    bool is_in = true;
    std::vector<int> slots;  ///< Ascending. A host that has lost all its ranks stays in, without weight.
  };

  std::uint64_t number = 0;  ///< 0 stands for all the ranks that were started, before their first job.
  std::uint64_t id = 0;
  std::uint64_t launch = 0;  ///< The id of the first roll.
  int leader = 0;
  int call = 0;  ///< Of `run`.
  std::vector<host> hosts;
  std::vector<std::uint64_t> stored;  ///< As in `job_place`.
  std::string news;  ///< What was lost since the last roll, and what follows. Empty unless this is a recovery.

  /// A higher leader has seen the lower one go.
  bool follows(const job_roll& other) const noexcept {
    return std::tie(number, leader) > std::tie(other.number, other.leader);
  }

  int first_rank_of(std::size_t index) const noexcept {
    std::size_t ranks = 0;
    for (std::size_t before = 0; before < index; ++before) ranks += hosts[before].slots.size();
    return static_cast<int>(ranks);
  }
  int size() const noexcept { return first_rank_of(hosts.size()); }

  /// The host of rank 0.
  std::size_t first_host() const noexcept {
    std::size_t index = 0;
    while (index + 1 < hosts.size() && hosts[index].slots.empty()) ++index;
    return index;
  }

  LOCKSTEP_DETAIL_COLD job_place::numbers place_of(std::size_t index, int local_rank) const noexcept {
    job_place::numbers place{id,
                             number,
                             launch,
                             first_rank_of(index) + local_rank,
                             size(),
                             local_rank,
                             static_cast<int>(hosts[index].slots.size()),
                             0};
    for (const host& each : hosts) {
      place.hosts += each.slots.empty() ? 0 : 1;
      place.largest_host = std::max(place.largest_host, static_cast<int>(each.slots.size()));
    }
    return place;
  }
};

/// All that is said of ranks is about the job of `roll`.
struct host_status {
  struct flags {
    bool has_opted_in = false;  ///< A rank here has asked for a job.
    bool is_broken = false;     ///< One of its members here is lost, or could not be placed.
    bool is_settled = false;    ///< Every rank here waits for the next job, or is lost for good.
    bool is_done = false;       ///< No process runs here.
  };

  job_roll roll;
  flags facts;
  int finished_call = 0;
  int lost_ranks = 0;
  int wanted_call = 0;       ///< The call for which ranks here need a job, or 0.
  std::vector<int> waiting;  ///< Their slots.
  std::vector<int> accused;  ///< Ranks that have kept others waiting until the deadline.
  std::vector<std::uint64_t> stored;
  std::string losses;
  std::string cause;    ///< The first that a rank here has given.
  std::string failure;  ///< Why no job follows, on any host.

  LOCKSTEP_DETAIL_COLD std::string encode() const {
    wire_writer out;
    out.put(roll.number)
        .put(roll.id)
        .put(roll.launch)
        .put(roll.leader)
        .put(roll.call)
        .put_text(roll.news)
        .put_list(roll.stored);
    for (const job_roll::host& each : roll.hosts) out.put(each.is_in).put_list(each.slots);
    out.put(facts)
        .put(finished_call)
        .put(lost_ranks)
        .put(wanted_call)
        .put_list(waiting)
        .put_list(accused)
        .put_list(stored);
    return out.put_text(losses).put_text(cause).put_text(failure).bytes();
  }

  LOCKSTEP_DETAIL_COLD static host_status decode(std::string_view bytes, std::size_t hosts) {
    wire_reader in(bytes);
    host_status status;
    job_roll& roll = status.roll;
    roll.news = in.read(roll.number).read(roll.id).read(roll.launch).read(roll.leader).read(roll.call).get_text();
    roll.stored = in.get_list<std::uint64_t>();
    while (roll.hosts.size() < hosts) roll.hosts.push_back({in.get<bool>(), in.get_list<int>()});
    status.waiting = in.read(status.facts)
                         .read(status.finished_call)
                         .read(status.lost_ranks)
                         .read(status.wanted_call)
                         .get_list<int>();
    status.accused = in.get_list<int>();
    status.stored = in.get_list<std::uint64_t>();
    status.losses = in.get_text();
    status.cause = in.get_text();
    status.failure = in.get_text();
    return status;
  }
};

/// The list travels in every status, and a program may save to a new folder each time. Its first are those to keep.
inline void note_stored(std::vector<std::uint64_t>& stored, std::uint64_t checkpoint) {
  constexpr std::size_t most = 256;
  if (stored.size() < most && std::count(stored.begin(), stored.end(), checkpoint) == 0) stored.push_back(checkpoint);
}

inline void append_clause(std::string& text, std::string_view clause) {
  if (!clause.empty()) text += concat(text.empty() ? "" : "; ", clause);
}

inline std::string first_line_of(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace lockstep::detail
