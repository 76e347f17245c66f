// A message's contents, as they are written and read. Small values lie in its body. Large arrays follow that as bulk,
// which goes straight from the sender's memory to the link, and from there to where the receiver keeps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/error.hpp"

namespace lockstep::detail::rpc {

class endpoint;
struct reference;

/// A handle of any type. Empty if it names nothing.
using any_handle = std::shared_ptr<reference>;

/// Thread-safe. The copies block, and are in the order of the communicator's stream.
class gpu_copier {
 public:
  virtual void make_current() = 0;
  virtual void download(void* host_to, const void* from, std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host_from, std::size_t bytes) = 0;

 protected:
  ~gpu_copier() = default;
};

/// What writing and reading need of their service.
struct message_rules {
  endpoint* owner = nullptr;
  gpu_copier* gpu = nullptr;
  std::size_t largest_bytes = 0;
};

struct piece {
  const void* data;
  std::size_t bytes;
};

struct place {
  void* data;
  std::size_t bytes;
};

inline constexpr std::size_t least_bulk_bytes = 1024;

/// For bytes that are about to be overwritten, at the alignment of any element.
inline std::shared_ptr<void> allocate_bytes(std::size_t bytes) {
  return {::operator new(bytes), [](void* data) { ::operator delete(data); }};
}

/// It borrows the large arrays until the message is sent.
class message_writer {
 public:
  explicit message_writer(const message_rules& rules) noexcept : rules_(rules) {}

  const message_rules& rules() const noexcept { return rules_; }

  template <class Plain>
  void put(const Plain& value) {
    body.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put_array(const void* data, std::size_t bytes) {
    if (bytes >= least_bulk_bytes) {
      bulk.push_back({data, bytes});
      bulk_bytes += bytes;
    } else if (bytes != 0) {
      body.append(static_cast<const char*>(data), bytes);
    }
  }

  /// In the body, however long it is.
  void put_text(std::string_view text) {
    put(std::uint64_t{text.size()});
    body += text;
  }

  /// The size of a container whose elements are written one by one.
  void put_count(std::size_t count, std::size_t element_bytes) {
    put(std::uint64_t{count});
    container_bytes += count * element_bytes;
  }

  void put_handle(const any_handle& handle) {
    if (handle) handles.push_back(handle);
    put(static_cast<std::uint32_t>(handle ? handles.size() : 0));
  }

  void keep(std::shared_ptr<void> memory) { kept_.push_back(std::move(memory)); }

  /// From now on it borrows nothing.
  void copy_bulk() {
    if (std::exchange(owns_bulk_, true)) return;
    for (piece& each : bulk)
      each.data = std::memcpy(kept_.emplace_back(allocate_bytes(each.bytes)).get(), each.data, each.bytes);
  }

  std::string body;
  std::vector<piece> bulk;
  std::vector<any_handle> handles;
  std::size_t bulk_bytes = 0;
  std::size_t container_bytes = 0;  ///< What the receiver will allocate for the elements of `put_count`.

 private:
  const message_rules& rules_;
  std::vector<std::shared_ptr<void>> kept_;
  bool owns_bulk_ = false;
};

/// What reading leaves to do, and to keep.
struct message_rest {
  /// Copies to the GPU. Whoever takes the values runs them, since they may wait for a stream.
  std::vector<std::function<void()>> uploads;
  std::vector<std::shared_ptr<void>> kept;

  void finish() {
    for (const auto& upload : std::exchange(uploads, {})) upload();
  }
};

/// It borrows the body. Every size is checked against what the message holds before anything is allocated for it.
class message_reader {
 public:
  /// Only a call's arguments `may_lend`, since they have a handler to end their use.
  message_reader(const message_rules& rules, std::string_view body, std::size_t bulk_bytes,
                 const std::vector<any_handle>& handles, std::vector<place>& bulk, message_rest& rest,
                 bool may_lend) noexcept
      : rules_(rules),
        body_(body),
        bulk_left_(bulk_bytes),
        room_left_(rules.largest_bytes),
        handles_(handles),
        bulk_(bulk),
        rest_(rest),
        may_lend_(may_lend) {}

  const message_rules& rules() const noexcept { return rules_; }
  message_rest& rest() const noexcept { return rest_; }
  bool may_lend() const noexcept { return may_lend_; }

  template <class Plain>
  Plain get() {
    Plain value;
    take(&value, sizeof value);
    return value;
  }

  bool get_flag() { return get<std::uint8_t>() != 0; }

  std::string_view get_text() {
    const auto size = get<std::uint64_t>();
    require(size <= body_.size());
    const std::string_view text = body_.substr(0, size);
    body_.remove_prefix(size);
    return text;
  }

  /// Held while a container's elements are read, so that a deep tree cannot overflow the stack.
  class nesting {
   public:
    explicit nesting(message_reader& in) : depth_(in.depth_) {
      if (++depth_ > deepest)
        throw error(error_kind::usage, concat("its containers nest more than ", deepest, " deep"));
    }
    nesting(const nesting&) = delete;
    nesting& operator=(const nesting&) = delete;
    ~nesting() { --depth_; }

   private:
    static constexpr int deepest = 256;
    int& depth_;
  };

  /// Throws unless an array of so many elements can come next.
  std::size_t checked_array(std::uint64_t count, std::size_t element_bytes) const {
    require(count <= SIZE_MAX / element_bytes);
    const std::size_t bytes = count * element_bytes;
    require(bytes <= (bytes >= least_bulk_bytes ? bulk_left_ : body_.size()));
    return count;
  }

  /// A large one is filled later, so its memory must stay where it is.
  void get_array(void* data, std::size_t bytes) {
    if (bytes < least_bulk_bytes) return take(data, bytes);
    bulk_left_ -= checked_array(bytes, 1);
    bulk_.push_back({data, bytes});
  }

  /// The other end of `put_count`.
  std::size_t get_count(std::size_t element_bytes) {
    const auto count = get<std::uint64_t>();
    require(count <= body_.size() + bulk_left_ && count <= room_left_ / element_bytes);
    room_left_ -= count * element_bytes;
    return count;
  }

  any_handle get_handle() {
    const auto number = get<std::uint32_t>();
    require(number <= handles_.size());
    return number == 0 ? nullptr : handles_[number - 1];
  }

  void require_end() const { require(body_.empty() && bulk_left_ == 0); }

  static void require(bool is_sound) {
    if (!is_sound) throw error(error_kind::system, "its message is malformed");
  }

 private:
  void take(void* to, std::size_t bytes) {
    require(bytes <= body_.size());
    if (bytes != 0) std::memcpy(to, body_.data(), bytes);
    body_.remove_prefix(bytes);
  }

  const message_rules& rules_;
  std::string_view body_;
  std::size_t bulk_left_;
  std::size_t room_left_;
  const std::vector<any_handle>& handles_;
  std::vector<place>& bulk_;
  message_rest& rest_;
  bool may_lend_;
  int depth_ = 0;
};

}  // namespace lockstep::detail::rpc
