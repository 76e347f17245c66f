// The saves in a checkpoint's folder: which there are, which stay, and how the others are removed.
#pragma once

#include <sys/file.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "lockstep/detail/checkpoint/manifest.hpp"
#include "lockstep/detail/checkpoint/succession.hpp"

namespace lockstep::detail {

inline std::vector<std::string> names_in_folder(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code failure;
  for (std::filesystem::directory_iterator each(folder, failure), end; !failure && each != end;
       each.increment(failure)) {
    names.push_back(each->path().filename().string());
  }
  return names;
}

/// The N of each save-N in a folder, complete or not, newest first.
inline std::vector<std::uint64_t> saves_in(const std::string& folder) {
  std::vector<std::uint64_t> saves;
  for (const std::string& name : names_in_folder(folder)) {
    if (name.rfind("save-", 0) != 0 || name.size() == 5 || name.size() > 20) continue;
    if (name.find_first_not_of("0123456789", 5) == std::string::npos) saves.push_back(std::stoull(name.substr(5)));
  }
  std::sort(saves.rbegin(), saves.rend());
  return saves;
}

/// Changes whenever the file is replaced; empty if there is none. Hosts may give one file different inodes.
inline std::string stamp_of(const std::string& path, bool with_inode = true) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return {};
  return concat(status.st_size, " ", status.st_mtim.tv_sec, " ", status.st_mtim.tv_nsec, " ",
                with_inode ? status.st_ino : 0);
}

/// The complete saves of a folder. Each but the newest has its manifest in its own folder.
class kept_saves {
 public:
  /// Throws if the folder's manifest cannot be read for another reason than damage.
  explicit kept_saves(std::string folder) : folder_(std::move(folder)) {
    if (folder_.empty()) throw error(error_kind::usage, "a checkpoint needs the name of a folder");
    const std::string path = manifest::path_in(folder_);
    has_manifest_ = !is_missing(path);
    // A manifest precedes a folder's first save, so saves without one are damage.
    if (!has_manifest_ && saves_in(folder_).empty()) return;
    try {
      if (!has_manifest_) throw damage(path, "it is missing, though the folder holds a save");
      newest_ = manifest::read(path);
      if (newest_.save != 0) numbers_.push_back(newest_.save);
      numbers_.insert(numbers_.end(), newest_.older.begin(), newest_.older.end());
    } catch (const damage& found) {
      damage_ = found.what();
      for (const std::uint64_t save : saves_in(folder_)) {
        if (!is_missing(own_manifest(save))) numbers_.push_back(save);
      }
    }
  }

  /// Newest first.
  const std::vector<std::uint64_t>& numbers() const noexcept { return numbers_; }
  std::uint64_t newest() const noexcept { return numbers_.empty() ? 0 : numbers_.front(); }
  /// None if the folder's manifest is damaged.
  const auto& newest_tensors() const noexcept { return newest_.tensors; }
  bool has_manifest() const noexcept { return has_manifest_; }
  /// What is wrong with the folder's manifest, or nothing.
  const std::string& manifest_damage() const noexcept { return damage_; }

  std::string own_manifest(std::uint64_t save) const { return manifest::path_in(manifest::save_folder(folder_, save)); }

  manifest manifest_of(std::uint64_t save) const {
    if (save == newest_.save) return newest_;
    manifest older = manifest::read(own_manifest(save));
    if (older.save != save) throw damage(own_manifest(save), concat("it describes save-", older.save));
    return older;
  }

  /// Nothing if the save has lost a file, or a part of one.
  std::optional<manifest> if_complete(std::uint64_t save) const {
    try {
      manifest found = manifest_of(save);
      for (std::size_t file = 0; file < found.files.size(); ++file) found.verify(folder_, file, /*reads_all=*/false);
      return found;
    } catch (const damage&) {
      return std::nullopt;
    }
  }

 private:
  std::string folder_;
  manifest newest_;
  std::vector<std::uint64_t> numbers_;
  std::string damage_;
  bool has_manifest_ = false;
};

/// What a job has learnt of a folder's saves.
struct save_marks {
  std::set<std::uint64_t> unusable;  ///< They do not count among those that are kept.
  std::set<std::uint64_t> held;      ///< They are kept beside the last N, while there is room.
};

struct retention {
  std::vector<manifest> older;    ///< Newest first.
  std::uint64_t more_finite = 0;  ///< The newest of them in which something is finite that no longer is, or 0.
};

