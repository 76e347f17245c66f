// Set-up's check that every rank holds the same model and chose the same options.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/engine/bound_model.hpp"

namespace lockstep::detail {

/// A line for each thing that must agree, each ending in a NUL.
LOCKSTEP_DETAIL_COLD inline std::string describe_model(const bound_model& model) {
  std::string lines;
  for (std::size_t index = 0; index < model.size(); ++index) {
    const parameter_entry& entry = model.entry(index);
    const planned_tensor& planned = model.trained()[index];
    lines += concat("parameter '", entry.name, "' as ", describe(entry.value.view()));
    if (planned.type != planned.value_type) lines += concat(" with gradients in ", name_of(planned.type));
    lines += '\0';
  }
  lines += concat("no more than ", counted(model.size(), "parameter"), '\0');
  for (const parameter_entry& entry : model.entries().buffers) {
    lines += concat("buffer '", entry.name, "' as ", describe(entry.value.view()), '\0');
  }
  return lines + concat("no more than ", counted(model.buffers().size(), "buffer"), '\0');
}

/// A parameter that can never have a gradient is most likely one whose memory was allocated later. Empty if none is.
LOCKSTEP_DETAIL_COLD inline std::string describe_lost_gradients(const bound_model& model) {
  for (std::size_t index = 0; index < model.size(); ++index) {
    const parameter_entry& entry = model.entry(index);
    if (!entry.gradient.is_fixed || model.trained()[index].count == 0 || model.gradient(index).data != nullptr)
      continue;
    return concat("parameter '", entry.name,
                  "' has a null view as its gradient, and a view never changes, so it will not be reduced; pass a "
                  "callable that returns the view, or use add_buffer for a frozen tensor");
  }
  return {};
}

/// Collective, and blocks. Fails the job in the name of the first member whose lines differ from the first one's.
/// Of the members that have a `warning`, the first prints its own.
LOCKSTEP_DETAIL_COLD inline void require_agreement(
    group& members, const std::string& lines, const std::string& warning, call_site site,
    const char* advice = "every rank must add the same tensors in the same order, with the same options") {
  const call_context context{purpose::set_up, site};
  const std::string own = wire_writer().put(fold_text(0, lines)).bytes() + (warning.empty() ? "-" : "w");
  const std::string verdict = members.decide(operation::exchange, context, own, [&](std::vector<std::string>& hashes) {
    int first_to_warn = -1;
    for (int member = members.size(); member-- > 0;) {
      std::string& said = hashes[static_cast<std::size_t>(member)];
      if (said.back() == 'w') first_to_warn = member;
      said.pop_back();
    }
    int odd = 1;
    while (odd < members.size() && hashes[static_cast<std::size_t>(odd)] == hashes[0]) ++odd;
    return std::string(wire_writer().put(first_to_warn).put(odd).bytes());
  });
  wire_reader in(verdict);
  if (in.get<int>() == members.rank()) warn_as(members, warning);
  const int odd = in.get<int>();
  if (odd == members.size()) return;

  const auto describe_difference = [&](const std::vector<std::string>& all) {
    const char* usual = all[0].c_str();
    const char* differing = all[static_cast<std::size_t>(odd)].c_str();
    while (std::string_view(usual) == differing) {
      const std::size_t length = std::string_view(usual).size() + 1;
      usual += length;
      differing += length;
    }
    return concat("has ", differing, ", where rank ", members.job_rank(0).value(), " has ", usual, members.suffix(),
                  "; ", advice);
  };
  const bool is_shown = members.rank() == 0 || members.rank() == odd;
  members.monitor().raise(
      error(error_kind::mismatch, members.job_rank(odd),
            members.decide(operation::exchange, context, is_shown ? lines : "", describe_difference)));
}

/// Collective over both groups. Fails the job unless `replicas` joins ranks that have one place in groups like `own`,
/// where a rank is a `role`.
LOCKSTEP_DETAIL_COLD inline void require_grid(const any_comm& own, any_comm& replicas, const char* role,
                                              call_site site) {
  require_agreement(
      replicas.group(), concat(role, " ", own.rank(), " of ", own.size(), '\0'), {}, site,
      "the second communicator must join ranks that have the same rank in the first, and the first must be of "
      "one size, as with first = world.split(rank / n) and second = world.split(rank % n)");
  require_agreement(own.group(), concat(counted(replicas.size(), "replica"), '\0'), {}, site,
                    "the second communicator must be of one size on every rank");
}

}  // namespace lockstep::detail
