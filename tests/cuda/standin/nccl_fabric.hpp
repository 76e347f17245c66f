// What NCCL's kernels do, on the streams' threads. Calls that differ in kind, root or bytes hang until
// they are aborted; calls that differ only in type or operation complete with nonsense.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <list>
#include <mutex>
#include <type_traits>
#include <vector>

#include "lockstep/detail/base/dtypes.hpp"

namespace standin {

enum class transfer_kind { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

struct transfer {
  transfer_kind kind;
  const void* from;
  void* to;
  std::size_t count;
  lockstep::dtype type;
  ncclRedOp_t op = ncclSum;
  int root = -1;  ///< Or the peer.
  int rank = 0;
  bool done = false;

  std::size_t bytes() const { return count * size_of(type); }
  bool is_collective() const { return kind != transfer_kind::send && kind != transfer_kind::receive; }
};

/// As NCCL does it: every partial result is rounded to T, the mean of floats multiplies each input by
/// 1/N in T, and the mean of integers divides a sum that has wrapped.
template <class T>
T reduce_element(const std::vector<transfer*>& ranks, std::size_t index) {
  constexpr bool whole = std::is_integral_v<T>;
  using number = std::conditional_t<whole || std::is_same_v<T, double>, T, float>;
  const auto rounded = [](auto value) { return static_cast<number>(static_cast<T>(value)); };
  const ncclRedOp_t op = ranks[0]->op;
  const auto size = static_cast<number>(ranks.size());
  number result{};
  for (const transfer* rank : ranks) {
    auto value = static_cast<number>(static_cast<const T*>(rank->from)[index]);
    if (!whole && op == ncclAvg) value = rounded(value * rounded(1 / size));
    if (rank == ranks[0]) {
      result = value;
    } else if (op == ncclMin || op == ncclMax) {
      result = op == ncclMin ? std::min(result, value) : std::max(result, value);
    } else if constexpr (whole) {
      result = static_cast<T>(static_cast<std::uint64_t>(result) + static_cast<std::uint64_t>(value));
    } else {
      result = rounded(result + value);
    }
  }
  return static_cast<T>(whole && op == ncclAvg ? static_cast<number>(result / size) : result);
}

inline std::vector<char> result_of(const std::vector<transfer*>& ranks) {
  const transfer& first = *ranks[0];
  std::vector<char> result;
  const auto append = [&](const transfer* rank) {
    result.insert(result.end(), static_cast<const char*>(rank->from),
                  static_cast<const char*>(rank->from) + rank->bytes());
  };
  if (first.kind == transfer_kind::broadcast) {
    append(ranks[static_cast<std::size_t>(first.root)]);
  } else if (first.kind == transfer_kind::all_gather) {
    std::for_each(ranks.begin(), ranks.end(), append);
  } else {
    const std::size_t count = first.count * (first.kind == transfer_kind::reduce_scatter ? ranks.size() : 1);
    result.resize(count * size_of(first.type));
    const auto reduce = [&](auto tag) {
      using element = typename decltype(tag)::type;
      for (std::size_t i = 0; i < count; ++i) {
        lockstep::detail::store_unaligned(&result[i * sizeof(element)], reduce_element<element>(ranks, i));
      }
    };
    lockstep::detail::is_floating(first.type) ? lockstep::detail::visit_floating(first.type, reduce)
                                              : lockstep::detail::visit_integer(first.type, reduce);
  }
  return result;
}

/// Joins the ranks of one communicator.
class fabric {
 public:
  explicit fabric(int ranks) : states_(static_cast<std::size_t>(ranks), link::up) {}

  int size() const { return static_cast<int>(states_.size()); }

  /// Blocks until all of a rank's group is done, or the rank is aborted. Collectives go one at a time.
  void run(std::vector<transfer> group) {
    std::unique_lock lock(mutex_);
    const int rank = group.front().rank;
    const auto wait_for = [&](const transfer& mine) {
      match();
      changed_.wait(lock, [&] { return mine.done || state(rank) == link::aborted; });
    };
    for (transfer& each : group) {
      if (!each.is_collective()) posted_.push_back(&each);
    }
    for (transfer& each : group) {
      if (each.is_collective()) posted_.push_back(&each);
      wait_for(each);
    }
    posted_.remove_if([&](const transfer* each) { return each->rank == rank; });
  }

  void cut(int rank) { set(rank, link::cut); }
  void abort(int rank) { set(rank, link::aborted); }

 private:
  enum class link { up, cut, aborted };

  link& state(int rank) { return states_[static_cast<std::size_t>(rank)]; }

  void set(int rank, link next) {
    const std::lock_guard lock(mutex_);
    state(rank) = next;
    changed_.notify_all();
  }

  bool is_live(const transfer* each) { return !each->done && state(each->rank) == link::up; }

  void match() {
    std::vector<transfer*> ranks(states_.size());
    for (transfer* each : posted_) {
      if (is_live(each) && each->is_collective()) ranks[static_cast<std::size_t>(each->rank)] = each;
      if (is_live(each) && each->kind == transfer_kind::send) deliver(*each);
    }
    const auto agrees = [&](const transfer* each) {
      return each != nullptr && each->kind == ranks[0]->kind && each->bytes() == ranks[0]->bytes() &&
             each->root == ranks[0]->root;
    };
    if (std::all_of(ranks.begin(), ranks.end(), agrees)) complete(ranks);
    changed_.notify_all();
  }

  void deliver(transfer& sent) {
    const auto found = std::find_if(posted_.begin(), posted_.end(), [&](const transfer* each) {
      return is_live(each) && each->kind == transfer_kind::receive && each->rank == sent.root &&
             each->root == sent.rank;
    });
    if (found == posted_.end() || (*found)->bytes() != sent.bytes()) return;
    std::memcpy((*found)->to, sent.from, sent.bytes());
    sent.done = (*found)->done = true;
  }

  static void complete(const std::vector<transfer*>& ranks) {
    const std::vector<char> result = result_of(ranks);
    for (transfer* each : ranks) {
      if (each->kind == transfer_kind::reduce_scatter) {
        std::memcpy(each->to, &result[static_cast<std::size_t>(each->rank) * each->bytes()], each->bytes());
      } else if (each->kind != transfer_kind::reduce || each->rank == each->root) {
        std::memcpy(each->to, result.data(), result.size());
      }
      each->done = true;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<link> states_;
  std::list<transfer*> posted_;
};

}  // namespace standin
