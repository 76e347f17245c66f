// The monitor and the control messages, on ranks that are threads.
#include <doctest/doctest.h>

#include <atomic>

#include "lockstep/detail/group/descriptor_handover.hpp"
#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace lockstep::detail {
namespace {

using test::monitor_of;
using test::side_channel;

void log_barrier(const group& members) {
  call made;
  const group::logged_scope logged(members, {&made, 1});
}

void wait_for(const std::function<bool()>& condition) {
  while (!condition()) pause_for(0.001);
}

}  // namespace

TEST_CASE("control messages reach every rank, empty and large ones too") {
  for (const int ranks : {1, 2, 5}) {
    test::on_threads(ranks, [&](job& member) {
      const side_channel messages(member);
      const auto part_of = [](int rank) {
        return std::string(static_cast<std::size_t>(rank) * 300'000, static_cast<char>(rank));
      };
      const auto parts = messages.all_gather(part_of(member.rank().value()));
      for (int rank = 0; rank < ranks; ++rank) CHECK((parts.at(static_cast<std::size_t>(rank)) == part_of(rank)));
      CHECK(messages.broadcast(concat("from ", member.rank().value())) == "from 0");
      CHECK(member.local_size() == ranks);
      CHECK(member.local_rank().value() == member.rank().value());
    });
  }
}

TEST_CASE("a gather may come to more than one message holds, and a scatter gives each member its own") {
  test::on_threads(3, [](job& member) {
    const side_channel everyone(member);
    const auto rank = static_cast<std::size_t>(member.rank().value());
    const std::string own(std::size_t{22} << 20U, "abc"[rank]);
    dealt_texts dealt{{}, {2, 0, 0}};
    for (const std::string& part : everyone.group().gather(operation::exchange, {}, own)) {
      dealt.texts.push_back(concat(part.back(), part.size() >> 20U));
    }
    CHECK(everyone.group().scatter(operation::exchange, {}, dealt) == (rank == 0 ? "c22" : "a22"));
  });
}

TEST_CASE("a split's plan gives each member those of its colour in the order of their keys, whatever the choices") {
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    constexpr std::size_t size = 13;
    const std::array<int, 4> values{INT32_MIN, -1, 0, INT32_MAX};
    const auto colour = [&](std::size_t member) { return values[fold(seed, member) % (1 + seed % 4)]; };
    const auto key = [&](std::size_t member) { return values[fold(~seed, member) % (1 + seed % 3)]; };
    std::vector<std::string> choices(size);
    for (std::size_t member = 0; member < size; ++member) choices[member] = encode_choice(colour(member), key(member));
    const dealt_texts plan = plan_split(choices);
    for (std::size_t member = 0; member < size; ++member) {
      std::vector<std::size_t> expected;
      for (const int value : values) {
        for (std::size_t other = 0; other < size; ++other) {
          if (colour(other) == colour(member) && key(other) == value) expected.push_back(other);
        }
      }
      CHECK((decode_members(plan.texts.at(plan.of_member[member])) == expected));
    }
  }
}

TEST_CASE("rank 0 stays until a rank that has left hangs up, and names one that never does") {
  for (const bool hangs_up : {true, false}) {
    notifier mute;
    mute.silent = true;
    fd_pair ends = make_socket_pair();
    control_link other(std::move(ends.first));
    other.send(message_kind::leaving, "\1");
    std::vector<control_link> links(2);
    links[1] = control_link(std::move(ends.second));
    monitor first(0, 2, hangs_up ? 600 : 1, mute);
    first.start(std::move(links));
    std::atomic<bool> has_left{false};
    std::thread leaving([&] {
      first.leave(true);
      has_left = true;
    });
    if (hangs_up) {
      pause_for(0.8);
      CHECK(!has_left);
      other.close();
    }
    leaving.join();
    REQUIRE(first.failed() == !hangs_up);
    if (!hangs_up) CHECK(test::contains(first.cause().as_error().what(), "rank 1: has not answered"));
  }
}

TEST_CASE("every rank gets its own copy of rank 0's descriptor") {
  fd_pair pipe = make_pipe();
  test::on_threads(3, [&](job& member) {
    const unique_fd copy = share_descriptor(side_channel(member).group(), member.rank() == 0 ? pipe.second.get() : -1);
    CHECK(write_fully(copy.get(), "x"));
  });
  pipe.second.reset();
  std::array<char, 8> bytes{};
  CHECK(::read(pipe.first.get(), bytes.data(), bytes.size()) == 3);
  CHECK(::read(pipe.first.get(), bytes.data(), bytes.size()) == 0);
}

TEST_CASE("every rank throws the first cause, and the thrower's own exception comes out") {
  std::atomic<int> told{0};
  const auto body = [&](job& member) {
    if (member.rank() == 2) throw std::out_of_range("index 9");
    try {
      side_channel(member).broadcast("");
    } catch (const error& failure) {
      told += failure.rank() == global_rank(2) && test::contains(failure.what(), "rank 2: index 9") ? 1 : 0;
      monitor_of(member).raise(error(error_kind::system, "a later effect"));
    }
  };
  CHECK_THROWS_WITH_AS(test::on_threads(4, body), "index 9", std::out_of_range);
  CHECK(told == 3);
}

