// Rank 0's loop, which rewrites the report until its job ends.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/coordinator.hpp"
#include "lockstep/detail/launch/outcome.hpp"
#include "lockstep/detail/os/interruption.hpp"
#include "lockstep/detail/report/disk_thread.hpp"
#include "lockstep/detail/report/files.hpp"

namespace lockstep::detail::reporting {

/// What a rank sends for the report: what its body has returned, or 0, and then its records.
inline std::string encode_news(int status, std::string_view records) {
  return concat(wire_writer().put(status).bytes(), records);
}

/// One thread calls `run`. The others never wait for more than a copy of rank 0's own records.
class report_writer {
 public:
  /// It borrows `own` until it is told to end. `may_be_replaced` is for a job that another may follow.
  LOCKSTEP_DETAIL_COLD report_writer(std::string folder, int ranks, double timeout, bool may_be_replaced,
                                     job_story story, const recorder& own)
      : folder_(std::move(folder)),
        may_be_replaced_(may_be_replaced),
        lease_seconds_(timeout / 2),
        feed_(std::make_shared<report_feed>(story.run, ranks)),
        story_(std::move(story)),
        records_(static_cast<std::size_t>(ranks)),
        statuses_(records_.size()),
        own_(&own) {
    // Until there is a coordinator to vouch. A job that follows another has one before it writes.
    if (ranks == 1 || !may_be_replaced) feed_->vouch(std::numeric_limits<double>::max());
  }

  const std::shared_ptr<report_feed>& feed() const noexcept { return feed_; }

  /// In a job of one, which has no coordinator to bring them.
  void put_last_records(std::string news) {
    const std::lock_guard lock(mutex_);
    own_ = nullptr;
    feed_->put_records(0, std::move(news));
  }

  // The first of these three stands.
  /// Every rank has left. The feed has their last records.
  void finish() { end(order::finish, {}); }
  void fail(std::string cause) { end(order::fail, std::move(cause)); }
  /// Nothing more is written.
  void abandon() { end(order::abandon, {}); }

  /// Before `run`, where no launcher of ours would write that the job was interrupted.
  void hold_interruptions() { interruption_.emplace(); }

  LOCKSTEP_DETAIL_COLD void run(const notifier& out) {
    try {
      write_until_end(out);
    } catch (const std::exception& failure) {
      warn_of_unwritten_report(out, failure.what());
    }
    interruption_.reset();
  }

 private:
  enum class order : std::uint8_t { go_on, finish, fail, abandon };

  /// How long the ranks get to send their records. Late ones are in the next rewrite.
  static constexpr double answer_seconds = 3 * heartbeat_seconds;

  int held_signal() const noexcept { return interruption_ ? interruption_->held_signal() : 0; }

  LOCKSTEP_DETAIL_COLD void write_until_end(const notifier& out) {
    const double start = monotonic_seconds();
    for (bool has_warned = false;;) {
      const double begun = monotonic_seconds();
      try {
        write_running();
      } catch (const std::exception& failure) {
        if (!std::exchange(has_warned, true)) warn_of_unwritten_report(out, failure.what());
      }
      // Often at first, so that a short job is seen too.
      const double interval = std::clamp((begun - start) / 2, 0.5, rewrite_seconds);
      if (!pause(begun + interval - answer_seconds - monotonic_seconds())) break;
      feed_->ask_for_news();
      if (!pause(answer_seconds)) break;
    }
    write_last();
  }

  LOCKSTEP_DETAIL_COLD void end(order given, std::string cause) {
    const std::lock_guard lock(mutex_);
    if (order_ != order::go_on) return;
    if (given == order::fail) glance_at_own();
    own_ = nullptr;
    cause_ = std::move(cause);
    order_ = given;
    ordered_.notify_all();
  }

  /// With the mutex held. In a larger job they come through the coordinator, as the others' do.
  void glance_at_own() {
    if (own_ == nullptr || records_.size() > 1) return;
    if (const auto records = encode_at_a_glance(*own_)) feed_->put_records(0, encode_news(0, *records));
  }

