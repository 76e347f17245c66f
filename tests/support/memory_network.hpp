// A network between ranks that are threads, which counts what it carries.
#pragma once

#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "lockstep/detail/transport/network/network.hpp"

namespace test {

/// Like the slowest real network: a message moves only once both sides have posted it and the receiver polls.
class memory_network final : public lockstep::detail::network {
 public:
  struct message {
    const void* data;
    std::size_t bytes;
    bool has_arrived = false;
  };

  /// What all ranks share.
  struct cables {
    std::mutex mutex;
    std::map<std::tuple<std::uint64_t, int, int, int>, std::deque<std::shared_ptr<message>>> waiting;
    std::map<std::pair<int, int>, std::size_t> bytes;  ///< By the job ranks of the sender and the receiver.
  };

  memory_network(const lockstep::detail::group& members, cables& shared) : group_(members), cables_(shared) {}

  std::string name() const override { return "a test's network"; }

  std::unique_ptr<network> split(const lockstep::detail::group& part) override {
    return std::make_unique<memory_network>(part, cables_);
  }

  void post_send(std::size_t batch, const void* data, std::size_t bytes, int to, int tag) override {
    if (bytes == 0) return;
    const std::lock_guard lock(cables_.mutex);
    sends_.push_back({batch, std::make_shared<message>(message{data, bytes})});
    cables_.waiting[{group_.log().identity().id, group_.rank(), to, tag}].push_back(sends_.back().sent);
    cables_.bytes[{group_.job_rank().value(), group_.job_rank(to).value()}] += bytes;
  }

  void post_receive(std::size_t batch, void* data, std::size_t bytes, int from, int tag) override {
    if (bytes != 0) receives_.push_back({batch, data, bytes, from, tag});
  }

  bool test(std::size_t batch) override {
    const std::lock_guard lock(cables_.mutex);
    bool done = true;
    for (auto each = receives_.begin(); each != receives_.end();) {
      const bool has_arrived = deliver(*each);
      done = done && (has_arrived || each->batch != batch);
      each = has_arrived ? receives_.erase(each) : each + 1;
    }
    for (auto each = sends_.begin(); each != sends_.end();) {
      done = done && (each->sent->has_arrived || each->batch != batch);
      each = each->sent->has_arrived ? sends_.erase(each) : each + 1;
    }
    return done;
  }

 private:
  struct send {
    std::size_t batch;
    std::shared_ptr<message> sent;
  };

  struct receive {
    std::size_t batch;
    void* data;
    std::size_t bytes;
    int from;
    int tag;
  };

  bool deliver(const receive& posted) {
    auto& queue = cables_.waiting[{group_.log().identity().id, posted.from, group_.rank(), posted.tag}];
    if (queue.empty() || queue.front()->data == nullptr) return false;
    if (queue.front()->bytes != posted.bytes) throw std::logic_error("a receive does not have its send's size");
    std::memcpy(posted.data, queue.front()->data, posted.bytes);
    queue.front()->has_arrived = true;
    queue.pop_front();
    return true;
  }

  void end_turn(bool has_failed) noexcept override {
    if (!has_failed) return;
    const std::lock_guard lock(cables_.mutex);
    for (const send& each : sends_) each.sent->data = nullptr;
    receives_.clear();
  }

  const lockstep::detail::group& group_;
  cables& cables_;
  std::vector<send> sends_;
  std::vector<receive> receives_;
};

}  // namespace test
