// Set-up's check that every rank holds the same model and chose the same options.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/engine/bound_model.hpp"

namespace lockstep::detail {

/// A line for each thing that must agree, each ending in a NUL.
inline std::string describe_model(const bound_model& model) {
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

/// A value and a gradient that both state a shape must lie in memory in the same order.
inline void require_same_layout(const bound_model& model) {
  for (const parameter_entry& entry : model.entries().trained) {
    const tensor_view value = entry.value.view();
    const tensor_view gradient = entry.gradient.view();
    if (gradient.data() == nullptr || gradient.dimensions() != value.dimensions()) continue;
    for (std::size_t i = 0; i < value.dimensions(); ++i) {
      if (value.extent(i) > 1 && value.extent(i) == gradient.extent(i) && value.stride(i) != gradient.stride(i)) {
        model.refuse(entry, concat("is ", describe(value), ", but its gradient is ", describe(gradient),
                                   "; give both one layout"));
      }
    }
  }
}

/// Collective, and blocks. Fails the job in the name of the first rank whose lines differ from rank 0's.
template <class Transport>
void require_agreement(const communicator<Transport>& world, const std::string& lines, call_site site) {
  channel<Transport>& link = channel_of(world);
  if (link.size() == 1) return;
  const call_context context{purpose::set_up, site};
  const std::array<std::uint64_t, 2> mine{fold_text(0, lines), lines.size()};
  std::vector<std::uint64_t> all(2 * static_cast<std::size_t>(link.size()));
  std::vector<std::size_t> offsets;
  run_bridged(world, link.stream(), view_of(mine), view_of(all), [&](slice in, slice out) {
    link.all_gather(context, in.data, out, strided(2, link.size(), all.size(), offsets));
  });
  link.check();

  std::size_t odd = 1;
  while (2 * odd < all.size() && all[2 * odd] == all[0]) ++odd;
  if (2 * odd == all.size()) return;

  const auto lines_of = [&](std::size_t rank) {
    std::string text = lines;
    text.resize(all[2 * rank + 1]);
    const tensor_view bytes = host_view(text.data(), text.size(), dtype::u8);
    run_bridged(world, link.stream(), bytes, bytes,
                [&](slice data, slice) { link.broadcast(context, data, static_cast<int>(rank)); });
    return text;
  };
  const std::string usual = lines_of(0);
  const std::string differing = lines_of(odd);
  std::size_t at = 0;
  while (std::string_view(&usual[at]) == std::string_view(&differing[at]))
    at += std::string_view(&usual[at]).size() + 1;
  link.monitor().raise(
      error(error_kind::mismatch, global_rank(static_cast<int>(odd)),
            concat("has ", &differing[at], ", where rank 0 has ", &usual[at],
                   "; every rank must add the same tensors in the same order, with the same options")));
}

}  // namespace lockstep::detail
