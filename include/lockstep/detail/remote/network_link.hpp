// Streams of bytes between ranks on different hosts. A network needs both sides to know a message's size, so a packet
// starts with a cell of fixed size, which says how much follows. A packet is a copy: a transfer cannot be taken back,
// and a call's arguments must be free at its deadline.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "lockstep/detail/remote/frame.hpp"
#include "lockstep/detail/transport/hierarchy/host_map.hpp"
#include "lockstep/detail/transport/network/network.hpp"
#include "lockstep/detail/transport/network/polling.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe, and does nothing once it is closed. Ranks are indices in the network's group.
class network_link {
 public:
  LOCKSTEP_DETAIL_COLD network_link(std::unique_ptr<network> wire, const host_map& hosts, int ranks)
      : network_(std::move(wire)), peers_(std::make_unique<std::vector<peer_state>>(static_cast<std::size_t>(ranks))) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (hosts.local_rank(rank) < 0) remote_ranks_.push_back(rank);
    }
    for (const int rank : remote_ranks_) await_cell(rank);
  }
  network_link(const network_link&) = delete;
  network_link& operator=(const network_link&) = delete;
  ~network_link() { give_up(); }

  /// As much as there is room for. Returns whether that was anything.
  bool write(int peer, unsent_bytes& rest) {
    const std::lock_guard lock(mutex_);
    bool has_moved = false;
    for (; rest.left() != 0 && network_ && !is_closing_ && has_room(peer); has_moved = true) {
      const std::size_t bytes = std::min(rest.left(), largest_packet);
      rest.take(next_packet(peer, bytes), bytes);
      post_packet(peer, bytes);
    }
    return has_moved;
  }

  /// Calls `deliver(peer, bytes)` with what has come. Returns whether anything has come or gone.
  template <class Deliver>
  bool read(const Deliver& deliver) {
    const std::lock_guard lock(mutex_);
    if (!network_) return false;
    bool has_moved = false;
    for (const int rank : remote_ranks_) {
      has_moved |= finish_sends(rank);
      for (std::size_t turn = 0; turn < packets_in_flight && receive(rank, deliver); ++turn) has_moved = true;
    }
    return has_moved;
  }

  /// On every member, and blocks. A posted receive must be met, so each tells each that nothing more will come.
  LOCKSTEP_DETAIL_COLD void close(const group& members) {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
    poll_until(members, [this] {
      bool is_done = true;
      for (const int rank : remote_ranks_) {
        peer_state& peer = state_of(rank);
        if (!peer.was_told_end && has_room(rank)) {
          std::memcpy(next_packet(rank, 0) - sizeof end_mark, &end_mark, sizeof end_mark);
          post_packet(rank, 0);
          peer.was_told_end = true;
        }
        receive(rank, [](int /*peer*/, std::string_view /*late*/) {});
        finish_sends(rank);
        is_done = is_done && peer.was_told_end && peer.has_ended && peer.posted == peer.finished;
      }
      return is_done;
    });
    network_.reset();
  }

  LOCKSTEP_DETAIL_COLD void give_up() noexcept {
    const std::lock_guard lock(mutex_);
    if (!network_) return;
    network_->give_up();
    if (network_->has_strays()) std::ignore = peers_.release();
    network_.reset();
  }

 private:
  static constexpr std::size_t cell_bytes = 256;
  static constexpr std::size_t largest_packet = 256 * 1024;
  static constexpr std::size_t packets_in_flight = 4;
  static constexpr std::uint64_t end_mark = UINT64_MAX;
  static constexpr message_tag cell_tag = 0;
  static constexpr message_tag rest_tag = 1;

  /// A packet's buffer holds its size, and then its bytes.
  struct peer_state {
    std::array<std::vector<char>, packets_in_flight> out;
    std::size_t posted = 0;
    std::size_t finished = 0;
    std::vector<char> in;
    bool has_cell = false;
    bool has_ended = false;
    bool was_told_end = false;
  };

  static std::size_t buffer_bytes(std::size_t packet) noexcept {
    return std::max(sizeof(std::uint64_t) + packet, cell_bytes);
  }
  static transfer_batch batch_of(int rank, std::size_t slot = packets_in_flight) noexcept {
    return static_cast<std::size_t>(rank) * (packets_in_flight + 1) + slot;
  }
  peer_state& state_of(int rank) const noexcept { return (*peers_)[static_cast<std::size_t>(rank)]; }

  bool finish_sends(int rank) {
    peer_state& peer = state_of(rank);
    const std::size_t before = peer.finished;
    while (peer.finished != peer.posted && network_->test(batch_of(rank, peer.finished % packets_in_flight)))
      ++peer.finished;
    return peer.finished != before;
  }

  bool has_room(int rank) {
    const peer_state& peer = state_of(rank);
    return peer.posted - peer.finished < packets_in_flight || finish_sends(rank);
  }

  char* next_packet(int rank, std::uint64_t bytes) {
    peer_state& peer = state_of(rank);
    std::vector<char>& buffer = peer.out[peer.posted % packets_in_flight];
    if (buffer.size() < buffer_bytes(bytes)) buffer.resize(buffer_bytes(bytes));
    std::memcpy(buffer.data(), &bytes, sizeof bytes);
    return buffer.data() + sizeof bytes;
  }

  void post_packet(int rank, std::size_t bytes) {
    peer_state& peer = state_of(rank);
    const std::size_t slot = peer.posted++ % packets_in_flight;
    const char* const buffer = peer.out[slot].data();
    network_->post_send(batch_of(rank, slot), buffer, cell_bytes, rank, cell_tag);
    network_->post_send(batch_of(rank, slot), buffer + cell_bytes, buffer_bytes(bytes) - cell_bytes, rank, rest_tag);
  }

  void await_cell(int rank) {
    peer_state& peer = state_of(rank);
    if (peer.in.empty()) peer.in.resize(cell_bytes);
    peer.has_cell = false;
    network_->post_receive(batch_of(rank), peer.in.data(), cell_bytes, rank, cell_tag);
  }

  template <class Deliver>
  bool receive(int rank, const Deliver& deliver) {
    peer_state& peer = state_of(rank);
    if (peer.has_ended || !network_->test(batch_of(rank))) return false;
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, peer.in.data(), sizeof bytes);
    peer.has_ended = bytes == end_mark;
    if (peer.has_ended) return false;
    message_reader::require(bytes <= largest_packet);
    if (!std::exchange(peer.has_cell, true) && buffer_bytes(bytes) > cell_bytes) {
      if (peer.in.size() < buffer_bytes(bytes)) peer.in.resize(buffer_bytes(bytes));
      network_->post_receive(batch_of(rank), peer.in.data() + cell_bytes, buffer_bytes(bytes) - cell_bytes, rank,
                             rest_tag);
      return true;
    }
    deliver(rank, {peer.in.data() + sizeof bytes, bytes});
    await_cell(rank);
    return true;
  }

  std::mutex mutex_;
  std::unique_ptr<network> network_;
  std::unique_ptr<std::vector<peer_state>> peers_;
  std::vector<int> remote_ranks_;
  bool is_closing_ = false;
};

}  // namespace lockstep::detail::rpc
