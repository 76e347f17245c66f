// Start-up over real sockets on loopback, with callers that do not belong.
#include "lockstep/detail/rendezvous/rendezvous.hpp"

#include <doctest/doctest.h>

#include <atomic>
#include <future>

#include "failure/process.hpp"
#include "lockstep/detail/rendezvous/host_meeting.hpp"
#include "support/ranks.hpp"

namespace lockstep::detail {
namespace {

/// Each rank claims a host of its own, so that they meet over TCP.
launch_environment tcp_rank(int rank, int port, const std::string& address = "127.0.0.1") {
  launch_environment launch;
  launch.rank = rank;
  launch.size = 2;
  launch.local_size = 1;
  launch.master_address = address;
  launch.master_port = port;
  launch.token = "secret";
  return launch;
}

std::future<meeting> start_meeting(const launch_environment& launch) {
  return std::async(std::launch::async, [launch] { return rendezvous(launch, test::hang_seconds).meet(); });
}

unique_fd call_as_stranger(int port) {
  unique_fd socket;
  test::eventually(
      [&] { return static_cast<bool>(socket = connect_to(resolve_host("127.0.0.1", port).at(0), 1).socket); });
  return socket;
}

/// Whether rank 0 hangs up without admitting the caller.
bool is_dropped(unique_fd socket) {
  control_link link(std::move(socket));
  while (const auto message = link.receive_within(test::hang_seconds)) {
    if (message->kind != message_kind::greeting) return false;
  }
  return !link.open();
}

rlim_t most_descriptors() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_max;
}

bool has_ipv6() { return static_cast<bool>(bind_to(resolve_host("::1", 0).at(0)).socket); }

void check_meeting_at(const std::string& address) {
  const test::free_port port;
  auto second = start_meeting(tcp_rank(1, port.number, address));
  meeting first = start_meeting(tcp_rank(0, port.number, address)).get();
  first.links.at(1).send(message_kind::heartbeat, "over " + address);
  CHECK(second.get().links.at(0).receive_within(test::hang_seconds).value().body == "over " + address);
}

/// A store as PyTorch's were up to 2.1, with room for one key.
class old_store {
 public:
  old_store() = default;
  old_store(const old_store&) = delete;
  old_store& operator=(const old_store&) = delete;
  ~old_store() {
    is_closing_ = true;
    server_.join();
  }

  int port() const noexcept { return port_.number; }
  /// The longest text for which the real one would have got memory, and filled it.
  std::uint64_t longest_text() const noexcept { return longest_text_; }

 private:
  void serve() {
    std::vector<unique_fd> clients;
    for (; !is_closing_; pause_for(0.001)) {
      if (unique_fd client(::accept4(port_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC)); client) {
        clients.push_back(std::move(client));
      }
      for (unique_fd& client : clients) {
        char code = 0;
        if (::recv(client.get(), &code, 1, MSG_DONTWAIT) == 1 && !answer(client.get(), code)) client.reset();
      }
    }
  }

  bool answer(int client, char code) {
    std::uint64_t number = 0;
    std::string key;
    const auto read_number = [&] { return ::recv(client, &number, sizeof number, MSG_WAITALL) == sizeof number; };
    const auto read_text = [&](std::string& text) {
      if (!read_number() || number >> 47U != 0) return false;
      longest_text_ = std::max(longest_text_.load(), number);
      text.resize(std::min<std::size_t>(number, 4096));
      return text.size() == number && ::recv(client, text.data(), number, MSG_WAITALL) > 0;
    };
    const auto reply = [&](const wire_writer& out) { return write_fully(client, out.bytes()); };
    if (code == 0) return read_text(key) && read_text(value_);
    if (code == 2) return read_text(key) && !value_.empty() && reply(wire_writer().put_text(value_));
    if (code == 4) return read_number() && read_text(key) && reply(wire_writer().put(value_.empty() ? '\1' : '\0'));
    return code == 6 && reply(wire_writer().put(number));
  }

  test::held_port port_;
  std::string value_;
  std::atomic<std::uint64_t> longest_text_{0};
  std::atomic<bool> is_closing_{false};
  std::thread server_{[this] { serve(); }};
};

}  // namespace

