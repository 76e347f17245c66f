// Sends a rank's records to others as bytes, and sorts what has arrived into groups.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"
#include "lockstep/detail/trace/recorder.hpp"

namespace lockstep::detail::reporting {

LOCKSTEP_DETAIL_COLD inline void put_record(wire_writer& out, const rank_record& record) {
  out.put(record.group).put_text(record.group_label).put(record.rank);
  out.put_text({reinterpret_cast<const char*>(&record.facts), sizeof record.facts});
  out.put_text(record.host).put_text(record.setting).put_text(record.sparse_parameter).put_text(record.cpus);
  out.put_list(record.samples).put_list(record.timeline);
}

/// Where several models have made steps in one group, each goes as a group of its own. The first has the timeline.
LOCKSTEP_DETAIL_COLD inline void put_models(wire_writer& out, rank_record whole, bool with_timeline) {
  if (!with_timeline || whole.group.index >= timeline_ranks) whole.timeline.clear();
  for (const std::uint64_t steps : whole.steps_of_model) {
    if (steps == whole.facts.steps) return put_record(out, whole);
  }
  for (std::size_t model = 0; model < most_timed_models; ++model) {
    if (whole.steps_of_model[model] == 0) continue;
    rank_record own = whole;
    whole.timeline.clear();
    own.group.id ^= std::uint64_t{model} << 56U;
    own.group_label = concat("model ", model + 1, model + 1 == most_timed_models ? " and later ones" : "",
                             in_group(whole.group_label));
    own.facts.steps = whole.steps_of_model[model];
    own.facts.replayed_steps = std::min(own.facts.replayed_steps, own.facts.steps);
    own.samples.clear();
    for (const step_sample& each : whole.samples) {
      if (each.model == model) own.samples.push_back(each);
    }
    put_record(out, own);
  }
}

LOCKSTEP_DETAIL_COLD inline std::string encode(const record_list& records, bool with_timeline) {
  wire_writer out;
  for (const auto& each : records) put_models(out, each->copy(), with_timeline);
  return out.bytes();
}

/// For a thread that must not wait. Nothing while a step is in the way.
LOCKSTEP_DETAIL_COLD inline std::optional<std::string> encode_at_a_glance(const recorder& own) {
  const std::optional<record_list> records = own.records_at_a_glance();
  if (!records) return std::nullopt;
  wire_writer out;
  for (const auto& each : *records) {
    std::optional<rank_record> record = each->glance();
    if (!record) return std::nullopt;
    put_models(out, std::move(*record), true);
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
