// Training state in a folder: saved atomically, checked when loaded, resumable at any world size. Needs nlohmann/json.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/manifest.hpp"
#include "lockstep/detail/checkpoint/saved_state.hpp"

namespace lockstep {

/// Which rows of a table a rank holds: `first`, `first + step` and so on, as many as its part has.
struct row_layout {
  std::uint64_t rows = 0;      ///< Of the whole table.
  std::uint64_t row_size = 1;  ///< Elements in a row.
  std::uint64_t first = 0;
  std::uint64_t step = 1;  ///< 1 for a block of rows; the world size for rows dealt in turn.
};

struct loaded_checkpoint {
  int world_size = 0;  ///< Of the job that saved it.
};

/// Name the state once; then `load` at the start and `save` at will. It borrows all that is added,
/// which must stay where it is. Tensors may be on the host or on the communicator's GPU. Adding does not communicate.
/// A tensor may be saved whole and loaded in parts, or the reverse. Every rank must see the same folder, and only one
/// job may use a folder at a time.
class checkpoint {
 public:
  template <class Transport>
  checkpoint(const communicator<Transport>& world, std::string folder) : team_(world), folder_(std::move(folder)) {
    while (folder_.size() > 1 && folder_.back() == '/') folder_.pop_back();
  }

  /// A tensor that is the same on every rank. Rank 0's is saved.
  void add(const named_view& tensor) {
    const tensor_view& view = tensor.view;
    insert({tensor.name, view, detail::tensor_form::of(view), detail::placement::range(0, view.size()), false});
  }

  /// A number or a plain struct that is the same on every rank, such as a `sampler_position` or a scaler's state.
  template <class Value>
  void add_value(const std::string& name, Value& value) {
    static_assert(std::is_trivially_copyable_v<Value> && !std::is_pointer_v<Value> && !std::is_const_v<Value>,
                  "add_value takes a mutable number or plain struct; use add for a tensor");
    if constexpr (detail::has_dtype<Value>) {
      add({name, host_view(&value, 1)});
    } else {
      add({name, host_view(&value, sizeof value, dtype::u8)});
    }
  }

  /// This rank's part of a sharded tensor of `whole_size` elements, from element `offset` on. A rank may add any
  /// number of parts under a name, or none; over all ranks they must cover the tensor once.
  void add_part(const named_view& part, std::uint64_t whole_size, std::uint64_t offset) {
    if (offset > whole_size || part.view.size() > whole_size - offset) {
      refuse(part.name, detail::concat(part.view.size(), " elements from ", offset, " leave a tensor of ", whole_size));
    }
    insert({part.name,
            part.view,
            {detail::stored_name_of(part.view.type()), {whole_size}},
            detail::placement::range(offset, part.view.size()),
            true});
  }

  /// This rank's rows of a sharded table, packed. Over all ranks they must cover the table once.
  void add_rows(const named_view& part, const row_layout& layout) {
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
            layout.step == 1 ? detail::placement::range(first, part.view.size())
                             : detail::placement{first, layout.row_size, layout.step * layout.row_size, held},
            true});
  }

  /// Bytes that differ between ranks, such as a random generator's state. Each rank gets back what the rank of its
  /// number saved; in a larger world, the new ranks keep what they have.
  void add_rank_state(const std::string& name, std::string& bytes) {
    if (!state_.blobs.emplace(name, &bytes).second) refuse(name, "that name is taken");
  }

  /// Replaces the folder's checkpoint, creating the folder if need be. Every rank must call it, between steps; it
  /// blocks until the files are on disk. If it fails, every rank throws, the last checkpoint stays, and training may go
  /// on.
  void save() {
    team_.settle();
    detail::manifest next;
    next.save = std::stoull(team_.ask_first([&] { return std::to_string(detail::begin_save(folder_)); }));
    bool committing = false;
    try {
      const std::vector<std::string> reports =
          team_.together([&] { return detail::write_rank_state(state_, next, folder_, team_.rank(), team_.gpu()); });
      team_.all_do([&] {
        if (team_.rank() == 0) commit(next, reports, committing);
      });
    } catch (const error&) {
      // Once the manifest may have been replaced, its files must stay.
      if (team_.rank() == 0 && !committing) detail::remove_save(folder_, next.save);
      throw;
    }
  }

  /// Fills all that was added, or returns nothing if the folder holds no checkpoint. Every rank must call it; it
  /// blocks. A checkpoint that is damaged or does not fit makes every rank throw, before anything is changed.
  std::optional<loaded_checkpoint> load() {
    team_.settle();
    const std::string path = detail::manifest::path_in(folder_);
    const std::string text = team_.ask_first([&] {
      if (!detail::has_manifest(folder_)) return detail::manifest().text();
      const detail::input_file file(path);
      return detail::manifest::parse(file.text(0, file.size()), path).text();
    });
    const detail::manifest saved = detail::manifest::parse(text, path);
    if (saved.save == 0) return std::nullopt;
    team_.all_do([&] {
      for (std::size_t file = team_.rank(); file < saved.files.size(); file += team_.size())
        saved.verify(folder_, file);
    });
    std::optional<detail::saved_state> source;
    team_.all_do([&] { source.emplace(saved, folder_).require(state_, team_.rank(), team_.gpu()); });
    team_.all_do([&] { source->restore(state_, team_.rank(), team_.gpu()); });
    return loaded_checkpoint{static_cast<int>(saved.world_size())};
  }

 private:
  [[noreturn]] void refuse(const std::string& name, const std::string& why) const {
    throw error(error_kind::usage, global_rank(static_cast<int>(team_.rank())),
                detail::concat("cannot add \"", name, "\" to the checkpoint: ", why));
  }

  void insert(detail::state_item item) {
    const auto [known, is_new] = sharded_.emplace(item.name, item.sharded);
    if (!is_new && !(known->second && item.sharded)) refuse(item.name, "that name is taken");
    state_.items.push_back(std::move(item));
  }

  void commit(detail::manifest& next, const std::vector<std::string>& reports, bool& committing) const {
    detail::complete_manifest(next, state_, reports);
    const std::string text = next.text();
    detail::atomic_file file(detail::manifest::path_in(folder_));
    file.append(text.data(), text.size());
    committing = true;
    file.commit();
    for (const std::uint64_t old : detail::saves_in(folder_)) {
      if (old != next.save) detail::remove_save(folder_, old);
    }
  }

  detail::file_team team_;
  std::string folder_;
  detail::rank_state state_;
  std::map<std::string, bool> sharded_;
};

}  // namespace lockstep
