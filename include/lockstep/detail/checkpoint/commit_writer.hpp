// Makes a commit: each rank copies its state, and gives its partner what only it has.
#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/byte_mover.hpp"
#include "lockstep/detail/checkpoint/commit_store.hpp"
#include "lockstep/detail/checkpoint/file_team.hpp"

namespace lockstep::detail {

/// Who keeps whose part, in a group of all the job's ranks. A host's ranks are consecutive, so the rank that is one
/// largest host further on is on another host, unless that host has a majority, without which no job goes on.
class partners {
 public:
  explicit partners(const group& members) : members_(members), member_of_(static_cast<std::size_t>(members.size())) {
    const job_place::numbers& place = members.job().survival()->place().facts;
    distance_ = place.hosts > 1 ? place.largest_host : 1;
    for (int member = 0; member < members.size(); ++member)
      member_of_[static_cast<std::size_t>(members.job_rank(member).value())] = member;
  }

  int keeper_for(int member) const noexcept { return further(member, distance_); }
  int kept_by(int member) const noexcept { return further(member, members_.size() - distance_); }

 private:
  int further(int member, int ranks) const noexcept {
    return member_of_[static_cast<std::size_t>((members_.job_rank(member).value() + ranks) % members_.size())];
  }

  const group& members_;
  std::vector<int> member_of_;
  int distance_ = 1;
};

/// On CPUs it uses only the transport unless something is wrong, since the control connections would cost more than the
/// copies.
class commit_writer {
 public:
  commit_writer(any_comm& comm, const commit_calls& calls, commit_store& store, call_site site)
      : comm_(comm), calls_(calls), store_(store), next_(store.spare()), site_(site) {}

  /// Collective. If it fails anywhere, all throw, and the last commit stays. If any rank `wants_check`, all call
  /// `check`.
  void run(const rank_state& state, bool wants_check, const std::function<void()>& check) {
    const std::uint64_t job = comm_.group().job().survival()->place().facts.number;
    store_.newest = {job, store_.newest.job == job ? store_.newest.count + 1 : 1};
    next_.name = {};
    for (auto& part : std::exchange(next_.parts, {})) unused_[part.first == own() ? 0 : 1] = std::move(part.second);
    std::exception_ptr failure;
    std::uint64_t own_bytes = 0;
    try {
      own_bytes = copy(state);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    next_.part_bytes = calls_.all_gather(failure ? failed : own_bytes | (wants_check ? check_bit : 0), site_);
    require_no_abort();
    if (std::count(next_.part_bytes.begin(), next_.part_bytes.end(), failed) != 0) {
      file_team(comm_, site_).all_do([&] {
        if (failure) std::rethrow_exception(failure);
      });
    }
    for (std::uint64_t& bytes : next_.part_bytes)
      wants_check |= (std::exchange(bytes, bytes & ~check_bit) & check_bit) != 0;
    if (wants_check) check();
    next_.name = store_.newest;
    if (comm_.size() > 1) swap_parts();
    // Only now may the last commit be written over, or anyone be told of this one.
    is_on_gpu() ? comm_.check(site_) : void(calls_.all_gather(0, site_));
    store_.last = 1 - store_.last;
    store_.used_in_job = job;
  }

 private:
  static constexpr std::uint64_t failed = UINT64_MAX;
  static constexpr std::uint64_t check_bit = std::uint64_t{1} << 62U;

  std::size_t own() const noexcept { return static_cast<std::size_t>(comm_.rank()); }

  bool is_on_gpu() const noexcept { return comm_.memory() != memory_kind::host; }

  /// A peer's abort can end this rank's calls of NCCL with garbage, before this rank has heard of any failure. Only the
  /// control connections can show that every rank got this far without one.
  void require_no_abort() {
    if (is_on_gpu()) comm_.check(site_);
  }

  /// Gives the size of this rank's own bundle.
  std::uint64_t copy(const rank_state& state) {
    std::vector<state_item> shared;
    std::vector<state_item> parts;
    bool lacks_shared = false;
    for (state_item& item : items_to_save(state)) {
      if (comm_.group().has_member(item.copy_of)) continue;
      // As in a save, only the first rank must have allocated it.
      if (!item.sharded && own() != 0 && item.view.data() == nullptr && item.view.size() != 0) lacks_shared = true;
      (item.sharded ? parts : shared).push_back(std::move(item));
    }
    const gpu_copies gpu = gpu_copies_of(comm_);
    lacks_shared ? next_.shared.resize(0) : next_.shared.fill(shared, {}, gpu);
    if (parts.empty() && state.blobs.empty()) return 0;
    unused_[0].fill(parts, state.blobs, gpu);
    return (next_.parts[own()] = std::move(unused_[0])).size();
  }

  void swap_parts() {
    const partners ring(comm_.group());
    const int from = ring.kept_by(comm_.rank());
    bundle& in = unused_[1];
    in.resize(next_.part_bytes[static_cast<std::size_t>(from)]);
    bundle nothing;
    bundle& out = next_.parts.empty() ? nothing : next_.parts.begin()->second;
    // A GPU's communicator stages the bytes, so they go in chunks.
    for (std::size_t done = 0; done < std::max(out.size(), in.size()); done += file_chunk_bytes) {
      const auto chunk_of = [&](bundle& whole) {
        const std::size_t begin = std::min(done, whole.size());
        return host_view(whole.data() + begin, std::min(file_chunk_bytes, whole.size() - begin), dtype::u8);
      };
      calls_.swap(chunk_of(out), ring.keeper_for(comm_.rank()), chunk_of(in), from, site_);
    }
    require_no_abort();
    if (in.size() != 0) next_.parts[static_cast<std::size_t>(from)] = std::move(in);
  }

  any_comm& comm_;
  const commit_calls& calls_;
  commit_store& store_;
  held_commit& next_;
  call_site site_;
  std::array<bundle, 2> unused_;  ///< The memory of the commit before last: for this rank's part, and for another's.
};

}  // namespace lockstep::detail
