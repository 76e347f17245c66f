// checkpoint.json, which names the files of the last complete save. Replacing it is what completes a save.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/file.hpp"
#include "lockstep/detail/checkpoint/json_limits.hpp"
#include "lockstep/detail/checkpoint/tensor_form.hpp"

namespace lockstep::detail {

/// A file is not as it was written. Only this lets a load fall back to an older save.
class damage : public error {
 public:
  explicit damage(const std::string& text) : error(error_kind::data, text) {}
  damage(const std::string& path, const std::string& why)
      : damage(concat("the checkpoint file ", path, " is damaged: ", why)) {}
};

inline constexpr const char* damage_advice = ". Restore it from a copy, or start again in an empty folder";

inline bool is_missing(const std::string& path) noexcept {
  return ::access(path.c_str(), F_OK) != 0 && errno == ENOENT;
}

/// A file that is missing or gives a read error is damaged. One that may not be opened is not.
template <class Read>
auto read_saved_file(const std::string& path, const Read& read) {
  if (is_missing(path)) throw damage(path, "it is missing");
  const input_file file(path);
  try {
    return read(file);
  } catch (const error& failure) {
    throw damage(failure.what());
  }
}

/// JSON with its format's name, a version and a checksum around it.
struct sealed_json {
  static constexpr int version = 1;
  static constexpr const char* format = "lockstep-checkpoint";
  /// The text must fit in one exchange.
  static constexpr std::size_t largest = 64'000'000;

  static std::string text_of(nlohmann::json content) {
    nlohmann::json whole;
    whole["format"] = format;
    whole["version"] = version;
    whole["crc32"] = checksum_of(content);
    whole["content"] = std::move(content);
    return whole.dump(1) + "\n";
  }

  static void require_size(std::uint64_t bytes, const std::string& path) {
    if (bytes > largest) refuse_json(path, "is longer than", largest, " bytes");
  }

  static std::string read(const std::string& path) {
    return read_saved_file(path, [&](const input_file& file) {
      require_size(file.size(), path);
      return file.text(0, file.size());
    });
  }

  /// Gives what `interpret` makes of the content.
  template <class Interpret>
  static auto parse(const std::string& text, const std::string& path, const Interpret& interpret) {
    nlohmann::json parsed;
    try {
      parsed = parse_within_limits(text, path);
    } catch (const error& failure) {
      throw damage(failure.what());
    }
    try {
      const nlohmann::json& whole = parsed;
      if (whole.at("format").get<std::string>() != format) throw damage(path, "it names another format");
      if (const auto found = whole.at("version").get<std::int64_t>(); found != version) {
        throw error(error_kind::data, concat(path, " has format version ", found, ", and this lockstep reads version ",
                                             version, "; resume with the release that wrote it"));
      }
      const nlohmann::json& content = whole.at("content");
      if (whole.at("crc32").get<std::uint64_t>() != checksum_of(content)) throw damage(path, "its checksum is wrong");
      return interpret(content);
    } catch (const nlohmann::json::exception&) {
      throw damage(path, "it is not the JSON of a checkpoint");
    }
  }

 private:
  static std::uint32_t checksum_of(const nlohmann::json& content) {
    const std::string compact = content.dump();
    return extend_crc32(0, compact.data(), compact.size());
  }
};

/// The name in a rank's file of what `add_rank_state` added.
inline std::string blob_key(const std::string& name) { return "blob:" + name; }

/// By the names of tensors that are not row-major.
using strides_by_name = std::map<std::string, tensor_shape>;

struct manifest {
  static constexpr const char* own_name = "checkpoint.json";
  static constexpr const char* layouts_name = "layouts.json";

  std::uint64_t save = 0;          ///< The files are in the folder save-N. 0: the first save is not complete.
  std::vector<file_digest> files;  ///< The shared file, then one for each rank.
  std::map<std::string, tensor_form> tensors;  ///< Whole tensors, sharded or not.
  strides_by_name part_strides;                ///< The layout in which a tensor's parts count.
  std::set<std::string> non_finite;
  std::vector<std::uint64_t> older;  ///< The saves that are kept beside this one, newest first.

  std::size_t world_size() const noexcept { return files.empty() ? 0 : files.size() - 1; }

  static std::string path_in(const std::string& folder) { return concat(folder, "/", own_name); }
  static std::string file_name(std::size_t file) {
    return file == 0 ? "shared.safetensors" : concat("rank-", file - 1, ".safetensors");
  }
  static std::string save_folder(const std::string& folder, std::uint64_t save) {
    return concat(folder, "/save-", save);
  }
  std::string file_path(const std::string& folder, std::size_t file) const {
    return concat(save_folder(folder, save), "/", file_name(file));
  }
  std::string layouts_path(const std::string& folder) const {
    return concat(save_folder(folder, save), "/", layouts_name);
  }

  /// Keys that would be empty are left out.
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
    for (const auto& each : part_strides) content["tensors"][each.first]["part_strides"] = each.second;
    for (const std::string& name : non_finite) content["tensors"][name]["finite"] = false;
    if (!older.empty()) content["older"] = older;
    return sealed_json::text_of(std::move(content));
  }

  static manifest parse(const std::string& text, const std::string& path) {
    return sealed_json::parse(text, path, [&](const nlohmann::json& content) {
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
        if (item->contains("part_strides"))
          result.part_strides[item.key()] = item->at("part_strides").get<tensor_shape>();
        if (item->contains("finite") && !item->at("finite").get<bool>()) result.non_finite.insert(item.key());
      }
      if (content.contains("older")) result.older = content.at("older").get<tensor_shape>();
      return result;
    });
  }

  static manifest read(const std::string& path) { return parse(sealed_json::read(path), path); }

  /// How the whole tensors lay in memory. A save has the file only if some were not row-major.
  strides_by_name read_layouts(const std::string& folder) const {
    const std::string path = layouts_path(folder);
    if (is_missing(path)) return {};
    return sealed_json::parse(sealed_json::read(path), path,
                              [](const nlohmann::json& content) { return content.get<strides_by_name>(); });
  }

  /// Checks a file's length, and with `reads_all` its checksum.
  void verify(const std::string& folder, std::size_t file, bool reads_all) const {
    read_saved_file(file_path(folder, file), [&](const input_file& stored) {
      if (stored.size() != files[file].bytes) {
        throw damage(stored.path(), concat("it has ", counted(stored.size(), "byte"), " of ", files[file].bytes));
      }
      if (reads_all && stored.digest().crc != files[file].crc) throw damage(stored.path(), "its checksum is wrong");
    });
  }
};

}  // namespace lockstep::detail
