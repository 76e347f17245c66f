// Writes one rank's share of a checkpoint, and reads what a rank needs from all of them.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/manifest.hpp"
#include "lockstep/detail/checkpoint/part_layout.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

inline std::string blob_key(const std::string& name) { return "blob:" + name; }

/// Writes this rank's files. Returns, as JSON, what rank 0 needs for the manifest.
inline std::string write_rank_state(const rank_state& state, const manifest& next, const std::string& folder,
                                    std::size_t rank, const gpu_copies& gpu) {
  std::vector<named_view> shared;
  std::vector<named_view> own;
  file_metadata places;
  nlohmann::json report;
  report["parts"] = nlohmann::json::array();
  for (const state_item& item : state.items) {
    if (!item.sharded) {
      shared.emplace_back(item.name, item.view);
      continue;
    }
    const part_layout& place = item.place;
    report["parts"].push_back(
        nlohmann::json::array({item.name, item.whole.type, item.whole.shape, place.fingerprint()}));
    if (place.size() == 0) continue;
    own.emplace_back(concat(item.name, "@", place.first), item.view);
    places[own.back().name] = nlohmann::json(tensor_shape{place.first, place.length, place.stride, place.runs}).dump();
  }
  for (const auto& blob : state.blobs)
    own.emplace_back(blob_key(blob.first), host_view(blob.second->data(), blob.second->size()));
  const auto write = [&](std::size_t file, const std::vector<named_view>& tensors, const file_metadata& metadata) {
    const file_digest digest = write_safetensors(next.file_path(folder, file), tensors, metadata, gpu);
    report["files"].push_back(tensor_shape{digest.bytes, digest.crc});
  };
  if (rank == 0) write(0, shared, {});
  write(rank + 1, own, places);
  return report.dump();
}

/// Fills in the manifest from every rank's report. Throws unless the parts of each sharded tensor tile it.
inline void complete_manifest(manifest& next, const rank_state& state, const std::vector<std::string>& reports,
                              const group& members) {
  for (const state_item& item : state.items) {
    if (!item.sharded) next.tensors[item.name] = item.whole;
  }
  std::map<std::string, std::uint64_t> fingerprints;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const nlohmann::json report = nlohmann::json::parse(reports[rank]);
    for (const nlohmann::json& file : report["files"]) {
      next.files.push_back({file[0].get<std::uint64_t>(), file[1].get<std::uint32_t>()});
    }
    for (const nlohmann::json& part : report["parts"]) {
      const auto name = part[0].get<std::string>();
      const tensor_form form{part[1].get<std::string>(), part[2].get<tensor_shape>()};
      const auto [known, is_new] = next.tensors.emplace(name, form);
      if (!is_new && (fingerprints.count(name) == 0 || known->second.text() != form.text())) {
        throw error(error_kind::usage, concat("rank ", members.job_rank(static_cast<int>(rank)).value(), " holds \"",
                                              name, "\" as a part of ", form.text(),
                                              ", which is not how a lower rank added it; add it alike on every rank"));
      }
      fingerprints[name] += part[3].get<std::uint64_t>();
    }
  }
  for (const auto& sum : fingerprints) {
    if (sum.second != part_layout::range(0, next.tensors[sum.first].size()).fingerprint()) {
      throw error(error_kind::usage, concat("the ranks' parts of \"", sum.first, "\" overlap or leave a gap; ",
                                            "each element must belong to exactly one rank"));
    }
  }
}

/// The tensors of a verified save, whichever way they were cut.
class saved_state {
 public:
  saved_state(const manifest& saved, const std::string& folder) : saved_(saved), folder_(folder) {
    for (std::size_t file = 0; file < saved.files.size(); ++file) index(file);
  }

