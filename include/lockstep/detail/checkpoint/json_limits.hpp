// JSON from files. One pass over the text refuses what no real file holds, before a parser spends memory on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "lockstep/detail/base/attributes.hpp"
#include "lockstep/detail/checkpoint/file.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

struct json_limits {
  static constexpr std::size_t bytes = 100'000'000;  ///< The safetensors format's own limit for a header.
  static constexpr std::size_t depth = 32;
  static constexpr std::size_t values = 4'000'000;  ///< A tensor takes about eight.
  static constexpr std::size_t value_bytes = 32'000'000;
};

[[noreturn]] LOCKSTEP_DETAIL_COLD inline void refuse_json(const std::string& path, const char* what, std::size_t limit,
                                                          const char* unit) {
  throw error(error_kind::data,
              concat(path, " is too large, or damaged: its JSON ", what, " the limit of ", limit, unit));
}

inline void require_json_size(std::uint64_t bytes, const std::string& path) {
  if (bytes > json_limits::bytes) refuse_json(path, "is longer than", json_limits::bytes, " bytes");
}

/// Throws a data error that names `path` and the limit that `text` is past. It does not check the syntax.
inline void require_json_limits(std::string_view text, const std::string& path) {
  require_json_size(text.size(), path);
  std::size_t depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  const char* const end = text.data() + text.size();
  const char* value_start = text.data();
  for (const char* at = value_start; at < end; ++at) {
    if (static_cast<std::size_t>(at - value_start) > json_limits::value_bytes) {
      refuse_json(path, "has a value that is longer than", json_limits::value_bytes, " bytes");
    }
    const char letter = *at;
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\' && at + 1 < end) ++at;
    } else if (letter == ']' || letter == '}') {
      if (depth > 0) --depth;
    } else if (letter == ',' || letter == '[' || letter == '{') {
      if (letter != ',' && ++depth > json_limits::depth) {
        refuse_json(path, "is nested deeper than", json_limits::depth, " levels");
      }
      if (++values > json_limits::values) refuse_json(path, "holds more than", json_limits::values, " values");
      value_start = at;
    }
  }
}

/// Throws as `require_json_limits` does. Text that is not JSON gives a value that `is_discarded()`, and no object.
inline nlohmann::json parse_within_limits(std::string_view text, const std::string& path) {
  require_json_limits(text, path);
  return nlohmann::json::parse(text.data(), text.data() + text.size(), nullptr, /*allow_exceptions=*/false);
}

/// A whole JSON file's text. One that is too long is refused unread.
inline std::string read_json_text(const input_file& file) {
  require_json_size(file.size(), file.path());
  return file.text(0, file.size());
}

}  // namespace lockstep::detail