TEST_CASE("a mismatch that names the odd rank replaces one that does not, and nothing else does") {
  const auto cause_after = [](const fault& first, const fault& second) {
    std::vector<control_link> ranks;
    std::vector<control_link> hub;
    for (const fault& found : {first, second}) {
      fd_pair ends = make_socket_pair();
      ranks.emplace_back(std::move(ends.first)).send(message_kind::own_fault, encode_fault(found));
      hub.emplace_back(std::move(ends.second));
    }
    notifier mute;
    mute.silent = true;
    coordinator(std::move(hub), 60, mute).serve();
    std::string cause;
    while (const auto message = ranks[0].receive()) {
      if (message->kind == message_kind::job_failed) cause = decode_fault(message->body).text;
    }
    return cause;
  };
  const fault pair{error_kind::mismatch, -1, "pair"};
  const fault odd{error_kind::mismatch, 1, "odd"};
  CHECK(cause_after(pair, odd) == "odd");
  CHECK(cause_after(odd, {error_kind::mismatch, 0, "later"}) == "odd");
  CHECK(cause_after(pair, {error_kind::data, 1, "effect"}) == "pair");
}

TEST_CASE("a rank that fails after rank 0 has finished still fails the job") {
  const auto body = [](job& member) {
    if (member.rank() == 0) return;
    pause_for(0.05);
    throw error(error_kind::data, "cannot save");
  };
  CHECK_THROWS_WITH(test::on_threads(2, body), "cannot save");
}

TEST_CASE("failure callbacks run once, whenever they were added, and not after their subscription") {
  for (const int ranks : {1, 3}) {
    const auto body = [](job& member) {
      monitor& watcher = monitor_of(member);
      std::atomic<int> calls{0};
      const subscription early = watcher.on_failure([&] { ++calls; });
      watcher.on_failure([&] { calls += 100; }).reset();
      if (member.size() > 1) side_channel(member).broadcast("");
      if (member.rank() == member.size() - 1) watcher.report(error(error_kind::data, "broken"));
      wait_for([&] { return calls != 0; });
      const subscription late = watcher.on_failure([&] { ++calls; });
      CHECK(calls == 2);
    };
    CHECK(test::contains(test::message_of([&] { test::on_threads(ranks, body); }), "broken"));
  }
}

TEST_CASE("ticks run even in a world of one, and what they throw fails the job") {
  const auto body = [](job& member) {
    monitor& watcher = monitor_of(member);
    CHECK(!watcher.started());
    const subscription ticks = watcher.on_tick([count = 0]() mutable {
      if (++count == 2) throw error(error_kind::system, "the device fell over");
    });
    wait_for([&] { return watcher.failed(); });
  };
  CHECK(test::contains(test::message_of([&] { test::on_threads(1, body); }), "the device fell over"));
}

TEST_CASE("verify_calls passes equal calls, and returns on no rank otherwise") {
  std::atomic<int> passed{0};
  const auto body = [&](job& member) {
    const side_channel everyone(member);
    log_barrier(everyone.group());
    everyone.group().verify_calls({});
    ++passed;
    if (member.rank() == 1) log_barrier(everyone.group());
    everyone.group().verify_calls({});
    ++passed;
  };
  const std::string message = test::message_of([&] { test::on_threads(3, body); });
  CHECK_MESSAGE(test::contains(message, "rank 1 called barrier"), message);
  CHECK(test::contains(message, "called check()"));
  CHECK(passed == 3);
}

TEST_CASE("an exchange whose parts come to more than its limit is refused before the last has arrived") {
  const auto body = [](job& member) {
    const side_channel everyone(member);
    if (member.rank() != 2) everyone.all_gather(std::string(std::size_t{39} << 20U, 'x'));
    wait_for([&] { return monitor_of(member).failed(); });
  };
  CHECK(test::contains(test::message_of([&] { test::on_threads(3, body); }), "more than 64 MiB"));
}

TEST_CASE("a control exchange has a deadline") {
  job_options options;
  options.quiet = true;
  options.timeout_seconds = 0.5;
  const auto body = [](job& member) {
    if (member.rank() == 0) side_channel(member).all_gather("");
    wait_for([&] { return monitor_of(member).failed(); });
  };
  CHECK(test::contains(test::message_of([&] { run_on_threads(2, options, body); }), "LOCKSTEP_TIMEOUT"));
}

TEST_CASE("a job that an exception destroys tells the others") {
  notifier mute;
  mute.silent = true;
  std::vector<rank_origin> origins = origins_of_threads(2, {}, mute);
  const auto start = [&](std::size_t rank) {
    return access::make<job>(std::in_place, std::make_unique<job_runtime>(std::move(origins[rank])));
  };
  const job first = start(0);
  try {
    const job second = start(1);
    throw std::runtime_error("unreported");
  } catch (const std::runtime_error&) {
    CHECK(test::contains(test::message_of([&] { side_channel(first).broadcast(""); }), "rank 1: left the job with"));
  }
}

}  // namespace lockstep::detail
