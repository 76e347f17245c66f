// Reads any part of any tensor from the files of a verified save, whichever way it was cut.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/manifest.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/checkpoint/stored_values.hpp"

namespace lockstep::detail {

/// It has one file open at a time: a job may have almost as many ranks as rank 0 may have descriptors. It reads only
/// the headers that it needs, or N ranks would open N files each.
class saved_state final : public stored_values {
 public:
  /// For one of `ranks` ranks, whose parts most likely lie as far through the files as it does through the ranks.
  saved_state(const manifest& saved, std::string folder, std::size_t rank, std::size_t ranks)
      : saved_(saved), folder_(std::move(folder)), home_(1 + rank * saved.world_size() / ranks) {}

  /// Reads every header, and throws unless the files hold what the manifest lists. The next two need this.
  void check_all() {
    while (index_next()) continue;
    for (const auto& tensor : saved_.tensors) {
      std::uint64_t sum = 0;
      for (const piece& each : pieces_[tensor.first]) sum += each.place.fingerprint();
      if (sum != part_layout::range(0, tensor.second.size()).fingerprint()) refuse(0, tensor.first);
    }
  }

  /// The tensors that were saved with no word on their shape: as parts, or else whole.
  std::set<std::string> flat_tensors(bool as_parts) const {
    std::set<std::string> names;
    const auto is_such = [&](const piece& each) { return each.is_flat && (each.file != 0) == as_parts; };
    for (const auto& tensor : saved_.tensors) {
      const std::vector<piece>& pieces = pieces_.at(tensor.first);
      if (tensor.second.shape.size() == 1 && std::all_of(pieces.begin(), pieces.end(), is_such))
        names.insert(tensor.first);
    }
    return names;
  }

  /// The keys of all ranks' own state.
  std::set<std::string> blob_keys() const {
    std::set<std::string> keys;
    for (const auto& of_file : blobs_) {
      for (const auto& blob : of_file.second) keys.insert(blob.first);
    }
    return keys;
  }

  std::map<std::string, std::string> blobs_of(std::size_t rank, const std::set<std::string>& keys) override {
    std::map<std::string, std::string> found;
    if (keys.empty()) return found;
    index(rank + 1);
    for (const auto& blob : blobs_[rank + 1]) {
      if (keys.count(blob.first) != 0)
        found[blob.first] = open(rank + 1).text(blob.second.offset, blob.second.place.size());
    }
    return found;
  }

  /// Files can be read at any time.
  void announce(const std::vector<wanted_part>& /*parts*/) override {}

  void read(const std::string& name, const part_layout& wanted, std::byte* to, std::size_t first,
            std::size_t count) override {
    const std::size_t width = saved_.tensors.at(name).width();
    const std::vector<piece>& known = pieces_[name];
    for (std::size_t next = 0, copied = 0; copied < count; ++next) {
      while (next == known.size()) {
        if (!index_next()) refuse(0, name);
      }
      copied += copy_overlap(known[next], width, wanted, to, first, count);
    }
  }

  std::string read_whole(const std::string& name) override {
    const tensor_form& form = saved_.tensors.at(name);
    std::string bytes(form.size() * form.width(), '\0');
    read(name, part_layout::range(0, form.size()), reinterpret_cast<std::byte*>(bytes.data()), 0, form.size());
    return bytes;
  }

 private:
  struct piece {
    std::size_t file = 0;
    std::uint64_t offset = 0;  ///< In bytes, from the start of the file.
    part_layout place;
    bool is_flat = false;
  };

  const input_file& open(std::size_t file) {
    if (!open_ || open_index_ != file) open_.emplace(saved_.file_path(folder_, file));
    open_index_ = file;
    return *open_;
  }

  [[noreturn]] void refuse(std::size_t file, const std::string& name) const {
    throw error(error_kind::data, concat("the checkpoint file ", saved_.file_path(folder_, file), " does not hold \"",
                                         name, "\" as checkpoint.json lists it"));
  }

  /// The shared file, and then the ranks' files by their distance from `home_`, round the ends. False after the last.
  bool index_next() {
    if (turns_ >= saved_.files.size()) return false;
    const std::size_t turn = turns_++;
    const std::size_t ranks = saved_.world_size();
    index(turn == 0 ? 0 : 1 + (home_ - 1 + (turn % 2 == 0 ? turn / 2 : ranks - turn / 2)) % ranks);
    return true;
  }

  void index(std::size_t file) {
    if (!blobs_.try_emplace(file).second) return;
    const safetensors_reader reader(saved_.file_path(folder_, file));
    std::uint64_t data_offset = reader.file_size();
    for (const auto& each : reader.entries()) data_offset -= each.second.end - each.second.begin;
    for (const auto& each : reader.entries()) {
      const tensor_form& form = each.second.form;
      piece found{file, data_offset + each.second.begin, part_layout::range(0, form.size()), form.shape.size() <= 1};
      std::string name = each.first;
      if (file != 0) {
        const auto place = reader.metadata().find(name);
        if (place == reader.metadata().end()) {
          if (form.width() == 1 && name.rfind(blob_key(""), 0) == 0) blobs_[file][name] = found;
          continue;
        }
        found.place = parse_place(place->second, file, name);
        name.resize(std::min(name.size(), name.rfind('@')));
      }
      const auto whole = saved_.tensors.find(name);
      if (whole == saved_.tensors.end() || whole->second.type != form.type || form.width() == 0 ||
          !found.place.is_within(form.size(), whole->second.size())) {
        refuse(file, name);
      }
      pieces_[name].push_back(found);
    }
  }

  part_layout parse_place(const std::string& text, std::size_t file, const std::string& name) const {
    const nlohmann::json numbers = parse_within_limits(text, saved_.file_path(folder_, file));
    const auto is_whole = [](const nlohmann::json& number) { return number.is_number_unsigned(); };
    if (!numbers.is_array() || numbers.size() != 4 || !std::all_of(numbers.begin(), numbers.end(), is_whole)) {
      refuse(file, name);
    }
    const auto values = numbers.get<tensor_shape>();
    return {values[0], values[1], values[2], values[3]};
  }

  /// Gives how many elements it has copied.
  std::size_t copy_overlap(const piece& from, std::size_t width, const part_layout& wanted, std::byte* to,
                           std::size_t first, std::size_t count) {
    if (!may_overlap(from.place, wanted)) return 0;
    std::size_t copied = 0;
    const std::uint64_t last = from.place.count_before(wanted.place_of(first + count - 1) + 1);
    for (std::uint64_t begin = from.place.count_before(wanted.place_of(first)); begin < last;) {
      const std::uint64_t end = std::min<std::uint64_t>(last, begin + file_chunk_bytes / width);
      buffer_.resize((end - begin) * width);
      open(from.file).read(buffer_.data(), buffer_.size(), from.offset + begin * width);
      for_each_overlap(from.place, begin, end, wanted,
                       [&](std::uint64_t source, std::uint64_t target, std::uint64_t n) {
                         std::memcpy(to + (target - first) * width, &buffer_[(source - begin) * width], n * width);
                         copied += n;
                       });
      begin = end;
    }
    return copied;
  }

  manifest saved_;
  std::string folder_;
  std::size_t home_;
  std::size_t turns_ = 0;
  std::map<std::string, std::vector<piece>> pieces_;
  std::map<std::size_t, std::map<std::string, piece>> blobs_;  // of each file whose header has been read
  std::optional<input_file> open_;
  std::size_t open_index_ = 0;
  std::vector<std::byte> buffer_;
};

}  // namespace lockstep::detail
