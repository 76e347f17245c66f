// A rank of a program that can go on without others: what it has from one job to the next, within one call of `run`.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "lockstep/detail/control/survival_messages.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"

namespace lockstep::detail {

class survivor {
 public:
  /// It borrows the socket to the launcher.
  explicit survivor(int socket) noexcept : socket_(socket) {}

  /// Blocks until the launcher has a job for this rank, which `place` then describes, or knows that there will be none.
  LOCKSTEP_DETAIL_COLD survival_message::kind await_job() {
    survival_message{survival_message::kind::waiting, wire_writer().put(call_).bytes()}.send(socket_);
    while (const auto message = survival_message::receive(socket_, 0)) {
      if (message->what == survival_message::kind::placed) place_ = job_place::decode(message->body);
      if (message->what != survival_message::kind::abandoned) return message->what;
    }
    return survival_message::kind::given_up;
  }

  const job_place& place() const noexcept { return place_; }

  /// `started` is what the process was started with.
  LOCKSTEP_DETAIL_COLD launch_environment launch_from(launch_environment started) const {
    const job_place::numbers& now = place_.facts;
    started.first_local_rank = started.local_rank;
    started.rank = now.rank;
    started.size = now.size;
    started.local_rank = now.local_rank;
    started.local_size = now.local_size;
    started.hosts = now.hosts;
    started.master_address = place_.master_address;
    started.master_port = now.master_port;
    started.job_name = concat(now.job);
    return started;
  }

  /// While the ranks meet: throws if one of them will not come.
  void require_standing_job() const {
    pollfd word{socket_, POLLIN, 0};
    poll_for(&word, 1, 0);
    if (word.revents != 0) throw error(error_kind::rank_lost, "a rank was lost while the job was starting");
  }

  void tell_finished() const { survival_message{survival_message::kind::finished, {}}.send(socket_); }

  /// The launchers remember it, in case every rank that knows is lost.
  void tell_stored(std::string_view checkpoint) const {
    survival_message{survival_message::kind::stored, wire_writer().put(fold_text(0, checkpoint)).bytes()}.send(socket_);
  }

  /// Whether a rank of an earlier job has told that.
  bool was_stored(std::string_view checkpoint) const noexcept {
    return std::count(place_.stored.begin(), place_.stored.end(), fold_text(0, checkpoint)) != 0;
  }

  /// Whether a job of this rank has taken a step.
  bool has_trained() const noexcept { return has_trained_; }
  void note_training() noexcept { has_trained_ = true; }

  /// The object of this name that outlives this rank's jobs. It is made if there is none. Thread-safe.
  template <class Kept>
  std::shared_ptr<Kept> kept(const std::string& name) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<void>& found = kept_[name];
    if (!found) found = std::make_shared<Kept>();
    return std::static_pointer_cast<Kept>(found);
  }

 private:
  static int next_call() noexcept {
    static std::atomic<int> calls{0};
    return ++calls;
  }

  int socket_;
  int call_ = next_call();
  job_place place_;
  bool has_trained_ = false;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<void>> kept_;
};

}  // namespace lockstep::detail
