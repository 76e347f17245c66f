// What a pass holds on one rank: the graphs of its remote calls, and the gradients that their backward has left.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail::rpc {

inline std::int64_t steady_ticks() noexcept { return std::chrono::steady_clock::now().time_since_epoch().count(); }

struct pass_id {
  std::uint64_t rank = 0;  ///< That began it.
  std::uint64_t number = 0;

  friend bool operator<(const pass_id& a, const pass_id& b) noexcept {
    return a.rank != b.rank ? a.rank < b.rank : a.number < b.number;
  }
};

void note_dropped_gradients(endpoint& service) noexcept;

/// Thread-safe. Each handler that is passed a pass has one of its own, which its graph keeps. So the graphs form a tree
/// under the rank that began the pass, and the handles to the gradients climb that tree with backward's answers.
class pass_state {
 public:
  pass_state(std::shared_ptr<endpoint> own, pass_id named, bool begins_it) noexcept
      : service(std::move(own)), id(named), is_root(begins_it) {}

  pass_state(const pass_state&) = delete;
  pass_state& operator=(const pass_state&) = delete;
  ~pass_state() {
    if (is_root && !gradients_.empty() && std::uncaught_exceptions() == 0) note_dropped_gradients(*service);
  }

  /// While one lives, a handler's pass takes gradients.
  class backward_scope {
   public:
    explicit backward_scope(pass_state& pass) noexcept : pass_(pass) { ++pass_.backward_calls_; }
    backward_scope(const backward_scope&) = delete;
    backward_scope& operator=(const backward_scope&) = delete;
    ~backward_scope() { --pass_.backward_calls_; }

   private:
    pass_state& pass_;
  };

  std::uint64_t add_graph(any_handle graph) {
    const std::lock_guard lock(mutex_);
    require_open();
    graphs_.emplace(++last_graph_, std::move(graph));
    without_backward_.insert(last_graph_);
    return last_graph_;
  }

  any_handle graph_for_backward(std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    require_backward();
    const auto found = graphs_.find(number);
    if (found == graphs_.end()) service->refuse("backward came to a remote call whose graph has been released already");
    without_backward_.erase(number);
    backward_ranks_.insert(found->second->owner);
    return found->second;
  }

  void release_graph(std::uint64_t number) noexcept {
    const std::lock_guard lock(mutex_);
    graphs_.erase(number);
    without_backward_.erase(number);
  }

  /// A call that was released without its backward is taken to be of no use, unless all were.
  bool lacks_backward() {
    const std::lock_guard lock(mutex_);
    return !without_backward_.empty() || (last_graph_ != 0 && backward_ranks_.empty());
  }

  /// The callees whose backward has left no gradient there.
  std::vector<int> ranks_without_gradients() {
    const std::lock_guard lock(mutex_);
    std::vector<int> ranks;
    for (const int rank : backward_ranks_) {
      if (gradients_.count(rank) == 0) ranks.push_back(rank);
    }
    return ranks;
  }

  void hold_gradients(const std::vector<any_handle>& sums) {
    const std::lock_guard lock(mutex_);
    require_backward();
    for (const any_handle& each : sums) gradients_.emplace(each->owner, each);
  }

  /// One for each rank that has any.
  std::vector<any_handle> gradients() {
    const std::lock_guard lock(mutex_);
    require_open();
    std::vector<any_handle> all;
    all.reserve(gradients_.size());
    for (const auto& each : gradients_) all.push_back(each.second);
    return all;
  }

  bool has_gradients_on(int rank) {
    const std::lock_guard lock(mutex_);
    require_backward();
    return gradients_.count(rank) != 0;
  }

  void end() noexcept {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
    graphs_.clear();
    gradients_.clear();
  }

  void require_not_ended() {
    const std::lock_guard lock(mutex_);
    require_open();
  }

  const std::shared_ptr<endpoint> service;
  const pass_id id;
  const bool is_root;
  const std::int64_t began_at = steady_ticks();  ///< On this rank.
  std::atomic<bool> is_spoilt{false};  ///< A backward call has failed, and may have left a part of its gradients.
  std::weak_ptr<reference> target;     ///< The object whose method it was passed to.
  std::string note;                    ///< From the caller's autograd, about the call that brought the pass here.

 private:
  void require_open() const {
    if (has_ended_) service->refuse("this remote::pass has been stepped; make a new one for each step");
  }

  void require_backward() const {
    require_open();
    if (is_root || backward_calls_ > 0) return;
    service->refuse("a handler adds gradients to its caller's pass only in the backward that it has recorded");
  }

  std::mutex mutex_;
  std::map<std::uint64_t, any_handle> graphs_;
  std::map<int, any_handle> gradients_;
  std::set<std::uint64_t> without_backward_;
  std::set<int> backward_ranks_;
  std::uint64_t last_graph_ = 0;
  bool has_ended_ = false;
  std::atomic<int> backward_calls_{0};
};

std::shared_ptr<pass_state> begin_pass(endpoint& service);
std::shared_ptr<pass_state> join_pass(endpoint& service, pass_id id);
void add_gradient(pass_state& pass, const tensor_view& value, const tensor_view& gradient);

}  // namespace lockstep::detail::rpc
