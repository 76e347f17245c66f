// The report's three files: written whole by rank 0, and amended by whoever outlives it.
#pragma once

#include <string>
#include <vector>

#include "lockstep/detail/report/folder.hpp"
#include "lockstep/detail/report/html.hpp"
#include "lockstep/detail/report/json.hpp"
#include "lockstep/detail/report/rank_record.hpp"

namespace lockstep::detail::reporting {

/// Stands for a job that has timed no step, so that the files have all of their keys.
LOCKSTEP_DETAIL_COLD inline std::vector<breakdown> without_steps(int ranks) {
  std::vector<breakdown> groups;
  groups.push_back(break_down(std::vector<rank_record>(static_cast<std::size_t>(ranks))));
  return groups;
}

/// Makes the folder and its parents. report.json comes last, so the others are never behind the state that it gives.
LOCKSTEP_DETAIL_COLD inline void write_files(const std::string& folder, const std::vector<breakdown>& groups,
                                             const job_story& story = {}, const write_permit& permit = {}) {
  make_folder(folder);
  publish(folder + "/trace.json", trace_json(groups), permit);
  publish(folder + "/report.html", page::of(groups, story), permit);
  publish(folder + "/report.json", report_json(groups, story), permit);
}

/// The report that is in a folder. It may be another run's, or none.
class written_report {
 public:
  LOCKSTEP_DETAIL_COLD explicit written_report(std::string folder)
      : folder_(std::move(folder)), json_(read_system_file(folder_ + "/report.json")) {}

  bool is_of(std::uint64_t number) const { return number != 0 && run() == number; }
  bool says(job_state state) const { return value_of("state") == concat('"', name_of(state), '"'); }

  LOCKSTEP_DETAIL_COLD bool is_written_since(double time) const {
    const std::vector<std::string_view> parts = split_text(value_of("written_at"), '.');
    const auto number = [](std::string_view digits) { return static_cast<double>(parse_integer(digits).value_or(0)); };
    return parts.size() == 2 && number(parts[0]) + (number(parts[1]) + 1) / 1000 >= time;
  }

  std::uint64_t run() const {
    const std::string_view quoted = value_of("run");
    return static_cast<std::uint64_t>(
        quoted.size() < 2 ? 0 : parse_integer(quoted.substr(1, quoted.size() - 2)).value_or(0));
  }

  /// Takes the state and the cause from `story`, and while the job runs, the waits. The rest stays as rank 0 left it.
  LOCKSTEP_DETAIL_COLD void amend(const job_story& story, const write_permit& permit = {}) const {
    const bool keeps_waits = story.state == job_state::stopped || story.state == job_state::failed;
    const auto join = [&](const char* name, const std::string& fresh, const std::string& old, std::string_view mark) {
      const std::size_t rest = old.find(mark);
      publish(concat(folder_, name),
              rest == std::string::npos ? fresh : concat(fresh.substr(0, fresh.find(mark)), old.substr(rest), "\n"),
              permit);
    };
    const std::vector<breakdown> none = without_steps(1);
    join("/report.html", page::of(none, story), read_system_file(folder_ + "/report.html"),
         keeps_waits ? page_waits_mark : page_rest_mark);
    join("/report.json", report_json(none, story), json_, keeps_waits ? json_waits_mark : json_rest_mark);
  }

 private:
  /// A user's text cannot pass for a key, since its quotes are escaped.
  LOCKSTEP_DETAIL_COLD std::string_view value_of(const char* key) const {
    const std::string lead = concat('"', key, "\": ");
    const std::size_t at = json_.find(lead);
    if (at == std::string::npos) return {};
    const std::string_view rest = std::string_view(json_).substr(at + lead.size());
    return rest.substr(0, rest.find(','));
  }

  std::string folder_;
  std::string json_;
};

}  // namespace lockstep::detail::reporting
