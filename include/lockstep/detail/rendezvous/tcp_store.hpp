// The little of PyTorch's TCPStore protocol that is needed to pass one address through torchrun's store.
#pragma once

#include <optional>
#include <string>

#include "lockstep/detail/control/wire.hpp"
#include "lockstep/detail/os/socket.hpp"

namespace lockstep::detail {

/// The store sends no errors, so every wait is bounded and a failure is an empty result.
class tcp_store_client {
 public:
  static constexpr std::uint64_t largest_value = 64 << 10U;

  static constexpr const char* no_answer = "what listens there does not answer as a TCPStore";

  /// Nothing, with the reason in `obstacle`, if no store of any version answers there.
  LOCKSTEP_DETAIL_COLD static std::optional<tcp_store_client> connect(const socket_address& address, double patience,
                                                                      std::string& obstacle) {
    for (const bool validates : {true, false}) {
      socket_result reached = connect_to(address, std::min(patience, 5.0));
      obstacle = reached.socket ? no_answer : errno_text(reached.failure);
      if (!reached.socket) break;
      tcp_store_client store(std::move(reached.socket), patience, validates);
      if (store.answers()) return store;
    }
    return std::nullopt;
  }

  socket_address own_address() const noexcept { return local_address_of(socket_.get()); }

  /// Reads the value back, since the store does not acknowledge a write.
  bool set(const std::string& key, const std::string& value) {
    send(request(opcode::set).put_text(key).put_text(value));
    return get(key) == value;
  }

  /// Empty text if the key is not there yet; nothing if the store does not answer as one.
  LOCKSTEP_DETAIL_COLD std::optional<std::string> get(const std::string& key) {
    // Some versions drop a client that asks for a missing key.
    send(request(opcode::check).put(std::uint64_t{1}).put_text(key));
    const auto missing = receive(1);
    if (!missing) return std::nullopt;
    if (missing->front() != 0) return "";
    send(request(opcode::get).put_text(key));
    const auto head = receive(sizeof(std::uint64_t));
    if (!head) return std::nullopt;
    const auto size = wire_reader(*head).get<std::uint64_t>();
    return size <= largest_value ? receive(size) : std::nullopt;
  }

 private:
  /// Up to PyTorch 2.1 there is no `validate`, and each of the others is one lower.
  enum class opcode : std::uint8_t { validate = 0, set = 1, get = 3, check = 5, count_keys = 7 };

  tcp_store_client(unique_fd socket, double patience, bool validates)
      : socket_(std::move(socket)), patience_(patience), validates_(validates) {}

  wire_writer request(opcode code) const {
    wire_writer out;
    out.put(static_cast<std::uint8_t>(static_cast<int>(code) - (validates_ ? 0 : 1)));
    return out;
  }

  /// An older store takes `validate` for `set`, and the next eight bytes for the length of a key. The four requests
  /// after the magic number make that more than any machine can allocate, so such a store just hangs up.
  LOCKSTEP_DETAIL_COLD bool answers() {
    constexpr std::size_t requests = 4;
    if (validates_) send(request(opcode::validate).put(std::uint32_t{0x3C85F7CE}));
    for (std::size_t i = 0; i < requests; ++i) send(request(opcode::count_keys));
    return receive(requests * sizeof(std::int64_t)).has_value();
  }

  /// Requests are far smaller than a socket's buffer. One that is lost shows as a missing reply.
  void send(const wire_writer& request) noexcept {
    ::send(socket_.get(), request.bytes().data(), request.bytes().size(), MSG_NOSIGNAL);
  }

  LOCKSTEP_DETAIL_COLD std::optional<std::string> receive(std::size_t size) {
    std::string bytes(size, '\0');
    awake_clock clock;
    for (std::size_t filled = 0; filled < size;) {
      pollfd readable{socket_.get(), POLLIN, 0};
      poll_for(&readable, 1, 0.25);
      const ssize_t got = ::recv(socket_.get(), &bytes[filled], size - filled, MSG_DONTWAIT);
      if (got == 0 || (got < 0 && errno != EAGAIN) || clock.now() > patience_) return std::nullopt;
      if (got > 0) filled += static_cast<std::size_t>(got);
    }
    return bytes;
  }

  unique_fd socket_;
  double patience_;
  bool validates_;
};

}  // namespace lockstep::detail
