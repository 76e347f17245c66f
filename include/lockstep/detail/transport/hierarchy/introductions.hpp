// Tells every member where every other is. The first member gathers that on the control connections, and the table then
// spreads down a tree on the network, so that rank 0 does not send a copy to each rank.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/detail/transport/network/network.hpp"
#include "lockstep/detail/transport/network/polling.hpp"

namespace lockstep::detail {

/// On every member, and blocks. Gives each member's `membership::host`, and has the network learn their addresses.
LOCKSTEP_DETAIL_COLD inline std::vector<std::uint64_t> introduce_members(group& members, network& wire) {
  struct table_of_cards {
    std::uint64_t size = 0;
    std::string bytes;
  };
  auto table = std::make_unique<table_of_cards>();
  wire_writer own;
  own.put(members.membership().host()).put_text(wire.address());
  for (const std::string& card : members.gather(operation::connect, {}, own.bytes())) table->bytes += card;
  table->size = table->bytes.size();

  constexpr message_tag tag = 0;
  const int rank = members.rank();
  const auto finish = [&] { poll_until(members, [&] { return wire.test(0); }); };
  std::vector<std::uint64_t> hosts;
  call made = members.call_of({}, operation::connect, {nullptr, 0, dtype::u8});
  try {
    const group::logged_scope logged(members, {&made, 1});
    const network::turn turn(wire);
    if (rank != 0) {
      wire.post_receive(0, &table->size, sizeof table->size, (rank - 1) / 2, tag);
      finish();
      table->bytes.resize(table->size);
      wire.post_receive(0, table->bytes.data(), table->size, (rank - 1) / 2, tag);
      finish();
    }
    std::vector<std::string> addresses;
    for (wire_reader in(table->bytes); !in.done();) {
      hosts.push_back(in.get<std::uint64_t>());
      addresses.emplace_back(in.get_text());
    }
    wire.learn(addresses);
    for (int child = 2 * rank + 1; child <= 2 * rank + 2 && child < members.size(); ++child) {
      wire.post_send(0, &table->size, sizeof table->size, child, tag);
      wire.post_send(0, table->bytes.data(), table->size, child, tag);
    }
    finish();
  } catch (...) {
    if (wire.has_strays()) std::ignore = table.release();
    throw;
  }
  return hosts;
}

}  // namespace lockstep::detail
