// The bodies of checkpoint/checkpoint.hpp.
#pragma once

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/saved_state.hpp"

namespace lockstep {

LOCKSTEP_DETAIL_API void checkpoint::add(const named_view& tensor) {
  const tensor_view& view = tensor.view;
  insert({tensor.name, view, detail::tensor_form::of(view), detail::part_layout::range(0, view.size()), false});
}

LOCKSTEP_DETAIL_API void checkpoint::add_part(const named_view& part, std::uint64_t whole_size, std::uint64_t offset) {
  if (offset > whole_size || part.view.size() > whole_size - offset) {
    refuse(part.name, detail::concat(part.view.size(), " elements from ", offset, " leave a tensor of ", whole_size));
  }
  insert({part.name,
          part.view,
          {detail::stored_name_of(part.view.type()), {whole_size}},
          detail::part_layout::range(offset, part.view.size()),
          true});
}

LOCKSTEP_DETAIL_API void checkpoint::add_rows(const named_view& part, const row_layout& layout) {
  if (layout.row_size == 0 || layout.step == 0 || part.view.size() % layout.row_size != 0) {
    refuse(part.name, "the row size and the step must be above 0, and the part must hold whole rows");
  }
  const std::uint64_t held = part.view.size() / layout.row_size;
  if (held != 0 && (layout.first >= layout.rows || held - 1 > (layout.rows - 1 - layout.first) / layout.step)) {
    refuse(part.name, detail::concat(detail::counted(held, "row"), " from row ", layout.first, " in steps of ",
                                     layout.step, " leave a table of ", layout.rows));
  }
  const std::uint64_t first = layout.first * layout.row_size;
  insert({part.name,
          part.view,
          {detail::stored_name_of(part.view.type()), {layout.rows, layout.row_size}},
          layout.step == 1 ? detail::part_layout::range(first, part.view.size())
                           : detail::part_layout{first, layout.row_size, layout.step * layout.row_size, held},
          true});
}

LOCKSTEP_DETAIL_API void checkpoint::add_rank_state(const std::string& name, std::string& bytes) {
  if (!state_.blobs.emplace(name, &bytes).second) refuse(name, "that name is taken");
}

LOCKSTEP_DETAIL_API void checkpoint::save(detail::call_site site) {
  const detail::file_team team(*comm_, site);
  team.claim(folder_, true);
  detail::manifest next;
  next.save = std::stoull(team.ask_first([&] { return std::to_string(detail::begin_save(folder_)); }));
  bool committing = false;
  try {
    const std::vector<std::string> reports =
        team.together([&] { return detail::write_rank_state(state_, next, folder_, team.rank(), team.gpu()); });
    team.all_do([&] {
      if (team.rank() != 0) return;
      detail::complete_manifest(next, state_, reports, team.members());
      detail::atomic_file file(detail::manifest::path_in(folder_));
      file.append(next.text());
      committing = true;
      file.commit();
      for (const std::uint64_t old : detail::saves_in(folder_)) {
        if (old != next.save) detail::remove_save(folder_, old);
      }
    });
  } catch (const error&) {
    // Once the manifest may have been replaced, its files must stay.
    if (team.rank() == 0 && !committing) detail::remove_save(folder_, next.save);
    throw;
  }
}

LOCKSTEP_DETAIL_API std::optional<loaded_checkpoint> checkpoint::load(detail::call_site site) {
  const detail::file_team team(*comm_, site);
  const std::string path = detail::manifest::path_in(folder_);
  const std::string text = team.ask_first([&] {
    if (!detail::has_manifest(folder_)) return detail::manifest().text();
    const detail::input_file file(path);
    return detail::manifest::parse(file.text(0, file.size()), path).text();
  });
  const detail::manifest saved = detail::manifest::parse(text, path);
  if (saved.save == 0) return std::nullopt;
  team.all_do([&] {
    for (std::size_t file = team.rank(); file < saved.files.size(); file += team.size()) saved.verify(folder_, file);
  });
  std::optional<detail::saved_state> source;
  team.all_do([&] { source.emplace(saved, folder_).require(state_, team.rank(), team.gpu()); });
  team.all_do([&] { source->restore(state_, team.rank(), team.gpu()); });
  return loaded_checkpoint{static_cast<int>(saved.world_size())};
}

LOCKSTEP_DETAIL_API void checkpoint::refuse(const std::string& name, const std::string& why) const {
  comm_->refuse("cannot add \"", name, "\" to the checkpoint: ", why);
}

LOCKSTEP_DETAIL_API void checkpoint::insert(detail::state_item item) {
  const auto [known, is_new] = sharded_.emplace(item.name, item.sharded);
  if (!is_new && !(known->second && item.sharded)) refuse(item.name, "that name is taken");
  state_.items.push_back(std::move(item));
}

}  // namespace lockstep