  /// Throws unless everything that the rank asks for is here.
  void require(const rank_state& state, std::size_t rank, const gpu_copies& gpu) const {
    for (const state_item& item : state.items) {
      require_reachable(item.name, item.view, gpu, /*written=*/true);
      const auto found = saved_.tensors.find(item.name);
      if (found == saved_.tensors.end()) refuse_missing("the checkpoint " + folder_, item.name, saved_.tensors);
      if (!item.whole.accepts(found->second) && !found->second.accepts(item.whole)) {
        refuse_form("the checkpoint " + folder_, item.name, found->second, item.whole);
      }
    }
    if (state.blobs.empty() || rank >= saved_.world_size()) return;
    const safetensors_reader own(saved_.file_path(folder_, rank + 1));
    for (const auto& blob : state.blobs) {
      if (own.entries().count(blob_key(blob.first)) != 0) continue;
      throw error(error_kind::data, concat("the checkpoint ", folder_, " has no per-rank state \"", blob.first, "\""));
    }
  }

  void restore(const rank_state& state, std::size_t rank, const gpu_copies& gpu) {
    for (const state_item& item : state.items) {
      fill_tensor(item.view, gpu, [&](std::byte* to, std::size_t first, std::size_t count) {
        for (const piece& from : pieces_[item.name]) copy_overlap(from, item.place, to, first, count);
      });
    }
    if (rank >= saved_.world_size()) return;
    for (const auto& blob : state.blobs) {
      const safetensors_reader::entry& stored = open(rank + 1).entries().at(blob_key(blob.first));
      blob.second->resize(stored.form.size());
      open(rank + 1).read(stored, blob.second->data(), 0, blob.second->size());
    }
  }

 private:
  struct piece {
    std::size_t file;
    safetensors_reader::entry stored;
    part_layout place;
  };

  /// Keeps a few files open: a job may have more ranks than a process may have descriptors.
  const safetensors_reader& open(std::size_t file) {
    if (open_.size() >= 64 && open_.count(file) == 0) open_.clear();
    return open_.try_emplace(file, saved_.file_path(folder_, file)).first->second;
  }

  void index(std::size_t file) {
    const safetensors_reader& reader = open(file);
    if (file == 0) {
      for (const auto& each : reader.entries()) {
        pieces_[each.first].push_back({file, each.second, part_layout::range(0, each.second.form.size())});
      }
      return;
    }
    for (const auto& each : reader.metadata()) {
      const auto numbers = nlohmann::json::parse(each.second).get<tensor_shape>();
      const part_layout place{numbers.at(0), numbers.at(1), numbers.at(2), numbers.at(3)};
      pieces_[each.first.substr(0, each.first.rfind('@'))].push_back({file, reader.entries().at(each.first), place});
    }
  }

  /// Copies what `from` holds of elements [first, first + count) of the part `wanted` into `to`.
  void copy_overlap(const piece& from, const part_layout& wanted, std::byte* to, std::size_t first, std::size_t count) {
    if (!may_overlap(from.place, wanted)) return;
    const std::size_t width = from.stored.form.width();
    const std::uint64_t last = from.place.count_before(wanted.place_of(first + count - 1) + 1);
    for (std::uint64_t begin = from.place.count_before(wanted.place_of(first)); begin < last;) {
      const std::uint64_t end = std::min<std::uint64_t>(last, begin + file_chunk_bytes / width);
      buffer_.resize((end - begin) * width);
      open(from.file).read(from.stored, buffer_.data(), begin, end - begin);
      for_each_overlap(from.place, begin, end, wanted,
                       [&](std::uint64_t source, std::uint64_t target, std::uint64_t n) {
                         std::memcpy(to + (target - first) * width, &buffer_[(source - begin) * width], n * width);
                       });
      begin = end;
    }
  }

  manifest saved_;
  std::string folder_;
  std::map<std::string, std::vector<piece>> pieces_;
  std::map<std::size_t, safetensors_reader> open_;
  std::vector<std::byte> buffer_;
};

}  // namespace lockstep::detail
