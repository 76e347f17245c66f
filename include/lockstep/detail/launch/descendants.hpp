// Finds what the ranks have started, even after the ranks have ended: forked workers, and programs behind a script.
#pragma once

#include <dirent.h>

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// The live processes of these sessions that began with `setting`, "NAME=value", in their environment. One that has
/// made a session of its own, as a daemon does, is not looked at.
LOCKSTEP_DETAIL_COLD inline std::vector<pid_t> find_descendants(const std::vector<pid_t>& sessions,
                                                                const std::string& setting) {
  std::vector<pid_t> found;
  DIR* const folder = sessions.empty() ? nullptr : ::opendir("/proc");
  if (folder == nullptr) return found;
  while (const dirent* entry = ::readdir(folder)) {
    const auto pid = static_cast<pid_t>(parse_integer(&entry->d_name[0]).value_or(0));
    if (pid == 0 || std::find(sessions.begin(), sessions.end(), ::getsid(pid)) == sessions.end()) continue;
    const std::string environment = read_system_file(concat("/proc/", pid, "/environ"));
    if (environment.find(setting + '\0') != std::string::npos) found.push_back(pid);
  }
  ::closedir(folder);
  return found;
}

}  // namespace lockstep::detail
