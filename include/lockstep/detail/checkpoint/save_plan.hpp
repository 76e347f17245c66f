// What one rank contributes to a save, and the checks on it that need no file.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/folder_history.hpp"
#include "lockstep/detail/checkpoint/state_items.hpp"
#include "lockstep/detail/checkpoint/tensor_scan.hpp"
#include "lockstep/detail/group/dealt_memory.hpp"

namespace lockstep::detail {

/// Of a tensor that several ranks hold whole. Bytes can be compared only where they lie in the same order.
struct copy_digest {
  std::uint64_t form = 0;
  std::uint64_t layout = 0;
  std::uint64_t bytes = 0;

  void add(const state_item& item, const tensor_scan& scan) {
    form = fold(fold_text(0, item.whole.type), item.whole.size());
    if (item.view.size() == 0) return;
    layout += fold_text(item.place.first, is_row_major(item.view) ? "" : describe(item.view));
    bytes += fold(item.place.first, scan.digest);
  }

  bool differs_from(const copy_digest& other) const noexcept {
    return form != other.form || (layout == other.layout && bytes != other.bytes);
  }
};

class save_plan {
 public:
  /// Collective. Asks each tensor for its view.
  save_plan(const file_team& team, const rank_state& state) {
    std::vector<state_item> all;
    team.all_do([&] {
      all = items_to_save(state);
      for (const state_item& item : all) {
        if (item.kind != entry_kind::whole || !dealt_memory::is_part(item.view.data(), team.members())) continue;
        refuse_entry(item.name,
                     "it is this rank's part of a pipeline or a fully sharded model, and `add` saves only the first "
                     "rank's; use add_model");
      }
    });
    const auto is_left_to_replica = [&](const state_item& item) { return team.members().has_member(item.copy_of); };
    all.erase(std::remove_if(all.begin(), all.end(), is_left_to_replica), all.end());
    // Without shard_optimizer every rank's shards are the whole, and then rank 0's stand for all.
    std::map<std::string, std::uint64_t> covered;
    for (const state_item& item : all) {
      if (item.sharded) covered[item.name] += item.place.fingerprint();
    }
    for (const state_item& item : all) {
      const std::uint64_t size = item.whole.size();
      if (item.sharded && size != 0 && covered[item.name] == part_layout::range(0, size).fingerprint()) {
        whole_parts_.insert(item.name);
      }
    }
    const std::set<std::string> first_has = decode_names(team.ask_first([&] { return encode_names(whole_parts_); }));
    for (state_item& item : all) {
      const bool is_copy = !item.sharded || (whole_parts_.count(item.name) != 0 && first_has.count(item.name) != 0);
      (is_copy && team.rank() != 0 ? copies_ : written_).push_back(std::move(item));
    }
    for (const auto& blob : state.blobs) {
      blobs_.emplace_back(blob_key(blob.first), host_view(blob.second.bytes->data(), blob.second.bytes->size()));
    }
  }

  /// What goes into this rank's files.
  const std::vector<state_item>& written() const noexcept { return written_; }
  const std::vector<named_view>& blobs() const noexcept { return blobs_; }
  /// Whether other ranks may hold the same as this item of `written`.
  bool may_have_copies(const state_item& item) const { return !item.sharded || whole_parts_.count(item.name) != 0; }

  /// The name of something that only this rank can write, if there is any.
  std::optional<std::string> own_state() const {
    for (const state_item& item : written_) {
      if (item.sharded && item.view.size() != 0) return item.name;
    }
    if (blobs_.empty()) return std::nullopt;
    return blobs_.front().name.substr(blob_key("").size());
  }

  std::uint64_t bytes(bool of_own_file) const {
    std::uint64_t sum = 0;
    for (const state_item& item : written_) sum += item.sharded == of_own_file ? item.view.size_bytes() : 0;
    for (const named_view& blob : blobs_) sum += of_own_file ? blob.view.size() : 0;
    return sum;
  }

  /// The names in `stored` that were added only after the last load.
  std::set<std::string> never_loaded(const rank_state& state, const std::set<std::string>& stored) const {
    std::set<std::string> names;
    for (const std::vector<state_item>* items : {&written_, &copies_}) {
      for (const state_item& item : *items) {
        if (!state.entries[item.entry].was_asked_for && stored.count(item.name) != 0) names.insert(item.name);
      }
    }
    for (const auto& blob : state.blobs) {
      if (!blob.second.was_asked_for && stored.count(blob_key(blob.first)) != 0) names.insert(blob.first);
    }
    return names;
  }

