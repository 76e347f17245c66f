// Fills a rank's state from a save or a commit: all is checked first, then empty tensors are made, and then everything
// is read.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/save_finder.hpp"
#include "lockstep/detail/checkpoint/state_items.hpp"
#include "lockstep/detail/checkpoint/tensor_scan.hpp"

namespace lockstep::detail {

/// A whole tensor's bytes in another layout. Empty strides mean row-major.
inline std::string reorder(std::string bytes, const tensor_form& form, const tensor_shape& from,
                           const tensor_shape& to) {
  const std::size_t width = form.width();
  const auto copy = [&](const tensor_shape& strides, bool to_row_major) {
    if (strides.empty()) return;
    std::string result(bytes.size(), '\0');
    const tensor_view layout = laid_out(host_view(bytes.data(), form.size(), dtype::u8), form.shape, strides);
    for_each_element(layout, [&](std::size_t index, std::size_t place) {
      std::memcpy(&result[(to_row_major ? index : place) * width], &bytes[(to_row_major ? place : index) * width],
                  width);
    });
    bytes = std::move(result);
  };
  if (from == to) return bytes;
  copy(from, true);
  copy(to, false);
  return bytes;
}

class state_loader {
 public:
  state_loader(const file_team& team, const rank_state& state, found_save& found, folder_history& history,
               memory_kind memory, const byte_mover& mover)
      : team_(team),
        state_(state),
        found_(found),
        saved_(found.saved),
        history_(history),
        memory_(memory),
        mover_(mover) {}

  /// Collective. Gives the optional entries that the save lacks, in whole or in part.
  std::set<std::string> run() {
    read_blobs();
    team_.all_do([&] { check(); });
    team_.all_do([&] { make_empty_tensors(); });
    find_overlaps();
    if (found_.is_relayed) {
      fill_through_source();
    } else {
      found_.values->announce(wanted_parts());
      team_.all_do([&] { fill_directly(); });
    }
    team_.all_do([&] { check_overlaps(); });
    for (const state_entry& entry : state_.entries) {
      if (table_extent* table = table_of(entry)) table->awaits_move = false;
    }
    for (auto& blob : blobs_) *state_.blobs.at(blob.first.substr(blob_key("").size())).bytes = std::move(blob.second);
    warn("memory order", in_memory_order_,
         " between flat parts and a layout that is not row-major, and takes the parts to count in the order of that "
         "layout's memory, as shards do. Use add_optimizer_state, which records the layout");
    warn(
        "row-major", flat_into_permuted_,
        " from one dimension into a layout that is not row-major, and takes the saved order to be row-major. If it was "
        "the order of memory, load into a flat view of the tensor");
    warn("tied", tied_,
         " into a tensor that has another name too, under which the save holds other values; these are lost");
    std::set<std::string> missing = team_.unite(missing_);
    // In a larger world the new ranks have none.
    for (const auto& blob : state_.blobs) {
      if (team_.rank() >= saved_.world_size()) missing.insert(blob.first);
    }
    return missing;
  }

 private:
  struct target {
    state_item item;
    tensor_shape strides;  ///< Of the layout in which the item's place counts.
    bool overlaps = false;
    bool is_tied = false;  ///< It overlaps only views of just the same memory.
    std::uint64_t digest = 0;
  };

  std::string description() const { return "the checkpoint " + history_.folder; }

  void warn(const char* topic, const std::set<std::string>& own, const char* text) {
    const std::set<std::string> names = team_.unite_on_first(own);
    history_.warn_once(team_.members().monitor(), topic, names, description() + " loads ", text);
  }

  /// From the source.
  void move(void* bytes, std::size_t size, int to) const {
    move_in_chunks(mover_, bytes, size, static_cast<int>(found_.source), to);
  }

  /// Gives every rank the bytes that `read` gives on the source.
  std::string fetch(const std::function<std::string()>& read) const {
    std::string bytes;
    const std::size_t size = std::stoull(team_.ask(found_.source, [&] {
      bytes = read();
      return std::to_string(bytes.size());
    }));
    team_.all_do([&] { bytes.resize(size); });
    move(bytes.data(), size, to_all_members);
    return bytes;
  }

  void read_blobs() {
    std::set<std::string> keys;
    for (const auto& blob : state_.blobs) keys.insert(blob_key(blob.first));
    const std::size_t ranks = std::min(team_.size(), saved_.world_size());
    if (!found_.is_relayed) {
      return team_.all_do([&] {
        if (team_.rank() < ranks) blobs_ = found_.values->blobs_of(team_.rank(), keys);
      });
    }
    const std::set<std::string> wanted = team_.unite(keys);
    if (wanted.empty()) return;
    const std::string bytes = relay_blobs(wanted, ranks);
    for (wire_reader in(bytes); !in.done();) {
      const std::string key(in.get_text());
      const std::string_view value = in.get_text();
      if (keys.count(key) != 0) blobs_[key] = value;
    }
  }

