// A rank's place in its job and on its host.
#pragma once

#include <algorithm>
#include <utility>

#include "lockstep/detail/rendezvous/roster.hpp"

namespace lockstep::detail {

class membership {
 public:
  membership(launch_environment launch, bool ranks_are_threads)
      : launch_(std::move(launch)), ranks_are_threads_(ranks_are_threads) {}

  /// Takes what rank 0 has worked out, or a guess until the ranks have met.
  LOCKSTEP_DETAIL_COLD void assign(const rank_assignment& given) {
    assignment_ = given;
    // The launcher's word stands, so that one machine can play several hosts.
    if (launch_.local_size > 0) assignment_.local_size = launch_.local_size;
    if (launch_.local_rank >= 0) assignment_.local_rank = launch_.local_rank;
    assignment_.local_rank %= assignment_.local_size;
    if (local_size() < given.local_size)
      assignment_.host = fold(given.host, static_cast<std::uint64_t>(given.local_rank - local_rank()));
    const int requested = environment_reader().requested_threads();
    threads_ = requested > 0 ? requested : cores();
  }

  /// The rank has moved to its GPU's NUMA node, and should compute with at most so many threads there.
  void note_move(int node, int most_threads) noexcept {
    gpu_node_ = node;
    __atomic_store_n(&threads_, std::min(threads(), most_threads), __ATOMIC_RELAXED);
  }

  const launch_environment& launch() const noexcept { return launch_; }
  int rank() const noexcept { return launch_.rank; }
  int size() const noexcept { return launch_.size; }
  int local_rank() const noexcept { return assignment_.local_rank; }
  int local_size() const noexcept { return assignment_.local_size; }
  /// Which of the host's GPUs is this rank's. It stays when other ranks are lost, perhaps with their GPUs.
  int device_slot() const noexcept { return launch_.first_local_rank >= 0 ? launch_.first_local_rank : local_rank(); }
  bool single_host() const noexcept { return local_size() == size(); }
  int hosts() const noexcept { return single_host() ? 1 : std::max({assignment_.hosts, launch_.hosts, 2}); }
  /// Equal for the ranks of one host, which can share memory.
  std::uint64_t host() const noexcept { return assignment_.host; }
  bool ranks_are_threads() const noexcept { return ranks_are_threads_; }

  /// That this host's ranks have between them.
  int host_cores() const noexcept { return assignment_.host_cores; }
  /// This rank's share of those, and at least 1.
  int cores() const noexcept { return std::max(assignment_.cores, 1); }
  /// This host has more ranks than cores.
  bool oversubscribed() const noexcept { return assignment_.cores == 0; }
  /// How many threads this rank should compute with.
  int threads() const noexcept { return __atomic_load_n(&threads_, __ATOMIC_RELAXED); }
  bool has_spare_core() const noexcept { return assignment_.cores > threads(); }
  /// The node of that move, or -1.
  int gpu_node() const noexcept { return gpu_node_; }

 private:
  launch_environment launch_;
  bool ranks_are_threads_;
  rank_assignment assignment_;
  int threads_ = 1;  ///< Any thread may read it during a move.
  int gpu_node_ = -1;
};

}  // namespace lockstep::detail
