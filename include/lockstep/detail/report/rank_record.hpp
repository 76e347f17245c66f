// Sends a rank's records to others as bytes, and sorts what has arrived into groups.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"
#include "lockstep/detail/trace/recorder.hpp"

namespace lockstep::detail::reporting {

LOCKSTEP_DETAIL_COLD inline std::string encode(const record_list& records, bool with_timeline) {
  wire_writer out;
  for (const auto& each : records) {
    rank_record record = each->copy();
    if (!with_timeline || record.group.index >= timeline_ranks) record.timeline.clear();
    out.put(record.group).put_text(record.group_label).put(record.rank);
    out.put_text({reinterpret_cast<const char*>(&record.facts), sizeof record.facts});
    out.put_text(record.host).put_text(record.setting).put_text(record.sparse_parameter).put_text(record.cpus);
    out.put_list(record.samples).put_list(record.timeline);
  }
  return out.bytes();
}

/// Takes what several ranks have encoded, and gives each group's breakdown, in the order in which they first appear.
/// A rank of the job that never set training up gets an empty record. A split group that lacks a member is left out.
LOCKSTEP_DETAIL_COLD inline std::vector<breakdown> break_down_groups(const std::vector<std::string>& parts) {
  std::vector<std::vector<rank_record>> groups;
  std::map<std::uint64_t, std::size_t> place_of_id;
  for (const std::string& part : parts) {
    for (wire_reader in(part); !in.done();) {
      const group_identity identity = decode_identity(in);
      const std::size_t place = place_of_id.emplace(identity.id, groups.size()).first->second;
      if (place == groups.size()) groups.emplace_back(static_cast<std::size_t>(identity.size));
      rank_record& record = groups[place].at(static_cast<std::size_t>(identity.index));
      record.group = identity;
      record.group_label = in.get_text();
      in.read(record.rank);
      wire_reader(in.get_text()).read(record.facts);
      record.host = in.get_text();
      record.setting = in.get_text();
      record.sparse_parameter = in.get_text();
      record.cpus = in.get_text();
      record.samples = in.get_list<step_sample>();
      record.timeline = in.get_list<step_span>();
    }
  }
  std::vector<breakdown> all;
  for (std::vector<rank_record>& members : groups) {
    bool is_from_split = false;
    bool is_complete = true;
    for (const rank_record& record : members) {
      is_from_split = is_from_split || record.group.is_from_split();
      is_complete = is_complete && record.group.id != 0;
    }
    if (is_complete || !is_from_split) all.push_back(break_down(std::move(members)));
  }
  return all;
}

}  // namespace lockstep::detail::reporting
