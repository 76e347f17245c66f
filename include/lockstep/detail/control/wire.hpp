// The encoding of control messages: plain values in native byte order, and texts with a length before them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "lockstep/error.hpp"

namespace lockstep::detail {

class wire_writer {
 public:
  template <class Plain>
  wire_writer& put(const Plain& value) {
    static_assert(std::has_unique_object_representations_v<Plain>, "padding would travel uninitialised");
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  wire_writer& put_text(std::string_view text) {
    put(std::uint64_t{text.size()});
    bytes_ += text;
    return *this;
  }

  template <class Plain>
  wire_writer& put_list(const std::vector<Plain>& values) {
    return put_text({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Plain)});
  }

  const std::string& bytes() const noexcept { return bytes_; }

 private:
  std::string bytes_;
};

/// Borrows its bytes, and throws where they are not what is asked for.
class wire_reader {
 public:
  explicit wire_reader(std::string_view bytes) noexcept : rest_(bytes) {}

  template <class Plain>
  Plain get() {
    if constexpr (std::is_same_v<Plain, bool>) {
      return get<std::uint8_t>() != 0;
    } else {
      Plain value{};
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
      return value;
    }
  }

  std::string_view get_text() { return take(get<std::uint64_t>()); }

  template <class Plain>
  wire_reader& read(Plain& value) {
    value = get<Plain>();
    return *this;
  }

  template <class Plain>
  std::vector<Plain> get_list() {
    const std::string_view bytes = get_text();
    std::vector<Plain> values(bytes.size() / sizeof(Plain));
    if (!values.empty()) bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(Plain));
    return values;
  }

  bool done() const noexcept { return rest_.empty(); }

  static void require(bool sound) {
    if (!sound) throw error(error_kind::system, "a control message is malformed");
  }

 private:
  std::string_view take(std::uint64_t size) {
    require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace lockstep::detail
