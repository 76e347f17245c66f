// The folder that LOCKSTEP_REPORT names. Several processes may write there in turn, and one that was stalled must not
// undo the work of a later one.
#pragma once

#include <dirent.h>

#include <functional>
#include <string>

#include "lockstep/detail/os/atomic_file.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"

namespace lockstep::detail::reporting {

/// Empty if no report is wanted. It is absolute, since the program may change its working directory.
LOCKSTEP_DETAIL_COLD inline std::string requested_folder() {
  const std::string given = environment_reader().text("LOCKSTEP_REPORT");
  std::array<char, PATH_MAX> here{};
  const bool is_relative = !given.empty() && given[0] != '/' && ::getcwd(here.data(), here.size()) != nullptr;
  return is_relative ? concat(here.data(), "/", given) : given;
}

/// Whether a writer is still the one to write.
using write_permit = std::function<bool()>;

inline constexpr std::string_view draft_prefix = ".report-draft-";

/// A writer asks for its permit between making a draft and renaming it. So once its permit has run out and its
/// successor has called this, it can change nothing, wherever it was stalled.
LOCKSTEP_DETAIL_COLD inline void remove_drafts(const std::string& folder) {
  DIR* const listing = ::opendir(folder.c_str());
  if (listing == nullptr) return;
  while (const dirent* entry = ::readdir(listing)) {
    const char* const name = &entry->d_name[0];
    if (std::string_view(name).substr(0, draft_prefix.size()) == draft_prefix) ::unlinkat(::dirfd(listing), name, 0);
  }
  ::closedir(listing);
}

/// Replaces the file whole or not at all. A symbolic link stays one, and the file keeps its mode.
LOCKSTEP_DETAIL_COLD inline void publish(const std::string& path, std::string_view contents,
                                         const write_permit& permit) {
  require_file_size_allowed(path, contents.size(), largest_file_allowed());
  struct stat earlier{};
  std::array<char, PATH_MAX> resolved{};
  const bool exists = ::stat(path.c_str(), &earlier) == 0;
  if (exists && !S_ISREG(earlier.st_mode))
    throw error(error_kind::data, concat("cannot write ", path, ": it is not a file"));
  const std::string target = exists && ::realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data() : path;
  const std::string draft = concat(folder_of(target), "/", draft_prefix, random_word());
  const unique_fd file(::open(draft.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
  if (!file) throw_file_error("write", path);
  if (exists) ::fchmod(file.get(), earlier.st_mode & 0777U);
  int failure = write_fully(file.get(), contents) && ::fsync(file.get()) == 0 ? 0 : errno;
  if (failure == 0 && (!permit || permit())) {
    if (std::rename(draft.c_str(), target.c_str()) == 0 || errno == ENOENT) return;
    failure = errno;
  }
  ::unlink(draft.c_str());
  if (failure != 0) throw_file_error("write", path, failure);
}

}  // namespace lockstep::detail::reporting
