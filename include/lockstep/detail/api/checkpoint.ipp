// The bodies of checkpoint/checkpoint.hpp.
#pragma once

#include "lockstep/detail/checkpoint/checkpoint_session.hpp"
#include "lockstep/detail/engine/load_count.hpp"

namespace lockstep {
namespace detail {

/// Runs `call()` while the brokers' state stands in its entries. It returns whether it has loaded them.
inline void with_brokers(const rank_state& state, const std::function<bool()>& call) {
  for (const auto& broker : state.brokers) broker->lend();
  bool was_loaded = false;
  std::exception_ptr failure;
  try {
    was_loaded = call();
  } catch (...) {
    failure = std::current_exception();
  }
  for (const auto& broker : state.brokers) broker->take_back(was_loaded);
  if (failure) std::rethrow_exception(failure);
}

/// Tells a model that its weights have been loaded.
class load_notice final : public state_broker {
 public:
  explicit load_notice(std::function<void()> after_load) noexcept : after_load_(std::move(after_load)) {}
  void lend() override {}
  void take_back(bool was_loaded) override {
    if (was_loaded) after_load_();
  }

 private:
  std::function<void()> after_load_;
};

}  // namespace detail

LOCKSTEP_DETAIL_API void checkpoint::add(detail::named_source tensor) {
  insert({std::move(tensor), detail::entry_kind::whole});
}

LOCKSTEP_DETAIL_API void checkpoint::add_part(detail::named_source part, std::uint64_t whole_size,
                                              std::uint64_t offset) {
  const tensor_view view = detail::current_view(part);
  if (offset > whole_size || view.size() > whole_size - offset) {
    refuse(part.name, detail::concat(view.size(), " elements from ", offset, " leave a tensor of ", whole_size));
  }
  detail::state_entry entry(std::move(part), detail::entry_kind::range);
  entry.whole = {detail::stored_name_of(view.type()), {whole_size}};
  entry.place = detail::part_layout::range(offset, view.size());
  insert(std::move(entry));
}

LOCKSTEP_DETAIL_API void checkpoint::add_rows(detail::named_source part, const row_layout& layout) {
  const tensor_view view = detail::current_view(part);
  if (layout.row_size == 0 || layout.step == 0 || view.size() % layout.row_size != 0) {
    refuse(part.name, "the row size and the step must be above 0, and the part must hold whole rows");
  }
  const std::uint64_t held = view.size() / layout.row_size;
  if (held != 0 && (layout.first >= layout.rows || held - 1 > (layout.rows - 1 - layout.first) / layout.step)) {
    refuse(part.name, detail::concat(detail::counted(held, "row"), " from row ", layout.first, " in steps of ",
                                     layout.step, " leave a table of ", layout.rows));
  }
  const std::uint64_t first = layout.first * layout.row_size;
  detail::state_entry entry(std::move(part), detail::entry_kind::rows);
  entry.whole = {detail::stored_name_of(view.type()), {layout.rows, layout.row_size}};
  entry.place = layout.step == 1 ? detail::part_layout::range(first, view.size())
                                 : detail::part_layout{first, layout.row_size, layout.step * layout.row_size, held};
  insert(std::move(entry));
}

LOCKSTEP_DETAIL_API void checkpoint::add_flat_state(detail::shard_lister shards, detail::named_source flat) {
  detail::state_entry entry(std::move(flat), detail::entry_kind::optimizer_state);
  entry.shards = std::move(shards);
  insert(std::move(entry));
}

LOCKSTEP_DETAIL_API void checkpoint::add_listed(const detail::shard_listing& listing, const std::string& prefix) {
  detail::require_all_stages(comm().group(), listing);
  state_.has_dealt_model = true;
  if (listing.after_load) state_.brokers.push_back(std::make_shared<detail::load_notice>(listing.after_load));
  for (const detail::listed_shard& each : listing.tensors) {
    const std::string name = prefix + each.name;
    if (state_.first_by_name.count(name) != 0) refuse(name, "that name is taken; give add_model a prefix");
    detail::state_entry entry({name, [own = each.own] { return own(); }}, detail::entry_kind::shard);
    entry.whole = detail::tensor_form::of(each.value);
    entry.strides = detail::strides_of(each.value);
    entry.place = detail::part_layout::range(each.part.offset, each.part.size);
    entry.copy_of = each.copy_of;
    insert(std::move(entry));
  }
}

LOCKSTEP_DETAIL_API void checkpoint::follow_rows(detail::named_source part,
                                                 const std::shared_ptr<detail::table_extent>& table,
                                                 std::size_t row_size) {
  if (part.source.is_fixed) {
    refuse(part.name,
           "a view cannot follow an array through resizes; add the array, or a callable that returns its view");
  }
  detail::state_entry entry(std::move(part), detail::entry_kind::rows);
  entry.whole.type = detail::stored_name_of(detail::current_view(entry.tensor).type());
  entry.table = table;
  entry.row_size = row_size != 0 ? row_size : table->width;
  insert(std::move(entry));
}

LOCKSTEP_DETAIL_API void checkpoint::add_rank_state(const std::string& name, std::string& bytes) {
  if (!state_.blobs.emplace(name, detail::blob_entry{&bytes}).second) refuse(name, "that name is taken");
}

LOCKSTEP_DETAIL_API void checkpoint::make_optional(const std::string& name) { state_.optional.insert(name); }

LOCKSTEP_DETAIL_API bool checkpoint::was_loaded(const std::string& name) const {
  if (session_->was_missing(name)) return false;
  const auto tensor = state_.first_by_name.find(name);
  if (tensor != state_.first_by_name.end()) return state_.entries[tensor->second].was_asked_for;
  const auto blob = state_.blobs.find(name);
  return blob != state_.blobs.end() && blob->second.was_asked_for;
}

LOCKSTEP_DETAIL_API void checkpoint::prepare(detail::call_site site) {
  detail::with_brokers(state_, [&] {
    session_->prepare(state_, site);
    return false;
  });
}

LOCKSTEP_DETAIL_API void checkpoint::save(detail::call_site site) {
  detail::with_brokers(state_, [&] {
    session_->save(state_, site);
    return false;
  });
}

LOCKSTEP_DETAIL_API void checkpoint::save_async(detail::call_site site) {
  detail::with_brokers(state_, [&] {
    session_->save_async(state_, site);
    return false;
  });
}

LOCKSTEP_DETAIL_API void checkpoint::commit(detail::call_site site) {
  if (!session_->commits().commits()) return;
  detail::with_brokers(state_, [&] {
    session_->commits().commit(state_, site);
    return false;
  });
}

LOCKSTEP_DETAIL_API void checkpoint::wait() { session_->wait(); }

LOCKSTEP_DETAIL_API std::optional<loaded_checkpoint> checkpoint::load(detail::call_site site) {
  std::optional<detail::checkpoint_session::loaded> loaded;
  detail::with_brokers(state_, [&] {
    loaded = session_->load(state_, site);
    return loaded.has_value();
  });
  if (!loaded) return std::nullopt;
  detail::load_count(session_->comm().group().job()).add();
  return loaded_checkpoint{static_cast<int>(loaded->world_size), loaded->is_commit};
}

LOCKSTEP_DETAIL_API std::optional<checkpoint_contents> checkpoint::contents(detail::call_site site) {
  std::optional<checkpoint_contents> result;
  session_->look(site, [&](const detail::found_save& found) {
    result = checkpoint_contents{static_cast<int>(found.saved.world_size()), {}, {}};
    for (const auto& each : found.saved.tensors)
      result->tensors.push_back({each.first, each.second.type, each.second.shape});
    for (const std::string& key : found.blob_keys)
      result->rank_state.push_back(key.substr(detail::blob_key("").size()));
  });
  return result;
}

LOCKSTEP_DETAIL_API std::shared_ptr<detail::checkpoint_session> checkpoint::open(std::shared_ptr<detail::any_comm> comm,
                                                                                 detail::byte_mover mover,
                                                                                 detail::commit_calls calls,
                                                                                 std::string folder,
                                                                                 const checkpoint_options& options) {
  return std::make_shared<detail::checkpoint_session>(std::move(comm), std::move(mover), std::move(calls),
                                                      std::move(folder), options.keep, options.require_finite);
}

LOCKSTEP_DETAIL_API void checkpoint::refuse(const std::string& name, const std::string& why) const {
  session_->comm().refuse("cannot add \"", name, "\" to the checkpoint: ", why);
}

LOCKSTEP_DETAIL_API const detail::any_comm& checkpoint::comm() const noexcept { return session_->comm(); }

LOCKSTEP_DETAIL_API void checkpoint::insert(detail::state_entry entry) {
  const auto known = state_.first_by_name.find(entry.tensor.name);
  if (known != state_.first_by_name.end() && !(state_.entries[known->second].is_part() && entry.is_part())) {
    refuse(entry.tensor.name, "that name is taken");
  }
  detail::append_entry(state_, std::move(entry));
}

}  // namespace lockstep
