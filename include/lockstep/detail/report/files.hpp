// Writes the report into the folder that LOCKSTEP_REPORT names.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <string>
#include <vector>

#include "lockstep/detail/report/html.hpp"
#include "lockstep/detail/report/json.hpp"

namespace lockstep::detail::reporting {

/// An earlier file is replaced whole or not at all.
LOCKSTEP_DETAIL_COLD inline void replace_file(const std::string& path, const std::string& contents) {
  const std::string draft = concat(path, ".", random_word());
  const unique_fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file && write_fully(file.get(), contents) && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  if (file) ::unlink(draft.c_str());
  throw error(error_kind::data, concat("cannot write ", path, ": ", errno_text(cause),
                                       "; set LOCKSTEP_REPORT to a folder that rank 0 may write in"));
}

/// Makes the folder and its parents.
LOCKSTEP_DETAIL_COLD inline void write_files(const std::string& folder, const breakdown& job) {
  for (std::size_t end = 1; end <= folder.size(); ++end) {
    if (end == folder.size() || folder[end] == '/') ::mkdir(folder.substr(0, end).c_str(), 0777);
  }
  const std::vector<finding> findings = verdict::on(job);
  replace_file(folder + "/report.json", report_json(job, findings));
  replace_file(folder + "/report.html", page::of(job, findings));
  replace_file(folder + "/trace.json", trace_json(job));
}

/// On rank 0, with the record that each rank sent as it left.
LOCKSTEP_DETAIL_COLD inline void write_requested_files(const std::vector<std::string>& records) {
  const std::string folder = environment_reader().text("LOCKSTEP_REPORT");
  if (!folder.empty()) write_files(folder, break_down(decode(records)));
}

}  // namespace lockstep::detail::reporting
