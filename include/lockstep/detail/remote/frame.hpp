// The stream of bytes from one rank to another: a header, a body and its bulk for each message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/base/span.hpp"
#include "lockstep/detail/remote/message.hpp"

namespace lockstep::detail::rpc {

enum class frame_kind : std::uint8_t {
  call,
  answer,
  failure,
  credit,   ///< For a call whose answer does not return it.
  release,  ///< Of a handle.
};

struct frame_header {
  frame_kind kind = frame_kind::call;
  std::uint8_t depth = 0;  ///< How many handlers the call is nested in.
  std::uint16_t returns_credit = 0;
  std::uint32_t handles = 0;  ///< So many `handle_record`s end the body.
  std::uint64_t call = 0;
  std::uint64_t name_hash = 0;
  std::uint64_t signature_hash = 0;
  std::uint64_t charge = 0;  ///< Of the call that this makes, or whose credit it returns.
  std::uint64_t body_bytes = 0;
  std::uint64_t bulk_bytes = 0;
};

/// Handles lie apart from the values, so that a message that cannot be read still releases them.
struct handle_record {
  std::uint64_t owner;
  std::uint64_t object;
  std::uint64_t generation;
};

struct release_record {
  std::uint64_t object;
  std::uint64_t generation;
  std::uint64_t copies;
};

/// What is left of some pieces. It borrows them.
class unsent_bytes {
 public:
  explicit unsent_bytes(span<piece> pieces) noexcept : next_(pieces.data()) {
    for (const piece& each : pieces) left_ += each.bytes;
  }

  std::size_t left() const noexcept { return left_; }

  /// At most `left()`.
  void take(void* to, std::size_t bytes) noexcept {
    left_ -= bytes;
    for (auto* out = static_cast<char*>(to); bytes != 0;) {
      const std::size_t part = std::min(bytes, next_->bytes);
      if (part != 0) std::memcpy(out, next_->data, part);
      out += part;
      bytes -= part;
      *next_ = {static_cast<const char*>(next_->data) + part, next_->bytes - part};
      if (next_->bytes == 0) ++next_;
    }
  }

 private:
  piece* next_;
  std::size_t left_ = 0;
};

class frame_receiver {
 public:
  /// The header and the body are here. It lists where all of the bulk goes, or nothing to have that dropped.
  virtual void open_frame(int sender, const frame_header& header, std::string_view body, std::vector<place>& bulk) = 0;
  virtual void close_frame(int sender, const frame_header& header) = 0;

 protected:
  ~frame_receiver() = default;
};

/// For one sender's stream, cut up in any way. After it has thrown, the stream cannot go on.
class frame_parser {
 public:
  bool is_inside_frame() const noexcept { return header_bytes_ != 0; }

  void feed(std::string_view bytes, int sender, std::size_t largest_bytes, frame_receiver& receiver) {
    while (!bytes.empty()) {
      if (header_bytes_ < sizeof header_) {
        const std::string_view part = take(bytes, sizeof header_ - header_bytes_);
        std::memcpy(reinterpret_cast<char*>(&header_) + header_bytes_, part.data(), part.size());
        header_bytes_ += part.size();
        if (header_bytes_ < sizeof header_) return;
        check_header(largest_bytes);
      }
      if (!is_open_) {
        body_ += take(bytes, header_.body_bytes - body_.size());
        if (body_.size() < header_.body_bytes) return;
        receiver.open_frame(sender, header_, body_, bulk_);
        is_open_ = true;
        bulk_left_ = header_.bulk_bytes;
      }
      fill_bulk(take(bytes, bulk_left_));
      if (bulk_left_ != 0) return;
      receiver.close_frame(sender, header_);
      start_next();
    }
  }

 private:
  static constexpr std::size_t most_kept_bytes = 64 * 1024;

  static std::string_view take(std::string_view& bytes, std::size_t most) noexcept {
    const std::string_view part = bytes.substr(0, most);
    bytes.remove_prefix(part.size());
    return part;
  }

  void check_header(std::size_t largest_bytes) const {
    if (header_.body_bytes > largest_bytes || header_.bulk_bytes > largest_bytes - header_.body_bytes) {
      throw error(error_kind::system, concat("its message claims more than the limit of ", largest_bytes, " bytes"));
    }
    message_reader::require(header_.kind <= frame_kind::release &&
                            header_.handles <= header_.body_bytes / sizeof(handle_record));
  }

  void fill_bulk(std::string_view bytes) noexcept {
    bulk_left_ -= bytes.size();
    while (!bytes.empty() && next_place_ < bulk_.size()) {
      place& to = bulk_[next_place_];
      const std::string_view part = take(bytes, to.bytes);
      std::memcpy(to.data, part.data(), part.size());
      to = {static_cast<char*>(to.data) + part.size(), to.bytes - part.size()};
      if (to.bytes == 0) ++next_place_;
    }
  }

  void start_next() noexcept {
    header_bytes_ = 0;
    is_open_ = false;
    next_place_ = 0;
    bulk_.clear();
    body_.clear();
    if (body_.capacity() > most_kept_bytes) std::string().swap(body_);
  }

  frame_header header_;
  std::size_t header_bytes_ = 0;
  std::string body_;
  bool is_open_ = false;
  std::vector<place> bulk_;
  std::size_t next_place_ = 0;
  std::size_t bulk_left_ = 0;
};

}  // namespace lockstep::detail::rpc
