// What the stages of a pipeline check: that they hold different tensors, and are dealt the same samples.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lockstep/detail/base/tensor_source.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// Collective. A weight on two stages would be trained apart, and no file could hold both.
LOCKSTEP_DETAIL_COLD inline void require_own_names(group& stages, const parameter_entries& own, call_site site) {
  wire_writer names;
  for (const auto* kind : {&own.trained, &own.buffers}) {
    for (const parameter_entry& each : *kind) names.put_text(each.name);
  }
  const auto find_clash = [](const std::vector<std::string>& names_by_stage) {
    std::map<std::string, std::size_t> stage_of;
    for (std::size_t stage = 0; stage < names_by_stage.size(); ++stage) {
      for (wire_reader in(names_by_stage[stage]); !in.done();) {
        const auto known = stage_of.emplace(in.get_text(), stage).first;
        if (known->second != stage)
          return concat("stages ", known->second, " and ", stage, " both have '", known->first, "'");
      }
    }
    return std::string();
  };
  const std::string clash = stages.decide(operation::exchange, {purpose::set_up, site}, names.bytes(), find_clash);
  if (clash.empty()) return;
  stages.monitor().raise(
      error(error_kind::mismatch, concat(clash, stages.suffix(),
                                         "; stages cannot share a weight, so give each tensor its name in the whole "
                                         "model, and pass the stages' communicator before the replicas'")));
}

/// The arguments of the shuffling sampler that this rank has begun last. Empty if there is none.
LOCKSTEP_DETAIL_COLD inline std::string describe_sampler(sampler_record& samplers) {
  begun_epochs shuffled = samplers.epochs()[0];
  if (shuffled.count == 0) return {};
  return concat(shuffled.latest[epoch_fact::samples], " samples in batches of ", shuffled.latest[epoch_fact::batch],
                " with seed ", shuffled.latest[epoch_fact::seed]);
}

/// The first stage reads the samples and the last their labels. Returns whether it has warned.
inline bool warn_of_dealing_to_stages(const any_comm& stages, const any_comm& replicas) {
  if (stages.size() == 1 || stages.rank() != 0 || replicas.rank() != 0) return false;
  // With as many stages as replicas, only the communicator tells which a sampler deals to.
  const std::array<begun_epochs, 2> begun = stages.samplers()->epochs();
  const int dealt_to =
      begun[0].count + begun[1].count != 0 ? stages.size() : stages.job_samplers()->first_other_than(replicas.size());
  if (dealt_to == 0) return false;
  stages.warn("a sampler deals each batch to ", counted(dealt_to, "rank"), ", where ",
              counted(replicas.size(), "pipeline"),
              " should share it, so samples meet the wrong labels; give every sampler, for validation too, the "
              "communicator of this stage's replicas");
  return true;
}

/// Collective over `stages`, after the first step.
LOCKSTEP_DETAIL_COLD inline void compare_stage_samplers(const any_comm& stages, const any_comm& replicas,
                                                        call_site site) {
  const std::string own = describe_sampler(*replicas.samplers());
  const std::vector<std::string> all = stages.group().gather(operation::exchange, {purpose::set_up, site}, own);
  if (stages.rank() != 0 || replicas.rank() != 0 || own.empty() || all.back().empty() || own == all.back()) return;
  stages.warn("its sampler has ", own, ", and the last stage's ", all.back(),
              ", so samples meet the wrong labels; give every stage the same arguments");
}

}  // namespace lockstep::detail
