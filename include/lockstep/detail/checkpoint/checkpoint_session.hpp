// The steps of each collective call of a checkpoint, and the save that one of them may leave running.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/commit_keeper.hpp"
#include "lockstep/detail/checkpoint/folder_access.hpp"
#include "lockstep/detail/checkpoint/save_writer.hpp"
#include "lockstep/detail/checkpoint/state_loader.hpp"

namespace lockstep::detail {

/// Copies of a checkpoint share one.
class checkpoint_session {
 public:
  checkpoint_session(std::shared_ptr<any_comm> comm, byte_mover mover, commit_calls calls, std::string folder,
                     std::size_t keep, bool require_finite)
      : comm_(std::move(comm)),
        mover_(std::move(mover)),
        history_(history_of(std::move(folder), keep, require_finite)),
        commits_(*comm_, mover_, std::move(calls), history_.folder) {
    history_.place = job_folders::place_of(comm_->group().job());
    if (keep == 0) comm_->refuse("the checkpoint ", history_.folder, " must keep at least 1 save");
  }
  checkpoint_session(const checkpoint_session&) = delete;
  checkpoint_session& operator=(const checkpoint_session&) = delete;

  ~checkpoint_session() {
    if (running_) running_->finish_or_fail(comm_->monitor());
  }

  any_comm& comm() const noexcept { return *comm_; }

  commit_keeper& commits() noexcept { return commits_; }

  void wait() {
    if (!running_) return;
    std::exchange(running_, nullptr)->finish_or_throw();
    commits_.note_progress();
  }

  void prepare(const rank_state& state, call_site site) {
    const file_team team = start(site);
    const save_plan plan = plan_save(team, state);
    plan.require_tiling(team);
    folder_access(team, history_).rehearse(plan.bytes(false), plan.bytes(true));
  }

  void save(const rank_state& state, call_site site) {
    const file_team team = start(site);
    save_plan plan = plan_save(team, state);
    warn_of_late_entries(team, state, plan);
    team.all_do([&] { plan.inspect(team.gpu()); });
    commits_.before_save(state, site);
    save_writer(team, plan, history_).run();
    commits_.note_progress();
  }

  void save_async(const rank_state& state, call_site site) {
    const file_team team = start(site);
    save_plan plan = plan_save(team, state);
    warn_of_late_entries(team, state, plan);
    team.all_do([&] {
      plan.inspect(team.gpu());
      plan.detach(copy_, team.gpu());
    });
    commits_.before_save(state, site);
    if (!background_group_) background_group_ = comm_->group().split(0, 0, site);
    try {
      running_ = std::make_shared<background_save>(place_of(history_.folder), [this, plan = std::move(plan), site] {
        save_writer(file_team(*background_group_, site), plan, history_).run();
      });
    } catch (const std::system_error& failure) {
      comm_->monitor().raise(error(error_kind::system, concat("cannot start a thread to save: ", failure.what())));
    }
    job_folders::of(comm_->group().job())->add(running_);
  }

  struct loaded {
    std::size_t world_size;
    bool is_commit;
  };

  /// Nothing if there is neither a commit nor a save.
  std::optional<loaded> load(rank_state& state, call_site site) {
    const file_team team = start(site);
    warn_of_changed_handles(team, state);
    std::optional<loaded> result;
    const auto fill = [&](found_save& found, bool is_commit) {
      missing_ = state_loader(team, state, found, history_, comm_->memory(), mover_).run();
      result = {found.saved.world_size(), is_commit};
    };
    if (!commits_.offer(team, /*reads_values=*/true, [&](found_save& found) { fill(found, true); })) {
      save_finder finder(team, history_, /*reads_all=*/true);
      const auto use = [&](found_save& found) {
        fill(found, false);
        remember(found, finder);
        if (team.rank() == 0) announce(found, finder);
      };
      if (!history_.folder.empty()) finder.run(use);
      commits_.judge_fallback(result.has_value());
      if (result) commits_.note_progress();
      history_.newest_at_load = finder.newest_of_first();
    }
    if (result) shard_digests_.clear();
    changed_shards(state);
    for (state_entry& entry : state.entries) entry.was_asked_for = result.has_value();
    for (auto& blob : state.blobs) blob.second.was_asked_for = result.has_value();
    return result;
  }

  bool was_missing(const std::string& name) const { return missing_.count(name) != 0; }

  /// Calls `use` with the commit that `load` would take, or else the newest save that has all its files, if any.
  void look(call_site site, const std::function<void(found_save&)>& use) {
    const file_team team = start(site);
    if (commits_.offer(team, /*reads_values=*/false, use) || history_.folder.empty()) return;
    save_finder(team, history_, /*reads_all=*/false).run(use);
  }

 private:
  static folder_history history_of(std::string folder, std::size_t keep, bool require_finite) {
    while (folder.size() > 1 && folder.back() == '/') folder.pop_back();
    folder_history history;
    history.folder = std::move(folder);
    history.keep = keep;
    history.require_finite = require_finite;
    return history;
  }

  file_team start(call_site site) {
    wait();
    const std::string place = place_of(history_.folder);
    job_folders::of(comm_->group().job())->finish_saves_to(place);
    if (const std::string before = std::exchange(place_, place);
        !before.empty() && before != place && comm_->rank() == 0) {
      history_.warn_once(comm_->monitor(), "place", {history_.folder}, "the checkpoint ",
                         concat(" was in ", before, ", and is now in ", place,
                                "; give an absolute path if the program changes its directory"));
    }
    return {*comm_, site};
  }

