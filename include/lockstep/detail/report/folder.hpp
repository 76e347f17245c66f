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
  struct overtaken {};
  atomic_file file(path, draft_prefix);
  file.append(contents);
  try {
    file.commit([&] {
      if (permit && !permit()) throw overtaken();
    });
  } catch (const overtaken&) {  // NOLINT(bugprone-empty-catch): the later writer's file stands
  } catch (const error&) {
    if (!file.was_removed()) throw;
  }
}

}  // namespace lockstep::detail::reporting
