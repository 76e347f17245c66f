// What moves bytes between the members of a group that are on different hosts. MPI and UCX each implement it.
#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

/// Between two members, the messages of one tag arrive in the order in which they were posted.
using message_tag = int;
inline constexpr message_tag message_tags = 16;

/// Names transfers that are tested together. It is a small number of the caller's choice, free again once they are
/// done.
using transfer_batch = std::size_t;

/// For one group, and one thread at a time. Members are indices in the group. Nothing here waits for a transfer, and
/// data may move only during these calls. An error fails the job, and throws its first cause.
class network {
 public:
  network() = default;
  network(const network&) = delete;
  network& operator=(const network&) = delete;
  virtual ~network() = default;

  /// For the start-up line.
  virtual std::string name() const = 0;

  /// What the others need in order to send to this member. It can receive before it has learnt theirs.
  virtual std::string address() const { return {}; }
  virtual void learn(const std::vector<std::string>& /*addresses*/) {}

  /// On every member, each with the group that its `split` gave. It may block.
  virtual std::unique_ptr<network> split(const group& part) = 0;

  /// Both sides give the same size. Nothing is sent for 0 bytes. The memory must stay until the batch is done.
  virtual void post_send(transfer_batch batch, const void* data, std::size_t bytes, int to, message_tag tag) = 0;
  virtual void post_receive(transfer_batch batch, void* data, std::size_t bytes, int from, message_tag tag) = 0;
  /// Whether all of the batch's transfers are done.
  virtual bool test(transfer_batch batch) = 0;

  /// Whether a failure has left transfers behind that cannot be stopped. Their memory must then never be freed.
  virtual bool has_strays() const noexcept { return false; }

  /// Whether a thread may use it while others use the networks of other groups.
  virtual bool allows_threads() const noexcept { return true; }

  /// After a failure, for transfers that no `turn` was held around.
  void give_up() noexcept { end_turn(true); }

  /// Held around the transfers of one call. If it ends by an exception, they are given up.
  class turn {
   public:
    explicit turn(network& used) : used_(used) { used_.begin_turn(); }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() { used_.end_turn(std::uncaught_exceptions() != exceptions_before_); }

   private:
    network& used_;
    int exceptions_before_ = std::uncaught_exceptions();
  };

 private:
  virtual void begin_turn() {}
  /// Receives that have not begun must not write to the caller's memory after it has been told of a failure.
  virtual void end_turn(bool has_failed) noexcept = 0;
};

/// Throws the job's first cause. It gives the coordinator two seconds to find one, since that can name a rank or both
/// calls, and else makes `symptom` the cause.
[[noreturn]] LOCKSTEP_DETAIL_COLD inline void raise_unless_diagnosed(monitor& job, const error& symptom) {
  for (int pauses = 0; pauses < 400 && !job.failed(); ++pauses) pause_for(0.005);
  job.raise(symptom);
}

}  // namespace lockstep::detail
