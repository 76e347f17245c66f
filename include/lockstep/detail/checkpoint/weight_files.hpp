// A model's weights as people have them: one safetensors file, several with an index, or the folder of either.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "lockstep/checkpoint/stored_tensor.hpp"
#include "lockstep/detail/checkpoint/json_limits.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"

namespace lockstep::detail {

/// The index or the one weight file in a folder. Hugging Face's usual names go first.
LOCKSTEP_DETAIL_COLD inline std::string weights_in_folder(const std::string& folder) {
  const auto refuse = [&](const std::string& why) {
    throw error(error_kind::data, concat("cannot read weights from the folder ", folder, ": ", why));
  };
  std::vector<std::string> usual;
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  const char* advice = "";
  std::error_code failure;
  for (std::filesystem::directory_iterator each(folder, failure), end; !failure && each != end;
       each.increment(failure)) {
    const std::string name = each->path().filename().string();
    const auto ends_with = [&](std::string_view ending) {
      return name.size() > ending.size() && name.compare(name.size() - ending.size(), ending.size(), ending) == 0;
    };
    if (name.front() == '.') continue;  // such as the ._ files of macOS
    if (name == "model.safetensors" || name == "model.safetensors.index.json") usual.push_back(name);
    if (ends_with(".safetensors.index.json")) indexes.push_back(name);
    if (ends_with(".safetensors")) files.push_back(name);
    if (name == "checkpoint.json") advice = "; it is a checkpoint, which lockstep::checkpoint loads";
    if (name.rfind("pytorch_model", 0) == 0) advice = "; convert its PyTorch files with safetensors.torch.save_file";
  }
  if (failure) refuse(failure.message());
  std::vector<std::string>& found = !usual.empty() ? usual : !indexes.empty() ? indexes : files;
  if (found.empty()) refuse(concat("it has no .safetensors file", advice));
  std::sort(found.begin(), found.end());
  if (&found == &files && found.front().find("-of-0") != std::string::npos) {
    refuse(concat("it has the part ", found.front(), ", but no model.safetensors.index.json; fetch that too"));
  }
  if (found.size() > 1) refuse(concat("it has both ", found[0], " and ", found[1], "; name the one to read"));
  return concat(folder, folder.back() == '/' ? "" : "/", found.front());
}

/// Holds one file open at a time, since a model may have more parts than a process may have descriptors.
class weight_files {
 public:
  LOCKSTEP_DETAIL_COLD explicit weight_files(const std::string& path)
      : path_(is_folder(path) ? weights_in_folder(path) : path) {
    const input_file file(path_);
    // A safetensors file begins with a length, whose upper bytes are zero.
    const std::string start = file.text(0, std::min<std::uint64_t>(file.size(), 64));
    const std::size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
    if (start.size() > 8 && start.find('\0') == std::string::npos && first < start.size() && start[first] == '{') {
      read_index(file);
    } else {
      open_.emplace(path_);
    }
  }

  /// The index, or the only file.
  const std::string& path() const noexcept { return path_; }

  /// Appends every tensor, sorted by name, and the metadata of the index and of every part.
  LOCKSTEP_DETAIL_COLD void list(std::vector<stored_tensor>& tensors, file_metadata& metadata) {
    std::map<std::string, std::vector<std::string>> names_in_part;
    for (const auto& each : part_of_) names_in_part[each.second].push_back(each.first);
    std::map<std::string, tensor_form> forms;
    metadata = index_metadata_;
    for (const auto& part : names_in_part) {
      for (const std::string& name : part.second) forms[name] = open(name).entries().at(name).form;
      const file_metadata& own = open(part.second.front()).metadata();
      metadata.insert(own.begin(), own.end());
    }
    if (!is_split_ && open_) {
      for (const auto& each : open_->entries()) forms[each.first] = each.second.form;
      metadata = open_->metadata();
    }
    for (const auto& each : forms) tensors.push_back({each.first, each.second.type, each.second.shape});
  }

  /// The path of the file that should hold a tensor. Throws if the index has none.
  const std::string& part_of(const std::string& name) const {
    if (!is_split_) return path_;
    const auto found = part_of_.find(name);
    if (found == part_of_.end()) refuse_missing(path_, name, part_of_);
    return found->second;
  }

  /// The file that holds a tensor, valid until the next call. Throws if there is none.
  LOCKSTEP_DETAIL_COLD const safetensors_reader& open(const std::string& name) {
    const std::string& part = part_of(name);
    const safetensors_reader& reader = open_ && open_->path() == part ? *open_ : open_part(part, name);
    if (reader.entries().count(name) != 0) return reader;
    if (!is_split_) refuse_missing(path_, name, reader.entries());
    refuse_index("it places \"", name, "\" in ", part, ", which lacks it; fetch all the files of one revision again");
  }

 private:
  template <class... Pieces>
  [[noreturn]] void refuse_index(const Pieces&... pieces) const {
    throw error(error_kind::data, concat("cannot read weights through the index ", path_, ": ", pieces...));
  }

  /// By the name alone: Hugging Face's cache is made of symbolic links that lead out of the model's folder.
  static bool stays_in_folder(const std::string& part) {
    return !part.empty() && part.front() != '/' && part.find('\0') == std::string::npos &&
           ("/" + part + "/").find("/../") == std::string::npos;
  }

  LOCKSTEP_DETAIL_COLD void read_index(const input_file& file) {
    is_split_ = true;
    const nlohmann::json index = parse_within_limits(read_json_text(file), path_);
    if (!index.is_object()) refuse_index("its JSON is damaged or cut short; fetch it again");
    const auto map = index.find("weight_map");
    if (map == index.end() || !map->is_object()) {
      throw error(error_kind::data, concat(path_, " is JSON with no \"weight_map\", and so holds no weights; name a ",
                                           ".safetensors file, its .safetensors.index.json, or their folder"));
    }
    const std::string folder = path_.substr(0, path_.rfind('/') + 1);
    for (auto item = map->begin(); item != map->end(); ++item) {
      if (!item->is_string() || !stays_in_folder(item->get<std::string>())) {
        refuse_index("it does not place \"", item.key(), "\" in a file inside its own folder");
      }
      part_of_.emplace(item.key(), folder + item->get<std::string>());
    }
    const auto metadata = index.find("metadata");
    if (metadata == index.end() || !metadata->is_object()) return;
    for (auto item = metadata->begin(); item != metadata->end(); ++item) {
      index_metadata_[item.key()] = item->is_string() ? item->get<std::string>() : item->dump();
    }
  }

  LOCKSTEP_DETAIL_COLD const safetensors_reader& open_part(const std::string& part, const std::string& name) {
    if (::access(part.c_str(), F_OK) != 0 && errno == ENOENT) {
      refuse_index("its part ", part, ", which holds \"", name, "\", is missing; fetch it");
    }
    const safetensors_reader& reader = open_.emplace(part);
    for (const auto& each : reader.entries()) {
      const auto listed = part_of_.find(each.first);
      if (listed == part_of_.end() || listed->second == part) continue;
      refuse_index("it places \"", each.first, "\" in ", listed->second, ", but ", part,
                   " holds that; fetch all the files of one revision again");
    }
    return reader;
  }

  std::string path_;
  bool is_split_ = false;
  std::map<std::string, std::string> part_of_;
  file_metadata index_metadata_;
  std::optional<safetensors_reader> open_;
};

}  // namespace lockstep::detail
