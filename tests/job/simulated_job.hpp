// Ranks that exist only as call logs, and the coordinator's view of them, on a clock that the test turns.
#pragma once

#include <deque>
#include <numeric>

#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/control/diagnosis.hpp"

namespace lockstep::detail {

class simulated_job {
 public:
  /// By rank of the job; null for those that are not members.
  using logs = std::vector<call_log*>;

  explicit simulated_job(int size = 3) : doctor(size, 600), ranks_(static_cast<std::size_t>(size)) {
    std::vector<int> everyone(ranks_.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    world = group_of(everyone, "");
  }

  logs group_of(const std::vector<int>& members, const std::string& label) {
    logs made(ranks_.size());
    group_identity identity{++groups_ | (label.empty() ? 0 : group_identity::split_bit),
                            static_cast<int>(members.size()), 0};
    for (const int member : members) {
      simulated_rank& own = ranks_.at(static_cast<std::size_t>(member));
      made[static_cast<std::size_t>(member)] = &own.groups.emplace_back(identity, label, own.serials);
      ++identity.index;
    }
    return made;
  }

  void enter(std::size_t rank, std::uint64_t count, std::uint64_t balance = 0) { enter(world, rank, count, balance); }

  static void enter(const logs& group, std::size_t rank, std::uint64_t count = 8, std::uint64_t balance = 0) {
    call made{{0, count, 0, -1, operation::all_reduce}, {"train.cpp", 7}, balance};
    group.at(rank)->enter({&made, 1});
  }

  /// Gives the rank a thread that is in no call.
  void add_free_thread(std::size_t rank) { ranks_.at(rank).threads.push_back(-1); }

  /// Heartbeats from the first `ranks` ranks, and what comes of them.
  std::string beat(double now, std::size_t ranks = SIZE_MAX) {
    std::optional<fault> found;
    for (std::size_t rank = 0; rank < std::min(ranks, ranks_.size()) && !found; ++rank) {
      rank_status status;
      if (doctor.needs_threads_of(static_cast<int>(rank))) status.threads = {ranks_[rank].threads, {}};
      for (call_log& log : ranks_[rank].groups) {
        if (auto news = log.report()) status.groups.push_back(std::move(*news));
      }
      found = doctor.observe(static_cast<int>(rank), decode_status(encode_status(status), files_), now);
    }
    if (!found) found = doctor.examine(now);
    return found ? found->as_error().what() : "";
  }

  /// Heartbeats at their real pace, until there is a fault or the time is up.
  std::string beat_for(double seconds) {
    std::string found;
    for (const double end = now_ + seconds; found.empty() && now_ < end; now_ += 0.1) found = beat(now_);
    return found;
  }

  diagnosis doctor;
  logs world;

 private:
  struct simulated_rank {
    std::atomic<std::uint64_t> serials{0};
    std::deque<call_log> groups;
    std::vector<int> threads{this_thread_id()};
  };

  std::vector<simulated_rank> ranks_;
  std::uint64_t groups_ = 0;
  file_names files_;
  double now_ = 0;
};

}  // namespace lockstep::detail
