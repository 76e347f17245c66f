// Builds messages.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

namespace embedding {

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

/// "1 line", "2 lines".
inline std::string counted(std::uint64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace embedding