  save_plan plan_save(const file_team& team, const rank_state& state) {
    folder_access access(team, history_);
    access.lock();
    access.find_obstacles();
    warn_of_changed_handles(team, state);
    save_plan plan(team, state);
    warn_of_changed_shards(team, state);
    if (team.rank() == 0 && !state.has_dealt_model) {
      history_.warn_once(
          team.members().monitor(), "no model", state.dealt_states,
          concat("the checkpoint ", history_.folder, " saves "),
          " without the weights of its model, so a resumed run would start from fresh ones; call add_model");
    }
    try {
      team.all_do([&] {
        if (const std::optional<std::string> name = plan.own_state()) access.require_shared_folder(*name);
      });
    } catch (const error&) {
      history_.obstacle.reset();  // A disk may be mounted by the next time.
      throw;
    }
    return plan;
  }

  void warn_of_changed_handles(const file_team& team, const rank_state& state) {
    team.all_do([&] {
      if (team.rank() != 0) return;
      history_.warn_once(comm_->monitor(), "variable", state.added_through_one_variable,
                         concat("the checkpoint ", history_.folder, " got "),
                         " through one variable, as in a loop by value, so it cannot follow them if their memory moves "
                         "or was that variable's; add references, or views if you mean it");
      history_.warn_once(
          comm_->monitor(), "handle", changed_handles(state),
          concat("the checkpoint ", history_.folder, " finds other memory behind the handle of "),
          " than at `add`. If you assigned to it, that is right, and adding a callable that returns it says so. "
          "If it was an element of a temporary list, this is garbage: add its view instead");
    });
  }

  /// The optimizer states that have elements, and whose replica has dealt its shards anew since this was last asked.
  std::set<std::string> changed_shards(const rank_state& state) {
    std::set<std::string> names;
    for (const state_entry& entry : state.entries) {
      if (entry.kind != entry_kind::optimizer_state || current_view(entry.tensor).size() == 0) continue;
      const std::uint64_t now = digest_of(entry.shards());
      if (std::exchange(shard_digests_.try_emplace(entry.tensor.name, now).first->second, now) != now)
        names.insert(entry.tensor.name);
    }
    return names;
  }

  /// A program may have rearranged the state itself, or cleared it.
  void warn_of_changed_shards(const file_team& team, const rank_state& state) {
    const std::set<std::string> names = team.unite_on_first(changed_shards(state));
    if (names.empty()) return;
    history_.marks.held.insert(history_.sound_save);
    history_.warn_once(
        comm_->monitor(), "shards", names, concat("the checkpoint ", history_.folder, " saves "),
        " for shards that `rebind` has changed, with no load() since; unless you have rearranged or cleared it, it "
        "belongs to other parameters. Save, rebind, and then load. The last save stays during this run");
  }

  /// A program may mean to start such an entry afresh, so it is not restored; but neither is it lost.
  void warn_of_late_entries(const file_team& team, const rank_state& state, const save_plan& plan) {
    if (history_.loaded_names.empty()) return;
    const std::set<std::string> late = team.unite_on_first(plan.never_loaded(state, history_.loaded_names));
    if (late.empty()) return;
    if (history_.loaded_from_own_folder) history_.marks.held.insert(history_.loaded_save);
    history_.warn_once(comm_->monitor(), "late", late, concat("the checkpoint ", history_.folder, " holds "),
                       concat(", added only after load() and so not restored. Add before load(), where an empty tensor "
                              "is made to fit, or call load() again. The old values stay in save-",
                              history_.loaded_save, " during this run"));
  }

  void remember(const found_save& found, const save_finder& finder) {
    history_.loaded_save = found.saved.save;
    history_.loaded_from_own_folder = found.source == 0;
    history_.loaded_names = found.blob_keys;
    for (const auto& tensor : found.saved.tensors) {
      if (tensor.second.size() != 0) history_.loaded_names.insert(tensor.first);
    }
    history_.highest_save = std::max(history_.highest_save, found.saved.save);
    if (found.source != 0) return;
    history_.marks.unusable = finder.passed_over();
    history_.sound_save = found.saved.non_finite.empty() ? found.saved.save : 0;
  }

  void announce(const found_save& found, const save_finder& finder) {
    for (const std::string& text : finder.warnings()) comm_->monitor().warn("warning: " + text);
    history_.warn_once(comm_->monitor(), "non-finite load", found.saved.non_finite,
                       concat("the checkpoint ", history_.folder, " has loaded NaN or infinity into "),
                       found.saved.older.empty() ? "" : "; with the option require_finite it would try an older save");
  }

  std::shared_ptr<any_comm> comm_;
  byte_mover mover_;
  folder_history history_;
  commit_keeper commits_;
  std::set<std::string> missing_;
  std::string place_;
  std::map<std::string, std::uint64_t> shard_digests_;
  /// The same ranks, for the background's exchanges.
  std::unique_ptr<group> background_group_;
  /// It stays between saves, since fresh pages would take longer than the copy.
  std::vector<std::byte> copy_;
  std::shared_ptr<background_save> running_;
};

}  // namespace lockstep::detail