TEST_CASE("ranks find rank 0 through the store of torchrun 2.1, and never make it allocate much") {
  const old_store store;
  const auto start = [&](int rank) {
    launch_environment launch = tcp_rank(rank, store.port());
    launch.store_holds_port = true;
    return start_meeting(launch);
  };
  auto second = start(1);
  CHECK(start(0).get().links.size() == 2);
  CHECK(second.get().links.size() == 1);
  CHECK(store.longest_text() < 4096);
}

TEST_CASE("ranks meet at an IPv4 address") { check_meeting_at("127.0.0.1"); }

TEST_CASE("ranks meet at an IPv6 address" * doctest::skip(!has_ipv6())) { check_meeting_at("::1"); }

TEST_CASE("rank 0 listens on the master address only, and only until all have joined") {
  const test::free_port port;
  auto first = start_meeting(tcp_rank(0, port.number));
  CHECK(call_as_stranger(port.number));
  CHECK(connect_to(resolve_host("127.0.0.2", port.number).at(0), 1).failure == ECONNREFUSED);
  const meeting second = start_meeting(tcp_rank(1, port.number)).get();
  const meeting met = first.get();
  CHECK(connect_to(resolve_host("127.0.0.1", port.number).at(0), 1).failure == ECONNREFUSED);
}

TEST_CASE("stray, silent and oversized connections neither stop nor join a job") {
  const test::free_port port;
  auto first = start_meeting(tcp_rank(0, port.number));
  const auto frame = [](std::size_t size) {
    return wire_writer().put(message_kind::hello).put(static_cast<std::uint32_t>(size)).bytes();
  };
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"), frame(largest_hello + 1), frame(3) + "abc"}) {
    unique_fd stranger = call_as_stranger(port.number);
    CHECK(write_fully(stranger.get(), bytes));
    CHECK(is_dropped(std::move(stranger)));
  }
  std::vector<unique_fd> silent(100);
  for (unique_fd& socket : silent) socket = call_as_stranger(port.number);
  CHECK(write_fully(silent.back().get(), frame(100) + "half"));
  CHECK(is_dropped(std::move(silent.front())));
  CHECK(first.wait_for(std::chrono::seconds(0)) == std::future_status::timeout);
  CHECK(start_meeting(tcp_rank(1, port.number)).get().links.size() == 1);
  CHECK(first.get().links.size() == 2);
}

TEST_CASE("a caller with the wrong token, job or size is told why, and the job goes on") {
  const test::free_port port;
  auto first = start_meeting(tcp_rank(0, port.number));
  const auto refusal = [&](void (*spoil)(launch_environment&)) {
    launch_environment launch = tcp_rank(1, port.number);
    spoil(launch);
    return test::message_of([&] { start_meeting(launch).get(); });
  };
  CHECK(test::contains(refusal([](launch_environment& l) { l.token = "secreT"; }), "LOCKSTEP_TOKEN"));
  CHECK(test::contains(refusal([](launch_environment& l) { l.token = "secretsecret"; }), "LOCKSTEP_TOKEN"));
  CHECK(test::contains(refusal([](launch_environment& l) { l.token = ""; }), "LOCKSTEP_TOKEN"));
  CHECK(test::contains(refusal([](launch_environment& l) { l.job_name = "other"; }), "another job"));
  CHECK(test::contains(refusal([](launch_environment& l) { l.size = 3; }), "its WORLD_SIZE is 3 and rank 0's is 2"));
  CHECK(start_meeting(tcp_rank(1, port.number)).get().links.size() == 1);
  CHECK(first.get().links.size() == 2);
}

