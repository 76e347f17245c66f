// Makes a `step_report` from the records of a group's members.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/detail/report/rank_record.hpp"
#include "lockstep/detail/report/summary.hpp"

namespace lockstep::detail::reporting {

/// Every rank gets the report, so it must not grow with them. The files have every group.
inline constexpr std::size_t most_groups_in_report = 16;

/// The places of the groups with the longest steps, in ascending order.
LOCKSTEP_DETAIL_COLD inline std::vector<std::size_t> slowest_of(const std::vector<breakdown>& groups) {
  std::vector<keyed_index> by_time(groups.size());
  // Numbers that are not negative compare as their bits do.
  for (std::size_t at = 0; at < groups.size(); ++at)
    by_time[at] = {~bit_cast<std::uint64_t>(groups[at].mean.total), at};
  sort_for_set_up(by_time);
  std::vector<std::size_t> places(std::min(groups.size(), most_groups_in_report));
  for (std::size_t at = 0; at < places.size(); ++at) places[at] = by_time[at].index;
  sort_for_set_up(places);
  return places;
}

LOCKSTEP_DETAIL_COLD inline step_report report_on(const std::vector<breakdown>& groups) {
  std::vector<finding> findings;
  std::string summary;
  double step_seconds = 0;
  for (const std::size_t place : slowest_of(groups)) {
    const breakdown& each = groups[place];
    std::vector<finding> own = verdict::on(each);
    summary += concat(summary.empty() ? "" : "\n", summary_of(each, own));
    step_seconds = std::max(step_seconds, each.mean.total);
    for (finding& found : own) {
      if (groups.size() > 1) found.text += in_group(each.label());
      findings.push_back(std::move(found));
    }
  }
  if (groups.size() > most_groups_in_report) {
    summary += concat("\nand ", counted(groups.size() - most_groups_in_report, "group"),
                      " whose steps are no longer; the files of LOCKSTEP_REPORT have them all");
  }
  return access::make<step_report>(std::move(findings), std::move(summary), step_seconds);
}

LOCKSTEP_DETAIL_COLD inline std::string encode_report(const step_report& report) {
  wire_writer out;
  out.put_text(report.summary()).put(bit_cast<std::uint64_t>(report.step_seconds()));
  for (const finding& each : report.findings()) {
    out.put_text(each.kind)
        .put(each.rank)
        .put(bit_cast<std::uint64_t>(each.share))
        .put_text(each.text)
        .put_text(each.advice);
  }
  return out.bytes();
}

LOCKSTEP_DETAIL_COLD inline step_report decode_report(std::string_view bytes) {
  wire_reader in(bytes);
  std::string summary(in.get_text());
  const auto step_seconds = bit_cast<double>(in.get<std::uint64_t>());
  std::vector<finding> findings;
  while (!in.done()) {
    findings.push_back({std::string(in.get_text()), in.get<int>(), bit_cast<double>(in.get<std::uint64_t>()),
                        std::string(in.get_text()), std::string(in.get_text())});
  }
  return access::make<step_report>(std::move(findings), std::move(summary), step_seconds);
}

/// Collective. Only the first member reads the records. A communicator that has timed no step itself reports on those
/// of its members' other groups.
LOCKSTEP_DETAIL_COLD inline step_report gather_report(any_comm& comm, call_site site) {
  comm.check(site);
  group& members = comm.group();
  const call_context context{purpose::report, site};
  const auto gather = [&](const record_list& records) {
    return break_down_groups(members.gather(operation::exchange, context, encode(records, false)));
  };
  const auto share = [&](const std::vector<breakdown>& groups) {
    return members.broadcast(operation::exchange, context, groups.empty() ? "" : encode_report(report_on(groups)));
  };
  const std::vector<breakdown> own = gather({members.record()});
  bool has_steps = false;
  for (const breakdown& each : own) {
    for (const rank_record& record : each.records) has_steps = has_steps || record.facts.steps != 0;
  }
  const std::string of_own = has_steps ? share(own) : share({});
  if (!of_own.empty()) return decode_report(of_own);
  const std::vector<breakdown> others = gather(members.job().recorder().records());
  return decode_report(share(others.empty() ? own : others));
}

}  // namespace lockstep::detail::reporting
