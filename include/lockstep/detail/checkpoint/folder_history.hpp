// What a checkpoint object remembers from one save or load to the next.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/save_folders.hpp"
#include "lockstep/detail/control/monitor.hpp"

namespace lockstep::detail {

/// `"a", "b" and 5 more`.
inline std::string quote_names(const std::set<std::string>& names) {
  constexpr std::size_t shown = 8;
  std::string text;
  std::size_t count = 0;
  for (auto name = names.begin(); name != names.end() && count < shown; ++name) {
    text += concat(count++ == 0 ? "\"" : ", \"", *name, "\"");
  }
  return names.size() > shown ? concat(text, " and ", names.size() - shown, " more") : text;
}

/// While a save goes on in the background, only its thread changes this.
struct folder_history {
  std::string folder;
  std::size_t keep = 1;
  bool require_finite = false;
  succession place;

  /// The newest save in rank 0's folder at the last load, or 0 for none. It is dropped once a save has looked at it.
  std::optional<std::uint64_t> newest_at_load;
  std::uint64_t highest_save = 0;  ///< New saves are numbered above it.
  std::uint64_t sound_save = 0;    ///< The newest in rank 0's folder that was loaded or written here, and is finite.
  std::uint64_t loaded_save = 0;
  bool loaded_from_own_folder = false;
  std::set<std::string> loaded_names;  ///< All that the loaded save holds, until it is saved over.
  save_marks marks;
  /// Why this rank cannot write in rank 0's folder, or an empty text. Nothing until that has been tried.
  std::optional<std::string> obstacle;
  std::set<std::uint64_t> cut_off;  ///< The other ranks that have one. Only rank 0 knows of more than itself.

  /// Those of `names` that have not yet been warned of under this topic.
  std::set<std::string> first_time(const char* topic, const std::set<std::string>& names) {
    std::set<std::string> fresh;
    for (const std::string& name : names) {
      if (warned.insert(concat(topic, ":", name)).second) fresh.insert(name);
    }
    return fresh;
  }

  void warn_once(const monitor& out, const char* topic, const std::set<std::string>& names, const std::string& before,
                 const std::string& after) {
    const std::set<std::string> fresh = first_time(topic, names);
    if (!fresh.empty()) out.warn(concat("warning: ", before, quote_names(fresh), after));
  }

  std::set<std::string> warned;
};

}  // namespace lockstep::detail