TEST_CASE("of two processes with one RANK, the second is turned away") {
  const test::free_port port;
  const auto start = [&](int rank) {
    launch_environment launch = tcp_rank(rank, port.number);
    launch.size = 3;
    return start_meeting(launch);
  };
  auto first = start(0);
  std::array<std::future<meeting>, 2> twins{start(1), start(1)};
  const auto ready = [](const std::future<meeting>& f) {
    return f.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  CHECK(test::eventually([&] { return ready(twins[0]) || ready(twins[1]); }));
  const std::size_t loser = ready(twins[0]) ? 0 : 1;
  CHECK(test::contains(test::message_of([&] { twins[loser].get(); }), "already has RANK 1"));
  const meeting last = start(2).get();
  CHECK(last.assignment.nonce == twins[1 - loser].get().assignment.nonce);
  CHECK(first.get().links.size() == 3);
}

TEST_CASE("rank 0 raises a soft limit on descriptors that its ranks would fill") {
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  const rlimit low{100, before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &low);
  rank_hello own;
  own.size = 200;
  CHECK_NOTHROW(reception({}, own, "here"));
  CHECK(::sysconf(_SC_OPEN_MAX) == 300);
  ::setrlimit(RLIMIT_NOFILE, &before);
}

TEST_CASE("1,500 hosts meet, though host 0 must raise its limit on descriptors" *
          doctest::skip(most_descriptors() < 4000)) {
  constexpr int hosts = 1500;
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  // Both ends of each connection are in this process, so about 1,000 hosts fit.
  const rlimit low{hosts + 500, before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &low);
  const test::free_port port;
  host_plan plan;
  plan.least_hosts = plan.most_hosts = hosts;
  plan.address = "127.0.0.2";  // With 127.0.0.1, a slow meeting would listen on every interface.
  plan.port = port.number;
  const auto hello_of = [](int index) { return host_hello{"", "host", {0, 0, hosts, hosts, 0, index, 2, 0, 0}}; };
  const auto addresses = resolve_host(plan.address, plan.port);
  auto first = std::async(std::launch::async, [&, listeners = listen_at(addresses, plan.address, plan.port)]() mutable {
    return host_reception(plan, hello_of(0), std::move(listeners)).admit_all(test::hang_seconds, [] {});
  });
  // One thread plays the others, since a thread for each would starve host 0.
  std::vector<control_link> links(hosts);
  for (int index = hosts - 1; index > 0; --index) {
    control_link& link = links[static_cast<std::size_t>(index)];
    link = control_link(connect_to(addresses.at(0), test::hang_seconds).socket);
    if (!link.receive_within(test::hang_seconds)) break;
    link.send(message_kind::hello, hello_of(index).encode());
  }
  int placed = 1;
  for (int index = 1; index < hosts; ++index) {
    const auto message = links[static_cast<std::size_t>(index)].receive_within(test::hang_seconds);
    if (!message || message->kind != message_kind::welcome) break;
    if (wire_reader(message->body).get<host_place>().first_rank == 2 * index) ++placed;
  }
  CHECK_NOTHROW(first.get());
  CHECK(placed == hosts);
  ::setrlimit(RLIMIT_NOFILE, &before);
}

TEST_CASE("a job on one host hangs up on another user" * doctest::skip(::geteuid() != 0)) {
  const socket_address address = unix_address(concat("lockstep-test-", random_word()));
  std::vector<unique_fd> listeners;
  listeners.push_back(listen_on(address).socket);
  const pid_t child = ::fork();
  if (child == 0) {
    constexpr uid_t nobody = 65534;
    if (::setuid(nobody) != 0) ::_exit(2);
    const unique_fd socket = connect_to(address, 1).socket;
    pollfd readable{socket.get(), POLLIN, 0};
    poll_for(&readable, 1, test::hang_seconds);
    char greeting = 0;
    ::_exit(is_other_user(socket.get()) && ::read(socket.get(), &greeting, 1) == 0 ? 0 : 1);
  }
  auto first = std::async(std::launch::async, [&] {
    return reception(std::move(listeners), introduce(tcp_rank(0, 0)), "here").admit_all(test::hang_seconds);
  });
  int status = -1;
  ::waitpid(child, &status, 0);
  CHECK(status == 0);
  std::string obstacle;
  CHECK(call_on_rank0(address, introduce(tcp_rank(1, 0)), test::hang_seconds, obstacle));
  CHECK(first.get().links.size() == 2);
}

TEST_CASE("a port that answers as neither rank 0 nor a store gives a message at the deadline") {
  const test::held_port mute;
  launch_environment launch = tcp_rank(1, mute.number);
  CHECK(test::contains(test::message_of([&] { rendezvous(launch, 0.05).meet(); }), "does not answer as rank 0"));
  launch.store_holds_port = true;
  CHECK(test::contains(test::message_of([&] { rendezvous(launch, 0.05).meet(); }), "does not answer as a TCPStore"));
}

}  // namespace lockstep::detail
