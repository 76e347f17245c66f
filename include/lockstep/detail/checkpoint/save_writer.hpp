// Writes the files of one save and then its manifest, on the caller's thread or in the background.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/checkpoint/save_plan.hpp"

namespace lockstep::detail {

class save_writer {
 public:
  save_writer(const file_team& team, const save_plan& plan, folder_history& history)
      : team_(team), plan_(plan), history_(history), folder_(history.folder) {}

  /// Collective. If it fails anywhere, all throw.
  void run() {
    const std::uint64_t bytes = team_.sum_on_first(plan_.bytes(false) + plan_.bytes(true));
    next_.save = std::stoull(team_.ask_first([&] {
      make_room(bytes + (team_.size() + 4) * room_for_each_file);
      return std::to_string(begin_save(folder_, history_.highest_save, history_.place));
    }));
    try {
      team_.all_do([&] { write_files(); });
      const std::string first = team_.ask_first([&] { return encode_digests(); });
      const std::vector<std::string> parts = plan_.gather_parts(team_);
      const std::vector<std::string> reports = team_.gather(report(plan_.differences(decode_digests(first))));
      team_.ask_first([&] {
        plan_.list_tensors(next_, parts, team_);
        read_reports(reports);
        publish();
        return std::string();
      });
    } catch (const error&) {
      // Once the manifest may have been replaced, its files must stay. After a loss, they are the next job's to remove.
      const bool may_have_successor = history_.place.job != 0 && out().failed();
      if (team_.rank() == 0 && !is_publishing_ && !may_have_successor) remove_save(folder_, next_.save);
      throw;
    }
    history_.loaded_names.clear();
    history_.newest_at_load.reset();
  }

 private:
  /// For its header and its last block.
  static constexpr std::uint64_t room_for_each_file = 8192;

  const monitor& out() const noexcept { return team_.members().monitor(); }
  /// Such a rank has nothing of its own, and rank 0 writes its empty file.
  bool is_cut_off(std::size_t rank) const { return history_.cut_off.count(rank) != 0; }

  /// A new save is worth more than those that are older than one which is known to be sound, or that a load passed
  /// over for it.
  void make_room(std::uint64_t bytes) {
    if (free_bytes_in(folder_) >= bytes) return;
    const kept_saves kept(folder_);
    remove_leftovers(folder_, kept, history_.place);
    const std::vector<std::uint64_t>& saves = kept.numbers();
    if (std::count(saves.begin(), saves.end(), history_.sound_save) == 0) return;
    for (auto save = saves.rbegin(); save != saves.rend() && free_bytes_in(folder_) < bytes; ++save) {
      if (*save == history_.sound_save || (*save > history_.sound_save && history_.marks.unusable.count(*save) == 0))
        continue;
      remove_save(folder_, *save);
      history_.warn_once(out(), "room", {folder_}, "the disk of the checkpoint ",
                         " is nearly full, so older saves are removed before the next is written, not after");
    }
  }

  void write_files() {
    std::vector<named_view> shared;
    std::vector<named_view> own = plan_.blobs();
    file_metadata places;
    strides_by_name layouts;
    for (const state_item& item : plan_.written()) {
      const tensor_scan scan = scan_tensor(item.view, team_.gpu());
      if (!scan.is_finite) next_.non_finite.insert(item.name);
      if (team_.rank() == 0 && plan_.may_have_copies(item)) digests_[item.name].add(item, scan);
      if (!item.sharded) {
        shared.emplace_back(item.name, item.view);
        if (!strides_of(item.view).empty()) layouts[item.name] = strides_of(item.view);
      } else if (const part_layout& place = item.place; place.size() != 0) {
        own.emplace_back(concat(item.name, "@", place.first), item.view);
        places[own.back().name] =
            nlohmann::json(tensor_shape{place.first, place.length, place.stride, place.runs}).dump();
      }
    }
    const auto write = [&](std::size_t file, const std::vector<named_view>& tensors, const file_metadata& metadata) {
      return write_safetensors(next_.file_path(folder_, file), tensors, metadata, team_.gpu(), last_check_);
    };
    if (!is_cut_off(team_.rank())) own_file_ = write(team_.rank() + 1, own, places);
    if (team_.rank() != 0) return;
    next_.files.resize(team_.size() + 1);
    next_.files[0] = write(0, shared, {});
    for (std::size_t rank = 0; rank < team_.size(); ++rank) {
      if (is_cut_off(rank)) next_.files[rank + 1] = write(rank + 1, {}, {});
    }
    if (!layouts.empty()) replace_file(next_.layouts_path(folder_), sealed_json::text_of(layouts), last_check_);
  }

  std::string encode_digests() const {
    wire_writer bytes;
    for (const auto& each : digests_) bytes.put_text(each.first).put(each.second);
    return bytes.bytes();
  }

  static std::map<std::string, copy_digest> decode_digests(const std::string& bytes) {
    std::map<std::string, copy_digest> digests;
    for (wire_reader in(bytes); !in.done();) {
      const std::string name(in.get_text());
      digests[name] = in.get<copy_digest>();
    }
    return digests;
  }

