// Makes a `step_report` from the records of a group's members.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/detail/report/rank_record.hpp"
#include "lockstep/detail/report/summary.hpp"

namespace lockstep::detail::reporting {

LOCKSTEP_DETAIL_COLD inline step_report report_on(const std::vector<breakdown>& groups) {
  std::vector<finding> findings;
  std::string summary;
  double step_seconds = 0;
  for (const breakdown& each : groups) {
    std::vector<finding> own = verdict::on(each);
    summary += concat(summary.empty() ? "" : "\n", summary_of(each, own));
    step_seconds = std::max(step_seconds, each.mean.total);
    for (finding& found : own) {
      if (groups.size() > 1) found.text += in_group(each.label());
      findings.push_back(std::move(found));
    }
  }
  return access::make<step_report>(std::move(findings), std::move(summary), step_seconds);
}

/// Collective. A communicator that has timed no step itself reports on those of its members' other groups.
LOCKSTEP_DETAIL_COLD inline step_report gather_report(any_comm& comm, call_site site) {
  comm.check(site);
  group& members = comm.group();
  const auto gather = [&](const record_list& records) {
    return break_down_groups(members.all_gather(operation::exchange, {purpose::report, site}, encode(records, false)));
  };
  const std::vector<breakdown> own = gather({members.record()});
  bool has_steps = false;
  for (const rank_record& record : own.at(0).records) has_steps = has_steps || record.facts.steps != 0;
  if (has_steps) return report_on(own);
  const std::vector<breakdown> others = gather(members.job().recorder().records());
  return report_on(others.empty() ? own : others);
}

}  // namespace lockstep::detail::reporting