  /// Checks that all memory can be read, and takes the digests of what only rank 0 writes.
  void inspect(const gpu_copies& gpu) {
    for (const state_item& item : written_) require_reachable(item.name, item.view, gpu, /*written=*/false);
    for (const state_item& item : copies_) {
      // A rank need not allocate what it does not save.
      if (item.view.data() == nullptr && item.view.size() != 0) continue;
      require_reachable(item.name, item.view, gpu, /*written=*/false);
      digests_[item.name].add(item, scan_tensor(item.view, gpu));
    }
  }

  /// The names under which this rank holds something else than rank 0, or something that rank 0 lacks.
  std::set<std::string> differences(const std::map<std::string, copy_digest>& of_first) const {
    std::set<std::string> names;
    for (const auto& own : digests_) {
      const auto first = of_first.find(own.first);
      // Parts that cannot be compared must not pass for copies.
      const bool are_parts = whole_parts_.count(own.first) != 0;
      if (first == of_first.end() || own.second.differs_from(first->second) ||
          (are_parts && own.second.layout != first->second.layout)) {
        names.insert(own.first);
      }
    }
    return names;
  }

  /// Copies all that is written into `buffer`, after which the program may change its tensors.
  void detach(std::vector<std::byte>& buffer, const gpu_copies& gpu) {
    const std::size_t size = bytes(false) + bytes(true);
    if (buffer.size() < size) std::vector<std::byte>().swap(buffer);
    buffer.resize(size);
    std::byte* next = buffer.data();
    const auto move_to_buffer = [&](tensor_view& view) {
      if (view.size() != 0 && view.memory() == memory_kind::host) std::memcpy(next, view.data(), view.size_bytes());
      if (view.size() != 0 && view.memory() != memory_kind::host) gpu.download(next, view.data(), view.size_bytes());
      view = laid_out(host_view(next, view.size(), view.type()), tensor_form::of(view).shape, strides_of(view));
      next += view.size_bytes();
    };
    for (state_item& item : written_) move_to_buffer(item.view);
    for (named_view& blob : blobs_) move_to_buffer(blob.view);
  }

  /// Collective. Gives rank 0 what `list_tensors` needs.
  std::vector<std::string> gather_parts(const file_team& team) const {
    wire_writer out;
    for (const state_item& item : written_) {
      if (!item.sharded) continue;
      out.put_text(item.name).put_text(item.whole.type).put_list(item.whole.shape).put_list(item.strides);
      out.put(item.place.fingerprint());
    }
    return team.gather(out.bytes());
  }

  /// Collective. Throws what `list_tensors` would.
  void require_tiling(const file_team& team) const {
    const std::vector<std::string> parts = gather_parts(team);
    team.ask_first([&] {
      manifest trial;
      list_tensors(trial, parts, team);
      return std::string();
    });
  }

  /// On rank 0. Lists the tensors in the manifest, and throws unless the parts of each sharded one tile it.
  void list_tensors(manifest& next, const std::vector<std::string>& parts, const file_team& team) const {
    for (const state_item& item : written_) {
      if (!item.sharded && !next.tensors.emplace(item.name, item.whole).second) {
        refuse_entry(item.name, "two tensors have that name; give each entry and each parameter its own");
      }
    }
    std::map<std::string, std::uint64_t> fingerprints;
    for (std::size_t rank = 0; rank < parts.size(); ++rank) {
      for (wire_reader in(parts[rank]); !in.done();) {
        const std::string name(in.get_text());
        const tensor_form form{std::string(in.get_text()), in.get_list<std::uint64_t>()};
        const tensor_shape strides = in.get_list<std::uint64_t>();
        const auto [known, is_new] = next.tensors.emplace(name, form);
        if (is_new && !strides.empty()) next.part_strides[name] = strides;
        const auto layout = next.part_strides.find(name);
        const bool same_layout = layout == next.part_strides.end() ? strides.empty() : layout->second == strides;
        if (!is_new && (fingerprints.count(name) == 0 || known->second.text() != form.text() || !same_layout)) {
          throw error(error_kind::usage,
                      concat("rank ", team.job_rank(rank).value(), " holds \"", name, "\" as a part of ", form.text(),
                             ", which is not how a lower rank added it; add it alike on every rank"));
        }
        fingerprints[name] += in.get<std::uint64_t>();
      }
    }
    for (const auto& sum : fingerprints) {
      if (sum.second != part_layout::range(0, next.tensors[sum.first].size()).fingerprint()) refuse_tiling(sum.first);
    }
  }

  [[noreturn]] static void refuse_tiling(const std::string& name) {
    throw error(error_kind::usage,
                concat("the ranks' parts of \"", name, "\" overlap or leave a gap; each element must ",
                       "belong to exactly one rank, unless all ranks hold the same whole tensor"));
  }

 private:
  std::vector<state_item> written_;
  std::vector<state_item> copies_;
  std::vector<named_view> blobs_;
  std::set<std::string> whole_parts_;
  std::map<std::string, copy_digest> digests_;
};

}  // namespace lockstep::detail
