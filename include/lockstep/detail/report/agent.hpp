// Each rank's part in the files of LOCKSTEP_REPORT. All send their records; rank 0 writes; and two others stand in
// for a rank 0 that is silent or dead.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lockstep/detail/group/membership.hpp"
#include "lockstep/detail/group/survivor.hpp"
#include "lockstep/detail/report/writer.hpp"

namespace lockstep::detail::reporting {

class rank_agent final : public report_agent {
 public:
  /// It borrows the recorder and the survivor, which may be null.
  LOCKSTEP_DETAIL_COLD rank_agent(const membership& place, const recorder& own, survivor* survival, double timeout,
                                  const notifier& out)
      : own_(own), survival_(survival), out_(out), ranks_(place.size()), timeout_(timeout) {
    if (folder_.empty()) return;
    // The last rank is the likeliest to outlive rank 0's host.
    stands_in_ = place.rank() != 0 && !place.ranks_are_threads() && (place.rank() == 1 || place.rank() == ranks_ - 1);
    if (place.rank() == 0) start_writer();
  }

  ~rank_agent() override {
    if (writer_) writer_->abandon();
  }

  std::shared_ptr<report_feed> feed() const noexcept override { return writer_ ? writer_->feed() : nullptr; }

  LOCKSTEP_DETAIL_COLD std::optional<std::string> records_for(std::uint64_t run) override {
    run_ = run;
    const std::optional<std::string> records = encode_at_a_glance(own_);
    if (!records) return std::nullopt;
    return encode_news(0, *records);
  }

  bool stands_in() const noexcept override { return stands_in_; }

  LOCKSTEP_DETAIL_COLD void note_silent_coordinator(const standstill& own) override {
    const std::lock_guard lock(mutex_);
    job_story story{job_state::running, run_};
    if (*has_ended_ || story.written_at < next_note_ || (thread_ && !thread_->is_done())) return;
    next_note_ = story.written_at + rewrite_seconds;
    story.held_up = own;
    write_in_background([story, folder = folder_, has_ended = has_ended_, timeout = timeout_] {
      const written_report found(folder);
      if (!found.is_of(story.run) || !found.says(job_state::running)) return;
      found.amend(story, [&] { return !*has_ended && wall_seconds() - story.written_at < timeout / 2; });
    });
  }

  LOCKSTEP_DETAIL_COLD void note_failure(const fault& cause, bool has_lost_coordinator) noexcept override {
    if (folder_.empty() || process_.is_inherited()) return;
    const std::lock_guard lock(mutex_);
    if (has_ended_->exchange(true)) return;
    // Only the launcher knows whether the job will go on, and the next one must not wait for a disk.
    if (survival_ != nullptr && !is_beyond_recovery(cause)) {
      if (writer_) writer_->abandon();
      return thread_.reset();
    }
    if (writer_) return writer_->fail(cause.as_error().what());
    if (stands_in_ && has_lost_coordinator && survival_ == nullptr) have_last_word(cause.as_error().what());
  }

  LOCKSTEP_DETAIL_COLD std::string last_records(int status) override {
    const std::string records = encode(own_.records(), true);
    const bool is_wanted = !records.empty() || (status != 0 && (run_ != 0 || !folder_.empty()));
    std::string news = is_wanted ? encode_news(status, records) : "";
    if (writer_ && ranks_ == 1) writer_->put_last_records(news);
    return news;
  }

  LOCKSTEP_DETAIL_COLD void conclude() noexcept override {
    if (folder_.empty() || process_.is_inherited()) return;
    std::unique_lock lock(mutex_);
    *has_ended_ = true;
    const std::unique_ptr<disk_thread> last = std::move(thread_);
    lock.unlock();
    if (survival_ != nullptr) keep_history();
    if (writer_) writer_->finish();
    if (last) last->wait();
  }

 private:
  LOCKSTEP_DETAIL_COLD void start_writer() {
    job_story story{job_state::running, new_run_number()};
    if (survival_ != nullptr) {
      story.recoveries = survival_->place().facts.recoveries;
      story.recovery_causes = survival_->place().causes;
      story.earlier = *history();
    }
    writer_ = std::make_shared<report_writer>(folder_, ranks_, timeout_, survival_ != nullptr, std::move(story), own_);
    if (out_.launcher_socket < 0) writer_->hold_interruptions();
    write_in_background([writer = writer_, out = out_] { writer->run(out); });
  }

  LOCKSTEP_DETAIL_COLD void have_last_word(const char* cause) noexcept {
    const job_story story{job_state::failed, run_, wall_seconds(), cause};
    write_in_background([story, folder = folder_, ranks = ranks_] {
      // Rank 0 or its launcher may have seen the job end in another way.
      const auto is_news = [&] {
        const written_report now(folder);
        return !now.is_of(story.run) || (!now.says(job_state::finished) && !now.says(job_state::stopped));
      };
      remove_drafts(folder);
      const written_report found(folder);
      found.is_of(story.run) ? found.amend(story, is_news) : write_files(folder, without_steps(ranks), story, is_news);
    });
  }

  LOCKSTEP_DETAIL_COLD void write_in_background(std::function<void()> work) noexcept {
    try {
      thread_ = std::make_unique<disk_thread>(out_, std::move(work));
    } catch (const std::exception& failure) {
      out_.warn(concat("warning: cannot start a thread to write the report: ", failure.what()));
    }
  }

  std::shared_ptr<step_history> history() const { return survival_->kept<step_history>("report: step times"); }

  /// Any rank may be the next job's rank 0.
  LOCKSTEP_DETAIL_COLD void keep_history() const {
    rank_record longest;
    for (const auto& each : own_.records()) {
      std::optional<rank_record> record = each->glance();
      if (record && record->facts.steps > longest.facts.steps) longest = std::move(*record);
    }
    history()->add_job(longest.samples, longest.facts.steps);
  }

  const recorder& own_;
  survivor* const survival_;
  const notifier out_;
  const int ranks_;
  const double timeout_;
  const std::string folder_ = requested_folder();
  bool stands_in_ = false;
  std::atomic<std::uint64_t> run_{0};  // once rank 0 has asked for records
  std::shared_ptr<report_writer> writer_;
  const std::shared_ptr<std::atomic<bool>> has_ended_ = std::make_shared<std::atomic<bool>>(false);

  std::mutex mutex_;
  std::unique_ptr<disk_thread> thread_;
  double next_note_ = 0;

  // A job of one lives on in a forked child, which has no such thread, and leaves the report to its parent.
  process_mark process_;
  fork_hook on_fork_{[this] { renew(thread_, writer_); }};
};

}  // namespace lockstep::detail::reporting
