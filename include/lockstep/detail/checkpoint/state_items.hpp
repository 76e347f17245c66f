// The entries of a checkpoint as they are at one save or load: each tensor's view, and its place in the whole.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/layout.hpp"
#include "lockstep/detail/checkpoint/state.hpp"

namespace lockstep::detail {

/// A tensor that every rank holds, or this rank's part of a sharded one.
struct state_item {
  std::string name;
  tensor_view view;
  tensor_form whole;
  part_layout place;
  tensor_shape strides;  ///< Of the layout in which `place` counts; empty if that is row-major, or unknown.
  entry_kind kind = entry_kind::whole;
  bool sharded = false;
  bool may_have_padding = false;
  std::size_t entry = 0;
  int copy_of = no_rank;  ///< As in `listed_shard`.
};

inline tensor_view laid_out(const tensor_view& flat, const tensor_shape& shape, const tensor_shape& strides) {
  return strides.empty() ? flat.with_shape(shape) : flat.with_shape(shape, strides);
}

[[noreturn]] inline void refuse_entry(const std::string& name, const std::string& why) {
  throw error(error_kind::usage, concat("the checkpoint's entry \"", name, "\": ", why));
}

inline tensor_view current_view(const named_source& tensor) {
  try {
    return tensor.source.view();
  } catch (const error& failure) {
    refuse_entry(tensor.name, failure.what());
  }
}

/// An address that is added again, and now views other data, is a variable that stands for one tensor after another, as
/// in a loop over handles. It will not last, so its entries keep the views that they had.
inline void append_entry(rank_state& state, state_entry entry) {
  const auto stop_following = [&](state_entry& each) {
    state.added_through_one_variable.insert(each.tensor.name);
    each.tensor.source = source_of(std::exchange(each.when_added, tensor_view()));
  };
  if (const void* address = entry.tensor.address) {
    entry.when_added = current_view(entry.tensor);
    const auto earlier = state.by_address.equal_range(address);
    if (earlier.first != earlier.second) {
      const tensor_view& before = state.entries[earlier.first->second].when_added;
      if (before.data() != entry.when_added.data() || before.size() != entry.when_added.size()) {
        for (auto each = earlier.first; each != earlier.second; ++each) stop_following(state.entries[each->second]);
        state.by_address.erase(address);
        state.reused_addresses.insert(address);
      }
    }
    if (state.reused_addresses.count(address) != 0) {
      stop_following(entry);
    } else {
      state.by_address.emplace(address, state.entries.size());
    }
  }
  state.first_by_name.emplace(entry.tensor.name, state.entries.size());
  state.entries.push_back(std::move(entry));
}

/// A handle that has been assigned to cannot be told from one that has died, and whose place holds something else.
inline std::set<std::string> changed_handles(const rank_state& state) {
  std::set<std::string> names;
  for (const state_entry& entry : state.entries) {
    if (!entry.tensor.is_handle || entry.when_added.size() == 0) continue;
    if (current_view(entry.tensor).data() != entry.when_added.data()) names.insert(entry.tensor.name);
  }
  return names;
}

inline state_item whole_item(std::string name, const tensor_view& view) {
  return {std::move(name), view, tensor_form::of(view), part_layout::range(0, view.size()), {}};
}

inline std::uint64_t digest_of(const shard_listing& listing) noexcept {
  std::uint64_t digest = 0;
  for (const listed_shard& each : listing.shards) {
    digest = fold(fold(fold(fold_text(digest, each.name), each.part.offset), each.part.size), order_of(each.value));
  }
  return digest;
}

/// One item for each of the rank's shards. They have no views if `flat` is empty.
inline std::vector<state_item> optimizer_items(const state_entry& entry, const tensor_view& flat) {
  shard_listing listing;
  try {
    listing = entry.shards();
  } catch (const error& failure) {
    refuse_entry(entry.tensor.name, failure.what());
  }
  std::size_t size = 0;
  for (const listed_shard& each : listing.shards) size += each.part.size;
  if (flat.size() != 0 && flat.size() != size) {
    refuse_entry(entry.tensor.name, concat("it has ", counted(flat.size(), "element"), ", but shard_size() is ", size,
                                           "; give it that size, also after a rebind"));
  }
  std::vector<state_item> items;
  for (const listed_shard& each : listing.shards) {
    const shard& part = each.part;
    state_item item{concat(entry.tensor.name, ".", each.name),
                    flat.subview(flat.size() == 0 ? 0 : part.state_offset, flat.size() == 0 ? 0 : part.size),
                    {stored_name_of(flat.type()), tensor_form::of(each.value).shape},
                    part_layout::range(part.offset, part.size),
                    strides_of(each.value),
                    entry_kind::optimizer_state,
                    listing.is_sharded};
    item.copy_of = each.copy_of;
    if (part.offset + part.size > each.value.size() || (!item.sharded && part.size != each.value.size())) {
      refuse_entry(item.name, "its parameter has changed its size; call rebind first");
    }
    if (!item.sharded && item.view.size() == part.size) {
      item.view = laid_out(item.view, item.whole.shape, std::exchange(item.strides, {}));
    }
    items.push_back(std::move(item));
  }
  return items;
}

/// Whether optimizer state, which a program may make at its first step, does not exist yet.
inline bool is_unmade(const std::vector<state_item>& of_one_entry) {
  for (const state_item& item : of_one_entry) {
    if (item.view.size() != item.place.size()) return true;
  }
  return false;
}

/// Null unless the entry follows a sharded table.
inline table_extent* table_of(const state_entry& entry) {
  table_extent* const table = entry.table.lock().get();
  if (table == nullptr && entry.row_size != 0) {
    refuse_entry(entry.tensor.name, "its table is gone, or was replaced; add the new one to a new checkpoint object");
  }
  return table;
}

inline state_item rows_item(const state_entry& entry, const table_extent& table, const tensor_view& view) {
  const std::uint64_t size = entry.row_size;
  return {entry.tensor.name,
          view,
          {view.defined() ? stored_name_of(view.type()) : entry.whole.type, {table.rows, size}},
          table.owners == 1 ? part_layout::range(0, table.rows * size)
                            : part_layout{table.owner * size, size, table.owners * size, table.local_rows()},
          {},
          entry_kind::rows,
          true};
}

inline std::vector<state_item> items_of(const rank_state& state, std::size_t index) {
  const state_entry& entry = state.entries[index];
  const std::string& name = entry.tensor.name;
  const tensor_view view = current_view(entry.tensor);
  std::vector<state_item> items;
  if (entry.kind == entry_kind::optimizer_state) {
    items = optimizer_items(entry, view);
  } else if (entry.kind == entry_kind::whole) {
    items.push_back(whole_item(name, view));
  } else if (const table_extent* table = table_of(entry)) {
    items.push_back(rows_item(entry, *table, view));
    if (view.size() != items[0].place.size()) {
      refuse_entry(name, concat("it has ", counted(view.size(), "element"), ", but its table has ",
                                counted(table->local_rows(), "row"), " of ", entry.row_size,
                                " on this rank; give it local_rows() rows, after a resize by move_rows"));
    }
  } else {
    if (view.size() != entry.place.size()) {
      refuse_entry(name, concat("this part was added with ", counted(entry.place.size(), "element"), ", and now has ",
                                view.size(), "; add it as it is now to a new checkpoint object"));
    }
    const tensor_form whole{view.defined() ? stored_name_of(view.type()) : entry.whole.type, entry.whole.shape};
    const entry_kind kind = entry.kind == entry_kind::shard ? entry_kind::optimizer_state : entry.kind;
    items.push_back({name, view, whole, entry.place, entry.strides, kind, true});
    items[0].copy_of = entry.copy_of;
  }
  for (state_item& item : items) {
    item.entry = index;
    item.may_have_padding = entry.may_have_padding;
  }
  return items;
}

/// Optimizer state that does not exist yet is saved as one empty tensor.
inline std::vector<state_item> items_to_save(const rank_state& state) {
  std::vector<state_item> all;
  for (std::size_t index = 0; index < state.entries.size(); ++index) {
    const state_entry& entry = state.entries[index];
    if (const table_extent* table = table_of(entry); table != nullptr && table->awaits_move) {
      refuse_entry(entry.tensor.name, "the rows of its table's last resize have not moved; call move_rows first");
    }
    std::vector<state_item> items = items_of(state, index);
    if (is_unmade(items)) {
      items = {whole_item(entry.tensor.name, items[0].view)};
      items[0].entry = index;
    }
    if (entry.when_added.size() != 0 && entry.kind == entry_kind::whole && items[0].view.size() == 0) {
      refuse_entry(entry.tensor.name,
                   "it had elements when it was added, and has none now. If it was moved to another object, add that "
                   "one; to save it empty, add a callable that returns it");
    }
    for (state_item& item : items) all.push_back(std::move(item));
  }
  return all;
}

}  // namespace lockstep::detail
