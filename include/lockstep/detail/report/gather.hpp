// Makes a `step_report` from the records of a group's members.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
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
