// checkpoint.json, which names the files of the last complete save. Replacing it is what commits a save.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <vector>

#include "lockstep/detail/checkpoint/file.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/checkpoint/state.hpp"

namespace lockstep::detail {

struct manifest {
  static constexpr int format_version = 1;
  static constexpr const char* format_name = "lockstep-checkpoint";

  std::uint64_t save = 0;          ///< The files are in the folder save-N. 0: the first save is not complete.
  std::vector<file_digest> files;  ///< The shared file, then one for each rank.
  std::map<std::string, tensor_form> tensors;  ///< Whole tensors, sharded or not.

  std::size_t world_size() const noexcept { return files.empty() ? 0 : files.size() - 1; }

  static std::string path_in(const std::string& folder) { return folder + "/checkpoint.json"; }
  static std::string file_name(std::size_t file) {
    return file == 0 ? "shared.safetensors" : concat("rank-", file - 1, ".safetensors");
  }
  std::string save_folder(const std::string& folder) const { return concat(folder, "/save-", save); }
  std::string file_path(const std::string& folder, std::size_t file) const {
    return concat(save_folder(folder), "/", file_name(file));
  }

  std::string text() const {
    nlohmann::json content;
    content["save"] = save;
    content["world_size"] = world_size();
    content["tensors"] = nlohmann::json::object();
    for (std::size_t file = 0; file < files.size(); ++file) {
      content["files"][file_name(file)]["bytes"] = files[file].bytes;
      content["files"][file_name(file)]["crc32"] = files[file].crc;
    }
    for (const auto& tensor : tensors) {
      content["tensors"][tensor.first]["dtype"] = tensor.second.type;
      content["tensors"][tensor.first]["shape"] = tensor.second.shape;
    }
    nlohmann::json whole;
    whole["format"] = format_name;
    whole["version"] = format_version;
    whole["crc32"] = checksum_of(content);
    whole["content"] = std::move(content);
    return whole.dump(1) + "\n";
  }

  static manifest parse(const std::string& text, const std::string& path) {
    try {
      const nlohmann::json whole = nlohmann::json::parse(text);
      if (whole.at("format").get<std::string>() != format_name) refuse_damaged(path, "it names another format");
      if (const auto version = whole.at("version").get<std::int64_t>(); version != format_version) {
        throw error(error_kind::data,
                    concat(path, " has format version ", version, ", and this lockstep reads version ", format_version,
                           "; resume with the release that wrote it"));
      }
      const nlohmann::json& content = whole.at("content");
      if (whole.at("crc32").get<std::uint64_t>() != checksum_of(content)) refuse_damaged(path, "its checksum is wrong");
      manifest result;
      result.save = content.at("save").get<std::uint64_t>();
      if (result.save == 0) return result;
      for (std::size_t file = 0; file <= content.at("world_size").get<std::size_t>(); ++file) {
        const nlohmann::json& item = content.at("files").at(file_name(file));
        result.files.push_back({item.at("bytes").get<std::uint64_t>(), item.at("crc32").get<std::uint32_t>()});
      }
      const nlohmann::json& listed = content.at("tensors");
      for (auto item = listed.begin(); item != listed.end(); ++item) {
        result.tensors[item.key()] = {item->at("dtype").get<std::string>(), item->at("shape").get<tensor_shape>()};
      }
      return result;
    } catch (const nlohmann::json::exception&) {
      refuse_damaged(path, "it is not the JSON of a checkpoint");
    }
  }

  [[noreturn]] static void refuse_damaged(const std::string& path, const std::string& why) {
    throw error(error_kind::data, concat("the checkpoint file ", path, " is damaged: ", why,
                                         ". Restore it from a copy, or start again in an empty folder"));
  }

  void verify(const std::string& folder, std::size_t file) const {
    const input_file stored(file_path(folder, file));
    if (stored.size() != files[file].bytes) {
      refuse_damaged(stored.path(), concat("it has ", counted(stored.size(), "byte"), " of ", files[file].bytes));
    }
    if (stored.digest().crc != files[file].crc) refuse_damaged(stored.path(), "its checksum is wrong");
  }

 private:
  static std::uint32_t checksum_of(const nlohmann::json& content) {
    const std::string compact = content.dump();
    return extend_crc32(0, compact.data(), compact.size());
  }
};

inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code failure;
  for (std::filesystem::directory_iterator each(folder, failure), end; !failure && each != end;
       each.increment(failure)) {
    paths.push_back(each->path());
  }
  return paths;
}

/// The N of each save-N in a folder, complete or not.
inline std::vector<std::uint64_t> saves_in(const std::string& folder) {
  std::vector<std::uint64_t> saves;
  for (const std::filesystem::path& path : entries_of(folder)) {
    const std::string name = path.filename().string();
    if (name.rfind("save-", 0) != 0 || name.size() == 5 || name.size() > 20) continue;
    if (name.find_first_not_of("0123456789", 5) == std::string::npos) saves.push_back(std::stoull(name.substr(5)));
  }
  return saves;
}

/// A manifest precedes a folder's first save, so saves without one are damage, and not to be overwritten.
inline bool has_manifest(const std::string& folder) {
  if (folder.empty()) throw error(error_kind::usage, "a checkpoint needs the name of a folder");
  const std::string path = manifest::path_in(folder);
  if (::access(path.c_str(), F_OK) == 0 || errno != ENOENT) return true;
  if (!saves_in(folder).empty()) manifest::refuse_damaged(path, "it is missing, though the folder holds a save");
  return false;
}

/// Prepares the folder of a new save, and returns its number.
inline std::uint64_t begin_save(const std::string& folder) {
  manifest next;
  if (!has_manifest(folder)) {
    make_folder(folder);
    replace_file(manifest::path_in(folder), next.text());
  }
  for (const std::uint64_t old : saves_in(folder)) next.save = std::max(next.save, old);
  ++next.save;
  make_folder(next.save_folder(folder));
  return next.save;
}

/// Removes only what a save writes, so a file that someone else put there stays, with its folder.
inline void remove_save(const std::string& folder, std::uint64_t save) {
  const std::string save_folder = concat(folder, "/save-", save);
  for (const std::filesystem::path& path : entries_of(save_folder)) {
    const std::string name = path.filename().string();
    const bool of_a_rank = name.rfind("rank-", 0) == 0 && path.extension() == ".safetensors";
    if (of_a_rank || name == manifest::file_name(0) || name.rfind(".partial-", 0) == 0) ::unlink(path.c_str());
  }
  ::rmdir(save_folder.c_str());
}

}  // namespace lockstep::detail