  std::string report(const std::set<std::string>& differences) const {
    wire_writer bytes;
    bytes.put(own_file_.bytes).put(own_file_.crc).put_text(encode_names(next_.non_finite));
    std::set<std::string> blob_keys;
    for (const named_view& blob : plan_.blobs()) blob_keys.insert(blob.name);
    return bytes.put_text(encode_names(blob_keys)).put_text(encode_names(differences)).bytes();
  }

  void read_reports(const std::vector<std::string>& reports) {
    std::set<std::string> differing;
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      wire_reader in(reports[rank]);
      const file_digest file{in.get<std::uint64_t>(), in.get<std::uint32_t>()};
      if (!is_cut_off(rank)) next_.files[rank + 1] = file;
      next_.non_finite.merge(decode_names(in.get_text()));
      blob_keys_.merge(decode_names(in.get_text()));
      std::set<std::string> own = decode_names(in.get_text());
      if (!own.empty()) ranks.push_back(team_.job_rank(rank).value());
      differing.merge(own);
    }
    if (differing.empty()) return;
    bool may_be_padding = false;
    for (const state_item& item : plan_.written()) {
      if (differing.count(item.name) == 0) continue;
      if (item.sharded) save_plan::refuse_tiling(item.name);
      may_be_padding = may_be_padding || item.may_have_padding;
    }
    const int first = team_.job_rank(0).value();
    history_.warn_once(out(), "differs", differing,
                       concat("the checkpoint ", folder_, " saves only rank ", first, "'s "),
                       concat(", which ", name_ranks(ranks), " added with other contents",
                              may_be_padding ? " (or a struct's padding differs)" : "",
                              "; add state that differs between ranks with add_optimizer_state, add_part, add_rows or "
                              "add_rank_state, and with shard_optimizer call gather_weights before saving"));
  }

  void publish() {
    const kept_saves kept(folder_);
    if (history_.require_finite && !next_.non_finite.empty()) {
      throw error(error_kind::data,
                  concat("nothing was saved to the checkpoint ", folder_, ", since NaN or infinity is in ",
                         quote_names(next_.non_finite), ": training has diverged",
                         kept.numbers().empty() ? "" : ". The last checkpoint stays"));
    }
    warn_of_dropped_entries(kept);
    const retention chosen = choose_older(kept, next_, history_.keep, history_.marks);
    for (const manifest& old : chosen.older) {
      next_.older.push_back(old.save);
      // The folder's own manifest is about to be replaced, and a copy from the time of the save may have been damaged.
      if (old.save == kept.newest() && !has_sound_copy(kept, old))
        replace_file(kept.own_manifest(old.save), old.text(), last_check_);
    }
    const std::string path = manifest::path_in(folder_);
    const std::string text = next_.text();
    sealed_json::require_size(text.size(), path);
    require_json_limits(text, path);
    if (history_.keep > 1) replace_file(kept.own_manifest(next_.save), text, last_check_);
    replace_file(path, text, [&] {
      last_check_();
      is_publishing_ = true;
    });
    if (next_.non_finite.empty()) history_.sound_save = next_.save;
    std::vector<std::uint64_t> staying = next_.older;
    staying.push_back(next_.save);
    remove_saves_but(folder_, staying, history_.place);
    history_.warn_once(
        out(), "non-finite", next_.non_finite, concat("the checkpoint ", folder_, " now holds NaN or infinity in "),
        chosen.more_finite == 0 ? "" : concat("; save-", chosen.more_finite, ", from before that, stays beside it"));
  }

  /// The newest save may be that of another object of this job, which has other entries.
  void warn_of_dropped_entries(const kept_saves& kept) {
    std::set<std::string> before = history_.loaded_names;
    for (const auto& tensor : kept.newest_tensors()) {
      if (tensor.second.size() != 0 && history_.marks.held.count(kept.newest()) == 0) before.insert(tensor.first);
    }
    std::set<std::string> dropped;
    for (const std::string& name : before) {
      if (next_.tensors.count(name) == 0 && blob_keys_.count(name) == 0) dropped.insert(name);
    }
    history_.warn_once(
        out(), "dropped", dropped, concat("the checkpoint ", folder_, " held "),
        ", which this program has not added here, so its saves go on without; a folder holds one set of entries");
  }

  static bool has_sound_copy(const kept_saves& kept, const manifest& old) {
    try {
      return sealed_json::read(kept.own_manifest(old.save)) == old.text();
    } catch (const damage&) {
      return false;
    }
  }

  const file_team& team_;
  const save_plan& plan_;
  folder_history& history_;
  const std::string& folder_;
  manifest next_;
  file_digest own_file_;
  std::map<std::string, copy_digest> digests_;
  std::set<std::string> blob_keys_;
  /// A successor removes the files that are about to be renamed.
  const std::function<void()> last_check_ = [place = history_.place, folder = folder_] {
    place.require_no_successor(folder);
  };
  bool is_publishing_ = false;
};

}  // namespace lockstep::detail