/// The saves that stay beside `next`.
inline retention choose_older(const kept_saves& kept, const manifest& next, std::size_t keep, const save_marks& marks) {
  retention chosen;
  std::set<std::string> lacking_finite = next.non_finite;  // in all that stay so far
  for (const std::uint64_t save : kept.numbers()) {
    const bool is_wanted = chosen.older.size() + 1 < keep || marks.held.count(save) != 0;
    if ((!is_wanted && lacking_finite.empty()) || marks.unusable.count(save) != 0) continue;
    std::optional<manifest> old = kept.if_complete(save);
    if (!old) continue;
    bool adds_finite = false;
    for (auto name = lacking_finite.begin(); name != lacking_finite.end();) {
      const bool is_finite_there = old->non_finite.count(*name) == 0;
      adds_finite = adds_finite || is_finite_there;
      name = is_finite_there ? lacking_finite.erase(name) : std::next(name);
    }
    if (adds_finite && chosen.more_finite == 0) chosen.more_finite = save;
    if (is_wanted || adds_finite) chosen.older.push_back(std::move(*old));
  }
  return chosen;
}

/// Keeps a job that is saving from removing this save while the result lives. It needs no write access.
inline unique_fd pin_save(const std::string& folder, const manifest& saved) {
  unique_fd pin(::open(saved.file_path(folder, 0).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (pin) ::flock(pin.get(), LOCK_SH | LOCK_NB);
  return pin;
}

/// Removes only what a save writes, so a file that someone else put there stays, with its folder. A save that is
/// pinned stays too, until the next time.
inline void remove_save(const std::string& folder, std::uint64_t save) {
  const std::string save_folder = manifest::save_folder(folder, save);
  const std::string shared = concat(save_folder, "/", manifest::file_name(0));
  {
    const unique_fd pin(::open(shared.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
    if (pin && ::flock(pin.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return;
  }
  for (const std::string& name : names_in_folder(save_folder)) {
    const bool of_a_rank = name.rfind("rank-", 0) == 0 && std::filesystem::path(name).extension() == ".safetensors";
    if (of_a_rank || name == manifest::file_name(0) || name == manifest::own_name || name == manifest::layouts_name ||
        name.rfind(partial_prefix, 0) == 0) {
      ::unlink(concat(save_folder, "/", name).c_str());
    }
  }
  ::rmdir(save_folder.c_str());
}

inline void remove_saves_but(const std::string& folder, const std::vector<std::uint64_t>& staying,
                             const succession& place) {
  const std::set<std::uint64_t> stays(staying.begin(), staying.end());
  const std::vector<std::uint64_t> present = saves_in(folder);
  place.require_no_successor(folder);
  for (const std::uint64_t save : present) {
    if (stays.count(save) == 0) remove_save(folder, save);
  }
}

/// Removes the saves that were never completed, or not fully removed. Without a sound manifest nobody can tell which
/// those are, and without any manifest they must not be replaced either.
inline void remove_leftovers(const std::string& folder, const kept_saves& kept, const succession& place) {
  if (kept.manifest_damage().empty()) return remove_saves_but(folder, kept.numbers(), place);
  if (!kept.has_manifest() && kept.numbers().empty()) throw damage(kept.manifest_damage() + damage_advice);
}

/// UINT64_MAX if the file system does not say.
inline std::uint64_t free_bytes_in(const std::string& folder) noexcept {
  struct statvfs disk{};
  if (::statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return UINT64_MAX;
  return std::uint64_t{::geteuid() == 0 ? disk.f_bfree : disk.f_bavail} * disk.f_frsize;
}

/// Makes the folder of a new save, and returns its number, which is above `above`.
inline std::uint64_t begin_save(const std::string& folder, std::uint64_t above, const succession& place) {
  const kept_saves kept(folder);
  const std::vector<std::uint64_t> present = saves_in(folder);
  const std::uint64_t save = 1 + std::max({above, kept.newest(), present.empty() ? 0 : present.front()});
  remove_leftovers(folder, kept, place);
  if (!kept.has_manifest() && present.empty())
    replace_file(manifest::path_in(folder), manifest().text(), [&] { place.require_no_successor(folder); });
  make_folder(manifest::save_folder(folder, save));
  return save;
}

}  // namespace lockstep::detail
