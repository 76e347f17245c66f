// What must hold before a save: the job has the folder's lock, and every rank that has files to write can do so.
#pragma once

#include <algorithm>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/folder_history.hpp"
#include "lockstep/detail/checkpoint/job_folders.hpp"

namespace lockstep::detail {

/// Every rank makes each call.
class folder_access {
 public:
  folder_access(const file_team& team, folder_history& history) : team_(team), history_(history) {}

  /// Throws if another job has the lock. Another rank of this job may have it, from a save with another group.
  void lock() {
    team_.claim(folder(), true);
    const std::shared_ptr<job_folders> own = job_folders::of(team_.members().job());
    std::optional<folder_lock> lock;
    const auto try_to_take = [&] {
      const folder_lock::outcome result = lock->try_to_take(own->own_name());
      if (result == folder_lock::outcome::busy) return false;
      if (result == folder_lock::outcome::unsupported) {
        history_.warn_once(team_.members().monitor(), "lock", {folder()}, "the file system of ",
                           " has no locks, so nothing keeps a second job from saving there too");
      }
      own->keep(std::move(*lock));
      take_over();
      return true;
    };
    const std::string holder = team_.ask_first([&] {
      if (folder().empty()) throw error(error_kind::usage, "a checkpoint needs the name of a folder");
      if (own->holds(folder())) return own->own_name();
      make_folder(folder());
      lock.emplace(folder());
      history_.place.require_no_successor(folder());
      if (const std::uint64_t job = history_.place.job_of(lock->holder()); job != 0 && job < history_.place.job) {
        folder_lock::take_away(folder());
        lock.emplace(folder());
      }
      return try_to_take() ? own->own_name() : busy_mark + lock->holder();
    });
    if (holder.front() != busy_mark) return own->note_holder(holder);
    if (team_.first_answer([&] { return own->is_of_this_job(holder.substr(1)) ? "y" : ""; }))
      return own->note_holder(holder.substr(1));
    own->note_holder(team_.ask_first([&] {
      // A job that has just been killed may take a moment to go.
      for (int attempt = 0; attempt < 10; ++attempt) {
        pause_for(0.02);
        if (try_to_take()) return own->own_name();
      }
      const std::string other = lock->holder().substr(0, lock->holder().find('\n'));
      throw error(error_kind::data,
                  concat("another job", other.empty() ? "" : " (" + other + ")", " is saving to the checkpoint ",
                         folder(), " and holds its lock; end that job, or give this one a folder of its own"));
    }));
  }

  /// Finds out, once, which ranks can write in rank 0's folder, whatever they call it.
  void find_obstacles() {
    if (history_.obstacle) return;
    const std::string probe = team_.ask_first([&] {
      const std::string name = concat(probe_prefix, random_word());
      if (::mkdir(concat(folder(), "/", name).c_str(), 0777) != 0) throw_file_error("write in the folder", folder());
      return name;
    });
    const std::string path = concat(folder(), "/", probe);
    const std::string obstacle = team_.rank() == 0 ? "" : obstacle_to(path);
    const std::vector<std::string> marks = team_.gather(obstacle.empty() ? "" : "y");
    history_.obstacle = obstacle;
    history_.cut_off.clear();
    if (!obstacle.empty()) history_.cut_off.insert(team_.rank());
    for (std::size_t rank = 0; rank < marks.size(); ++rank) {
      if (!marks[rank].empty()) history_.cut_off.insert(rank);
    }
    if (team_.rank() == 0) ::rmdir(path.c_str());
  }

  /// Local. Throws if this rank has something of its own to save, and nowhere to save it.
  void require_shared_folder(const std::string& own_state) const {
    const std::string obstacle = history_.obstacle.value_or("");
    if (obstacle.empty()) return;
    throw error(
        error_kind::data,
        concat("cannot save \"", own_state, "\", of which each rank has its own: ", obstacle,
               ". Give all ranks one folder on a shared disk, or save only state that is the same on every rank"));
  }

  /// Removes leftovers, and throws unless files of these sizes can be written. Only rank 0 has a shared file.
  void rehearse(std::uint64_t shared_bytes, std::uint64_t own_bytes) const {
    const std::uint64_t total = team_.sum_on_first(shared_bytes + own_bytes);
    team_.all_do([&] {
      require_file_size_allowed("a checkpoint in " + folder(), std::max(shared_bytes, own_bytes),
                                largest_file_allowed());
      if (team_.rank() != 0) return;
      const kept_saves kept(folder());
      remove_leftovers(folder(), kept, history_.place);
      const std::string trial = concat(folder(), "/", probe_prefix, random_word());
      try {
        replace_file(trial, "\n");
      } catch (const error& failure) {
        throw error(error_kind::data, concat("a checkpoint cannot be saved in ", folder(), ": ", failure.what()));
      }
      std::remove(trial.c_str());
      require_room(total, kept.numbers().size());
    });
  }

 private:
  static constexpr char busy_mark = '!';
  static constexpr const char* probe_prefix = ".probe-";

  const std::string& folder() const noexcept { return history_.folder; }

  std::string obstacle_to(const std::string& probe) const {
    if (::access(probe.c_str(), W_OK | X_OK) == 0) return {};
    const int code = errno;
    const std::string own = concat("its folder ", folder(), " on ", this_host_name());
    if (code != ENOENT && code != ENOTDIR) return concat("it cannot write in ", own, ": ", errno_text(code));
    return concat(own, " is not the one that rank ", team_.job_rank(0).value(), " sees");
  }

  /// On rank 0, as the job gets the lock: deals with what the last job left, before anything else needs the room.
  void take_over() {
    for (const std::string& name : names_in_folder(folder())) {
      if (name.rfind(probe_prefix, 0) == 0 || name.rfind(partial_prefix, 0) == 0) {
        std::remove(concat(folder(), "/", name).c_str());
      }
    }
    const kept_saves kept(folder());
    for (const std::uint64_t save : saves_in(folder())) history_.highest_save = std::max(history_.highest_save, save);
    remove_leftovers(folder(), kept, history_.place);
    const std::optional<std::uint64_t> at_load = std::exchange(history_.newest_at_load, std::nullopt);
    const std::uint64_t newest = kept.newest();
    if (!at_load || newest <= *at_load) return;
    history_.marks.held.insert(newest);
    team_.members().monitor().warn(concat(
        "warning: another job has saved to the checkpoint ", folder(), " since this one called load(); its save-",
        newest, " stays beside this job's saves. Call prepare() before load() to keep a second job out"));
  }

  void require_room(std::uint64_t bytes, std::size_t present) const {
    const std::uint64_t room = free_bytes_in(folder());
    if (bytes == 0 || room / bytes + present >= 2) return;
    const std::string text = concat("the disk of the checkpoint ", folder(), " has ", counted(room, "byte"),
                                    " free; a save takes ", bytes, ", and the last stays until the next is whole");
    if (room < bytes) throw error(error_kind::data, text + "; make room, or choose another folder");
    team_.members().monitor().warn(concat("warning: ", text, ", so only one save will succeed"));
  }

  const file_team& team_;
  folder_history& history_;
};

}  // namespace lockstep::detail
