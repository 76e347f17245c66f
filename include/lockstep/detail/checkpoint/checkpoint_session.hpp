// The steps of each collective call of a checkpoint, and the save that one of them may leave running.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/folder_access.hpp"
#include "lockstep/detail/checkpoint/save_writer.hpp"
#include "lockstep/detail/checkpoint/state_loader.hpp"

namespace lockstep::detail {

/// Copies of a checkpoint share one.
class checkpoint_session {
 public:
  checkpoint_session(std::shared_ptr<any_comm> comm, byte_mover mover, std::string folder, std::size_t keep,
                     bool require_finite)
      : comm_(std::move(comm)), mover_(std::move(mover)) {
    while (folder.size() > 1 && folder.back() == '/') folder.pop_back();
    if (keep == 0) comm_->refuse("the checkpoint ", folder, " must keep at least 1 save");
    history_.folder = std::move(folder);
    history_.keep = keep;
    history_.require_finite = require_finite;
  }
  checkpoint_session(const checkpoint_session&) = delete;
  checkpoint_session& operator=(const checkpoint_session&) = delete;

  ~checkpoint_session() {
    if (running_) running_->finish_or_fail(comm_->monitor());
  }

  any_comm& comm() const noexcept { return *comm_; }

  void wait() {
    if (running_) std::exchange(running_, nullptr)->finish_or_throw();
  }

  void prepare(const rank_state& state, call_site site) {
    const file_team team = start(site);
    const save_plan plan = plan_save(team, state);
    const std::vector<std::string> parts = plan.gather_parts(team);
    team.ask_first([&] {
      manifest trial;
      plan.list_tensors(trial, parts, team);
      return std::string();
    });
    folder_access(team, history_).rehearse(plan.bytes(false), plan.bytes(true));
  }

  void save(const rank_state& state, call_site site) {
    const file_team team = start(site);
    save_plan plan = plan_save(team, state);
    warn_of_late_entries(team, state, plan);
    team.all_do([&] { plan.inspect(team.gpu()); });
    save_writer(team, plan, history_).run();
  }

  void save_async(const rank_state& state, call_site site) {
    const file_team team = start(site);
    save_plan plan = plan_save(team, state);
    warn_of_late_entries(team, state, plan);
    team.all_do([&] {
      plan.inspect(team.gpu());
      plan.detach(copy_, team.gpu());
    });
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

  /// Gives the world size of the save, or nothing if there is none.
  std::optional<std::size_t> load(rank_state& state, call_site site) {
    const file_team team = start(site);
    warn_of_changed_handles(team, state);
    std::optional<std::size_t> world_size;
    save_finder finder(team, history_, /*reads_all=*/true);
    finder.run([&](found_save& found) {
      missing_ = state_loader(team, state, found, history_, comm_->memory(), mover_).run();
      world_size = found.saved.world_size();
      remember(found, finder);
      if (team.rank() == 0) announce(found, finder);
    });
    if (world_size) shard_digests_.clear();
    changed_shards(state);
    history_.newest_at_load = finder.newest_of_first();
    for (state_entry& entry : state.entries) entry.was_asked_for = world_size.has_value();
    for (auto& blob : state.blobs) blob.second.was_asked_for = world_size.has_value();
    return world_size;
  }

  bool was_missing(const std::string& name) const { return missing_.count(name) != 0; }

  /// Calls `use` with the newest save that has all its files, if there is one.
  void look(call_site site, const std::function<void(found_save&)>& use) {
    const file_team team = start(site);
    save_finder(team, history_, /*reads_all=*/false).run(use);
  }

 private:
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
