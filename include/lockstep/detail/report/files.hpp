// Writes the report into the folder that LOCKSTEP_REPORT names, as the job ends.
#pragma once

#include <string>
#include <vector>

#include "lockstep/detail/os/atomic_file.hpp"
#include "lockstep/detail/rendezvous/environment.hpp"
#include "lockstep/detail/report/html.hpp"
#include "lockstep/detail/report/json.hpp"
#include "lockstep/detail/report/rank_record.hpp"

namespace lockstep::detail::reporting {

/// Makes the folder and its parents. An earlier file is replaced whole or not at all.
LOCKSTEP_DETAIL_COLD inline void write_files(const std::string& folder, const std::vector<breakdown>& groups) {
  try {
    make_folder(folder);
    replace_file(folder + "/report.json", report_json(groups));
    replace_file(folder + "/report.html", page::of(groups));
    replace_file(folder + "/trace.json", trace_json(groups));
  } catch (const error& failure) {
    throw error(failure.kind(), concat(failure.what(), "; set LOCKSTEP_REPORT to a folder that rank 0 may write in"));
  }
}

/// `parts` are the records that each rank sent as it left.
LOCKSTEP_DETAIL_COLD inline void write_files_if_asked(const std::vector<std::string>& parts) {
  const std::string folder = environment_reader().text("LOCKSTEP_REPORT");
  if (folder.empty()) return;
  const std::vector<breakdown> groups = break_down_groups(parts);
  if (!groups.empty()) write_files(folder, groups);
}

}  // namespace lockstep::detail::reporting