  /// Whether the job still runs afterwards.
  bool pause(double seconds) {
    std::unique_lock lock(mutex_);
    const auto has_ended = [this] { return order_ != order::go_on || held_signal() != 0; };
    // A signal's handler cannot wake this thread.
    for (const double end = monotonic_seconds() + seconds; !has_ended() && monotonic_seconds() < end;) {
      const double left = std::min(end - monotonic_seconds(), heartbeat_seconds);
      ordered_.wait_for(lock, std::chrono::milliseconds(timeout_milliseconds(left)));
    }
    return !has_ended();
  }

  /// The others give rank 0 up only after a whole timeout of silence. Within half of one, none of them writes here.
  bool holds_lease() const noexcept { return wall_seconds() - feed_->vouched_at() < lease_seconds_; }

  LOCKSTEP_DETAIL_COLD void write_running() {
    if (!holds_lease()) return;
    {
      const std::lock_guard lock(mutex_);
      glance_at_own();
    }
    take_news();
    write(job_state::running, [this] { return order_ != order::abandon && holds_lease(); });
  }

  LOCKSTEP_DETAIL_COLD void write_last() {
    if (order_ == order::abandon) return;
    if (held_signal() != 0) {
      const std::lock_guard lock(mutex_);
      glance_at_own();
    }
    take_news();
    if (held_signal() != 0) {
      story_.cause = "stopped by " + signal_text(held_signal());
      return write(job_state::stopped, {});
    }
    if (order_ == order::fail) {
      // A rank 0 that wakes from a stall finds the others gone, but they knew better why.
      if (const written_report found(folder_); found.is_of(story_.run) && !found.says(job_state::running)) return;
      story_.cause = cause_;
      return write(job_state::failed, [this] { return !may_be_replaced_ || holds_lease(); });
    }
    story_.held_up = {};
    job_state state = job_state::finished;
    for (std::size_t rank = 0; rank < statuses_.size() && state != job_state::failed; ++rank) {
      if (statuses_[rank] == 0) continue;
      const bool stops = statuses_[rank] == stopped_status;
      state = stops ? job_state::stopped : job_state::failed;
      story_.cause = stops ? orderly_stop : concat("rank ", rank, " ended with status ", statuses_[rank]);
    }
    write(state, {});
  }

  LOCKSTEP_DETAIL_COLD void take_news() {
    std::vector<std::string> news(records_.size());
    feed_->take_records(news);
    for (std::size_t rank = 0; rank < news.size(); ++rank) {
      if (news[rank].empty()) continue;
      statuses_[rank] = wire_reader(news[rank]).get<int>();
      records_[rank] = std::move(news[rank].erase(0, sizeof(int)));
    }
    story_.held_up = feed_->last_standstill();
  }

  LOCKSTEP_DETAIL_COLD void write(job_state state, const write_permit& permit) {
    if (permit && !permit()) return;
    if (!std::exchange(has_taken_over_, true)) remove_drafts(folder_);
    std::vector<breakdown> groups = break_down_groups(records_);
    if (groups.empty()) groups = without_steps(static_cast<int>(records_.size()));
    story_.state = state;
    story_.written_at = wall_seconds();
    write_files(folder_, groups, story_, permit);
  }

  const std::string folder_;
  const bool may_be_replaced_;
  const double lease_seconds_;
  const std::shared_ptr<report_feed> feed_;

  // Only `run` changes these.
  job_story story_;
  std::vector<std::string> records_;
  std::vector<int> statuses_;
  bool has_taken_over_ = false;
  std::optional<interruption_delay> interruption_;

  std::mutex mutex_;
  std::condition_variable ordered_;
  std::atomic<order> order_{order::go_on};
  std::string cause_;
  const recorder* own_;
};

}  // namespace lockstep::detail::reporting
