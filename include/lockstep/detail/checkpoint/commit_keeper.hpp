// A checkpoint object's commits: when one is made, and when a load takes one in place of a save.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "lockstep/detail/checkpoint/commit_reader.hpp"
#include "lockstep/detail/checkpoint/save_plan.hpp"

namespace lockstep::detail {

/// Once a program commits, each of its saves is a commit too, so a whole commit is never older than the disk. It does
/// nothing in a job that cannot go on without a rank. Every rank makes each call.
class commit_keeper {
 public:
  /// It borrows all but `calls`.
  commit_keeper(any_comm& comm, const byte_mover& mover, commit_calls calls, const std::string& folder)
      : comm_(comm), mover_(mover), calls_(std::move(calls)), folder_(folder) {
    survivor* const survival = comm.group().job().survival();
    if (survival == nullptr || !has_all_ranks()) return;
    job_ = survival->place().facts.number;
    store_ = survival->kept<commit_store>("commits of " + folder);
    object_ = ++store_->objects;
  }

  /// Local. Whether `commit` has anything to do. It refuses alike in every job, so that a mistake shows at once.
  bool commits() const {
    if (has_all_ranks()) return store_ != nullptr;
    comm_.refuse("cannot commit a checkpoint", comm_.group().suffix(),
                 ", since the ranks that remain after a loss form other groups; make it with a communicator of all the "
                 "job's ranks");
  }

  void commit(const rank_state& state, call_site site) {
    if (store_->newest.job == job_ && store_->committer != object_ && (folder_.empty() || began_afresh_)) {
      comm_.refuse("a second training would commit over ", description(),
                   ", and after a loss the first would load its state; give each checkpoint a folder name of its own");
    }
    if (store_->asked_in_job != job_ && comm_.group().job().survival()->was_stored(folder_)) {
      comm_.refuse("this commit would replace the state that ", description(),
                   " has from before the loss, and training would begin again; call load() first");
    }
    const std::size_t entries = state.entries.size() + state.blobs.size();
    // So that what a load would refuse is found now.
    const auto check_entries = [&] {
      const file_team team(comm_, site);
      save_plan(team, state).require_tiling(team);
      checked_entries_ = entries;
    };
    store_->committer = object_;
    commit_writer(comm_, calls_, *store_, site).run(state, checked_entries_ != entries, check_entries);
    note_progress();
  }

  void before_save(const rank_state& state, call_site site) {
    if (store_ && store_->used_in_job == job_) commit(state, site);
  }

  /// Local. This job has stored or loaded the state.
  void note_progress() {
    if (store_ && !std::exchange(has_told_, true)) comm_.group().job().survival()->tell_stored(folder_);
  }

  /// Calls `use` with the newest whole commit of an earlier job, and says whether there was one. Once this job has
  /// committed, a load means the disk, as it does in any other job.
  bool offer(const file_team& team, bool reads_values, const std::function<void(found_save&)>& use) {
    lost_.clear();
    if (!store_ || store_->newest.job == job_) return false;
    if (reads_values) store_->asked_in_job = job_;
    found_commit found = commit_finder::find(team, *store_, comm_.group().job().survival()->was_stored(folder_));
    if (!found.exists()) {
      if (found.has_progress) lost_ = found.loss.empty() ? no_commit : "its last commit is broken: " + found.loss;
      if (reads_values) store_->commits = {};
      return false;
    }
    auto reader = std::make_unique<commit_reader>(team, mover_, *store_, std::move(found));
    found_save save = reader->outline();
    commit_reader& values = *reader;
    save.values = std::move(reader);
    if (reads_values && !save.blob_keys.empty()) values.fetch_blobs();
    use(save);
    if (!reads_values) return true;
    store_->used_in_job = job_;
    note_progress();
    warn_of_changed_state(team, save, team.unite_on_first(values.differing()));
    return true;
  }

  /// After an `offer` that had none. Throws if training would silently begin again.
  void judge_fallback(bool has_save) {
    began_afresh_ = !has_save;
    // A program need not commit at all.
    if (lost_.empty() || (has_save && lost_ == no_commit)) return;
    const std::string trouble = concat("the state of ", description(), " cannot come back from memory: ", lost_);
    if (has_save && comm_.rank() == 0) comm_.monitor().warn(concat("warning: ", trouble, "; it comes from the disk"));
    if (has_save) return;
    throw error(error_kind::data,
                concat(trouble,
                       ", and the ranks that remain have no save on disk. To outlive such a loss, also save, "
                       "to a folder that every host sees"));
  }

 private:
  static constexpr const char* no_commit = "no rank that remains has a commit";

  bool has_all_ranks() const noexcept { return comm_.size() == comm_.group().membership().size(); }
  std::string description() const { return folder_.empty() ? "the checkpoint" : "the checkpoint " + folder_; }

  void warn_of_changed_state(const file_team& team, const found_save& save,
                             const std::set<std::string>& differing) const {
    if (team.rank() != 0) return;
    if (!differing.empty()) {
      comm_.monitor().warn(concat("warning: ", description(), " has given every rank the same ", quote_names(differing),
                                  ", though the ranks committed different ones; add state that differs between ranks "
                                  "with add_optimizer_state, add_part, add_rows or add_rank_state"));
    }
    if (save.blob_keys.empty() || save.saved.world_size() == team.size()) return;
    std::set<std::string> names;
    for (const std::string& key : save.blob_keys) names.insert(key.substr(blob_key("").size()));
    comm_.monitor().warn(concat("warning: ", description(), " has per-rank state, ", quote_names(names), ", of ",
                                counted(save.saved.world_size(), "rank"), ", and the job now has ", team.size(),
                                ", so the run may differ from an undisturbed one; key randomness by step and sample, "
                                "with derive_seed"));
  }

  any_comm& comm_;
  const byte_mover& mover_;
  const commit_calls calls_;
  const std::string& folder_;
  std::shared_ptr<commit_store> store_;
  std::uint64_t job_ = 0;
  std::uint64_t object_ = 0;
  bool began_afresh_ = false;  ///< Its load found nothing.
  bool has_told_ = false;
  std::size_t checked_entries_ = 0;
  std::string lost_;  ///< Why the last `offer` had nothing, if earlier jobs had come some way.
};

}  // namespace lockstep::detail