  /// The source sends each of the first `ranks` ranks its own. Once a read has failed it sends nothing, and all throw.
  std::string relay_blobs(const std::set<std::string>& wanted, std::size_t ranks) const {
    std::string own;
    std::exception_ptr failure;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const bool is_source = team_.rank() == found_.source;
      if (!is_source && team_.rank() != rank) continue;
      std::string bytes;
      try {
        if (is_source && !failure) bytes = encode_blobs(found_.values->blobs_of(rank, wanted));
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
      if (rank != found_.source) {
        std::uint64_t size = bytes.size();
        move(&size, sizeof size, static_cast<int>(rank));
        bytes.resize(size);
        move(bytes.data(), size, static_cast<int>(rank));
      }
      if (rank == team_.rank()) own = std::move(bytes);
    }
    team_.all_do([&] {
      if (failure) std::rethrow_exception(failure);
    });
    return own;
  }

  static std::string encode_blobs(const std::map<std::string, std::string>& blobs) {
    wire_writer out;
    for (const auto& blob : blobs) out.put_text(blob.first).put_text(blob.second);
    return out.bytes();
  }

  void check() {
    find_saved_rows();
    for (std::size_t index = 0; index < state_.entries.size(); ++index) check_entry(index, /*may_make=*/true);
    for (const auto& blob : state_.blobs) {
      if (team_.rank() >= saved_.world_size() || blobs_.count(blob_key(blob.first)) != 0) continue;
      if (state_.optional.count(blob.first) == 0) {
        throw error(error_kind::data,
                    concat(description(), " has no per-rank state \"", blob.first, "\"", optional_hint));
      }
      missing_.insert(blob.first);
    }
  }

  /// The stored form, or null for an optional entry that the save lacks.
  const tensor_form* find(const state_item& item) {
    const auto found = saved_.tensors.find(item.name);
    if (found != saved_.tensors.end()) return &found->second;
    const std::string& entry = state_.entries[item.entry].tensor.name;
    if (state_.optional.count(entry) == 0 && state_.optional.count(item.name) == 0) {
      try {
        refuse_missing(description(), item.name, saved_.tensors);
      } catch (const error& failure) {
        throw error(failure.kind(), concat(failure.what(), optional_hint));
      }
    }
    missing_.insert(entry);
    return nullptr;
  }

  /// A table of no rows takes its size from the first of its arrays that the save holds.
  void find_saved_rows() {
    for (const state_entry& entry : state_.entries) {
      table_extent* const table = table_of(entry);
      const auto stored = saved_.tensors.find(entry.tensor.name);
      if (table == nullptr || stored == saved_.tensors.end() || stored->second.size() % entry.row_size != 0) continue;
      const std::uint64_t rows = stored->second.size() / entry.row_size;
      const tensor_form as_rows{stored->second.type, {rows, entry.row_size}};
      if (rows == table->rows || !stored->second.accepts(as_rows) || rows > table->most_rows()) continue;
      if (table->rows != 0) {
        throw error(error_kind::data,
                    concat(description(), " does not fit this model: its \"", entry.tensor.name, "\" has ",
                           counted(rows, "row"), ", and the table has ", table->rows,
                           "; make the table with that many, or with 0 rows, and load() gives it the saved size"));
      }
      if (saved_rows_of(table) == 0) saved_rows_.emplace_back(table, rows);
    }
  }

  /// 0 unless the table is to take its size from the save.
  std::uint64_t saved_rows_of(const table_extent* table) const noexcept {
    for (const auto& each : saved_rows_) {
      if (each.first == table) return each.second;
    }
    return 0;
  }

  /// For an array of a table that is about to have `rows` rows.
  void check_unmade_rows(std::size_t index, std::uint64_t rows) {
    const state_entry& entry = state_.entries[index];
    table_extent table = *table_of(entry);
    table.rows = rows;
    const tensor_view now = current_view(entry.tensor);
    state_item item = rows_item(entry, table, now);
    item.entry = index;
    const tensor_form* stored = find(item);
    const dtype type = now.defined() || stored == nullptr ? now.type() : stored->known_type().value_or(dtype::u8);
    item.whole.type = stored_name_of(type);
    if (stored != nullptr && !stored->accepts(item.whole)) refuse_form(description(), item.name, *stored, item.whole);
    if (now.size() == 0 && entry.tensor.source.create) {
      const tensor_view flat(static_cast<void*>(nullptr), item.place.size(), type,
                             now.defined() ? now.memory() : memory_);
      to_make_.emplace_back(index, flat.with_shape({table.local_rows(), entry.row_size}));
    } else if (now.size() != item.place.size()) {
      throw error(error_kind::data,
                  concat(description(), " cannot make \"", item.name, "\" fit; append ", counted(rows, "row"),
                         " to the table, as contents() shows, and give the array local_rows() rows before load()"));
    }
  }

  void check_entry(std::size_t index, bool may_make) {
    const state_entry& entry = state_.entries[index];
    if (entry.is_only_saved) return;
    if (const std::uint64_t rows = saved_rows_of(table_of(entry)); rows != 0 && may_make) {
      return check_unmade_rows(index, rows);
    }
    std::vector<state_item> items = items_of(state_, index);
    const bool is_flat_state = entry.kind == entry_kind::optimizer_state;
    if (const auto unmade = saved_.tensors.find(entry.tensor.name);
        is_flat_state && unmade != saved_.tensors.end() && unmade->second.size() == 0 && is_unmade(items)) {
      return;
    }
    const bool is_empty =
        is_flat_state ? is_unmade(items) : entry.kind == entry_kind::whole && items[0].view.size() == 0;
    std::size_t size = 0;
    for (const state_item& item : items) size += item.place.size();
    std::optional<tensor_view> like;
    for (state_item& item : items) {
      const tensor_form* stored = find(item);
      if (stored == nullptr) continue;
      if (is_empty && !item.view.defined() && stored->size() == 0) continue;
      const bool is_made = is_empty && stored->size() != 0 && may_make && entry.tensor.source.create;
      if (is_made) {
        const tensor_view now = current_view(entry.tensor);
        const dtype type = now.defined() ? now.type() : stored->known_type().value_or(dtype::u8);
        const tensor_view flat(static_cast<void*>(nullptr), is_flat_state ? size : stored->size(), type,
                               now.defined() ? now.memory() : memory_);
        like = is_flat_state ? flat : flat.with_shape(stored->shape);
        item.whole = {stored_name_of(type), is_flat_state ? item.whole.shape : stored->shape};
      } else if (is_empty && stored->size() != 0) {
        throw error(error_kind::data,
                    concat(description(), " does not fit this model: its \"", item.name, "\" is ", stored->text(),
                           ", and the model's is empty; give it its size before load()"));
      }
      if (!item.whole.accepts(*stored) && !stored->accepts(item.whole)) {
        refuse_form(description(), item.name, *stored, item.whole);
      }
      if (is_made) continue;
      require_reachable(item.name, item.view, team_.gpu(), /*written=*/true);
      if (item.view.size() != 0) add_target(std::move(item), *stored);
    }
    if (like) to_make_.emplace_back(index, *like);
  }

  /// Making one tensor may move another, so all views are taken again.
  void make_empty_tensors() {
    if (to_make_.empty() && saved_rows_.empty()) return;
    for (const auto& each : saved_rows_) each.first->rows = each.second;
    for (const auto& each : to_make_) state_.entries[each.first].tensor.source.create(each.second);
    targets_.clear();
    for (std::size_t index = 0; index < state_.entries.size(); ++index) check_entry(index, /*may_make=*/false);
  }

  static tensor_shape strides_in(const strides_by_name& known, const std::string& name) {
    const auto found = known.find(name);
    return found == known.end() ? tensor_shape() : found->second;
  }

  /// Decides in which order the item's elements count. Flat parts count in the order of memory, as shards do.
  void add_target(state_item item, const tensor_form& stored) {
    tensor_shape strides;
    const bool is_permuted = !is_row_major(item.view);
    if (item.kind == entry_kind::optimizer_state) {
      if (stored.shape.size() <= 1) item.view = item.view.subview(0, item.view.size());
      if (stored.shape.size() > 1) strides = item.strides;
    } else if (item.kind == entry_kind::whole && is_permuted && found_.flat_parts.count(item.name) != 0) {
      item.view = item.view.subview(0, item.view.size());
      in_memory_order_.insert(item.name);
    } else if (item.kind == entry_kind::whole && is_permuted && found_.flat_wholes.count(item.name) != 0) {
      flat_into_permuted_.insert(item.name);
    } else if (item.kind == entry_kind::range && item.view.dimensions() <= 1) {
      strides = strides_in(saved_.part_strides, item.name);
      if (strides.empty()) strides = strides_in(found_.layouts, item.name);
      if (!strides.empty()) in_memory_order_.insert(item.name);
    }
    targets_.push_back({std::move(item), std::move(strides)});
  }

  void find_overlaps() {
    std::multimap<std::uintptr_t, target*> by_start;
    for (target& each : targets_) by_start.emplace(reinterpret_cast<std::uintptr_t>(each.item.view.data()), &each);
    for (auto first = by_start.begin(), last = first; first != by_start.end(); first = last) {
      const std::size_t bytes = first->second->item.view.size_bytes();
      std::uintptr_t end = first->first + bytes;
      bool are_same = true;
      for (++last; last != by_start.end() && last->first < end; ++last) {
        are_same = are_same && last->first == first->first && last->second->item.view.size_bytes() == bytes;
        end = std::max(end, last->first + last->second->item.view.size_bytes());
      }
      for (auto each = first; std::next(first) != last && each != last; ++each) {
        each->second->overlaps = true;
        each->second->is_tied = are_same;
      }
    }
  }

  /// Entries may overlap if the save agrees on what they share. So each must still hold what it was given.
  void check_overlaps() {
    std::set<std::string> overwritten;
    for (const target& each : targets_) {
      if (!each.overlaps || scan_tensor(each.item.view, team_.gpu()).digest == each.digest) continue;
      (each.is_tied ? tied_ : overwritten).insert(each.item.name);
    }
    if (overwritten.empty()) return;
    throw error(error_kind::usage,
                concat(description(), " has loaded another entry over ", quote_names(overwritten),
                       ": they overlap in memory, but not in the save. Give each its own memory, and load again"));
  }

  void fill(target& to, const std::function<void(std::byte*, std::size_t, std::size_t)>& source) const {
    fill_tensor(to.item.view, team_.gpu(), source);
    if (to.overlaps) to.digest = scan_tensor(to.item.view, team_.gpu()).digest;
  }

  /// `whole` is laid out as `to` counts.
  void fill_from_memory(target& to, const std::string& whole) const {
    const part_layout& place = to.item.place;
    const std::size_t width = size_of(to.item.view.type());
    fill(to, [&](std::byte* bytes, std::size_t first, std::size_t count) {
      for (std::size_t done = 0; done < count;) {
        const std::size_t run = std::min<std::uint64_t>(count - done, place.length - (first + done) % place.length);
        std::memcpy(bytes + done * width, &whole[place.place_of(first + done) * width], run * width);
        done += run;
      }
    });
  }

  std::vector<wanted_part> wanted_parts() const {
    std::vector<wanted_part> parts;
    for (const target& each : targets_) {
      const std::string& name = each.item.name;
      const bool is_reordered = strides_in(saved_.part_strides, name) != each.strides;
      parts.push_back({name, is_reordered ? part_layout::range(0, saved_.tensors.at(name).size()) : each.item.place});
    }
    return parts;
  }

  void fill_directly() {
    const target* reordered_for = nullptr;
    std::string reordered;
    for (target& each : targets_) {
      const std::string& name = each.item.name;
      const tensor_shape stored = strides_in(saved_.part_strides, name);
      if (stored == each.strides) {
        fill(each, [&](std::byte* to, std::size_t first, std::size_t count) {
          found_.values->read(name, each.item.place, to, first, count);
        });
        continue;
      }
      if (reordered_for == nullptr || reordered_for->item.name != name || reordered_for->strides != each.strides) {
        reordered = reorder(found_.values->read_whole(name), saved_.tensors.at(name), stored, each.strides);
        reordered_for = &each;
      }
      fill_from_memory(each, reordered);
    }
  }

  /// One whole tensor at a time goes from the rank that has the files to all.
  void fill_through_source() {
    std::map<std::string, std::vector<target*>> by_name;
    std::set<std::string> own;
    for (target& each : targets_) {
      by_name[each.item.name].push_back(&each);
      own.insert(each.item.name);
    }
    for (const std::string& name : team_.unite(own)) {
      std::string whole = fetch([&] { return found_.values->read_whole(name); });
      team_.all_do([&] {
        tensor_shape layout = strides_in(saved_.part_strides, name);
        for (target* each : by_name[name]) {
          whole = reorder(std::move(whole), saved_.tensors.at(name), layout, each->strides);
          layout = each->strides;
          fill_from_memory(*each, whole);
        }
      });
    }
  }

  static constexpr const char* optional_hint = ". If the program may do without it, call make_optional";

  const file_team& team_;
  const rank_state& state_;
  found_save& found_;
  const manifest& saved_;
  folder_history& history_;
  memory_kind memory_;
  const byte_mover& mover_;
  std::vector<target> targets_;
  std::vector<std::pair<std::size_t, tensor_view>> to_make_;
  std::vector<std::pair<table_extent*, std::uint64_t>> saved_rows_;
  std::map<std::string, std::string> blobs_;
  std::set<std::string> missing_;
  // Names to warn of.
  std::set<std::string> in_memory_order_;
  std::set<std::string> flat_into_permuted_;
  std::set<std::string> tied_;
};

}  // namespace lockstep::detail
