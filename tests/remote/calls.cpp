// Calls: their values, order, nesting, failures, deadlines, limits and shutdown.
#include <array>
#include <atomic>
#include <complex>
#include <ctime>
#include <map>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "remote/support.hpp"
#include "support/sanitizers.hpp"
#include "support/warnings.hpp"

namespace remote_calls {
namespace {

using namespace test;  // NOLINT(*-using-namespace)
using lockstep::error_kind;
using world_type = lockstep::host::communicator;
using floats = std::vector<float>;

enum class colour : std::uint8_t { red, green };

/// Column-major, as a user's own type may be.
struct grid {
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<double> cells;
};

struct point {
  float x, y;
};

struct transition {
  std::string name = "unset";
  bool is_last = false;
  colour shade = colour::red;
  short digits[3] = {};  // NOLINT(*-avoid-c-arrays)
  std::vector<point> path;
  std::optional<grid> board;
  std::map<std::string, std::vector<std::string>> notes;
  std::pair<std::complex<float>, std::vector<bool>> rest;
  std::vector<transition> next;
};

}  // namespace
}  // namespace remote_calls

template <>
struct lockstep::tensor_traits<remote_calls::grid> {
  static tensor_view view(remote_calls::grid& t) {
    return host_view(t.cells.data(), t.cells.size()).with_shape({t.rows, t.columns}, {1, t.rows});
  }
  static void create(remote_calls::grid& t, const tensor_view& like) {
    t = {like.extent(0), like.size() / std::max<std::size_t>(like.extent(0), 1), std::vector<double>(like.size())};
  }
};

namespace remote_calls {
namespace {

namespace rpc = lockstep::detail::rpc;
[[maybe_unused]] const auto takes_int = [](remote::context& /*call*/, int /*number*/) {};
static_assert(rpc::narrows_arguments<decltype(takes_int), std::tuple<long>>);
static_assert(rpc::narrows_arguments<decltype(takes_int), std::tuple<float>>);
static_assert(!rpc::narrows_arguments<decltype(takes_int), std::tuple<short>>);

const remote::function<int(int, int)> add{"add"};
const remote::function<floats(const floats&)> echo{"echo"};
const remote::function<void(int)> note{"note"};
const remote::function<int()> held{"held"};

remote::registry basics() {
  remote::registry functions;
  functions.add(add, [](int a, int b) { return a + b; });
  functions.add(echo, [](const floats& values) -> const floats& { return values; });  // NOLINT(*-from-parameter)
  return functions;
}

floats counting(std::size_t size, int from) {
  floats values(size);
  std::iota(values.begin(), values.end(), static_cast<float>(from));
  return values;
}

TEST_CASE("every rank calls every rank at once, beside collectives, on shared_memory") {
  for (const int ranks : {1, 2, 5}) {
    shared_memory::run(ranks, [](world_type& world) {
      const remote::service service(world, basics());
      const int own = world.rank().value();
      for (const std::size_t size : {0U, 1U, 255U, 256U, 70'001U, 400'000U}) {
        const floats sent = counting(size, own);
        std::vector<remote::future<floats>> answers;
        answers.reserve(5);
        for (int peer = 0; peer < world.size(); ++peer)
          answers.push_back(service.call_async(lockstep::global_rank(peer), echo, sent));
        CHECK(world.sum(service.call(rank_0, add, own, 1)) == world.size() * (world.size() + 1) / 2);
        for (auto& each : answers) CHECK((each.get() == sent));
      }
    });
  }
}

TEST_CASE("structs, containers and a user's tensors arrive whole on shared_memory") {
  static const remote::function<transition(transition)> mirror{"mirror"};
  static const remote::function<std::string(lockstep::tensor_view)> look{"look"};
  shared_memory::run(2, [](world_type& world) {
    remote::registry functions;
    functions.add(mirror, [](transition given) { return given; });
    functions.add(look, [](const lockstep::tensor_view& view) {
      return lockstep::detail::concat(lockstep::detail::describe(view), " ends in ",
                                      static_cast<double*>(view.data())[599]);
    });
    const remote::service service(world, std::move(functions));
    const lockstep::global_rank other(1 - world.rank().value());

    transition sent{std::string(5000, 'x'),
                    true,
                    colour::green,
                    {1, 2, 3},
                    std::vector<point>(300, {1, 2}),
                    grid{20, 30, std::vector<double>(600, 0.5)},
                    {{std::string(2000, 'k'), {"", std::string("a\0b", 3)}}},
                    {{1, -1}, {true, false, true}},
                    {transition{}}};
    sent.board->cells.back() = 7;
    const transition back = service.call(other, mirror, sent);
    CHECK(back.name == sent.name);
    CHECK((back.is_last && back.shade == colour::green && back.digits[2] == 3));
    CHECK((back.path.size() == 300 && back.path.back().y == 2));
    CHECK((back.board->rows == 20 && back.board->columns == 30 && back.board->cells == sent.board->cells));
    CHECK((back.notes == sent.notes && back.rest == sent.rest));
    CHECK((back.next.size() == 1 && back.next[0].name == "unset" && !back.next[0].board));
    CHECK(service.call(other, look, lockstep::detail::view_of(*sent.board)) ==
          "fp64 [20, 30] with strides [1, 20] ends in 7");

    // A grid cannot hold a row-major tensor, or one of floats.
    const remote::function<void(grid)> as_grid{"as grid"};
    const remote::function<void(lockstep::tensor_view)> as_view{"as grid"};
    remote::registry second;
    second.add(as_grid, [](const grid& /*given*/) {});
    const remote::service other_service(world, std::move(second));
    const auto row_major = lockstep::host_view(sent.board->cells.data(), 600).with_shape({20, 30});
    CHECK_SAYS(error_of([&] { other_service.call(other, as_view, row_major); }).what(),
               "a tensor of fp64 [20, 30] arrived, but");
    const floats narrow(600);
    CHECK_SAYS(error_of([&] { other_service.call(other, as_view, lockstep::host_view(narrow.data(), 600)); }).what(),
               "fp32 [600] arrived");
    const auto cube = lockstep::host_view(sent.board->cells.data(), 600).with_shape({20, 30, 1}, {1, 20, 600});
    CHECK_NOTHROW(other_service.call(other, as_view, cube));
    CHECK_NOTHROW(other_service.call(other, as_grid, *sent.board));
  });
}

TEST_CASE("calls start in order and run once, and shutdown waits for them, on shared_memory") {
  shared_memory::run(3, [](world_type& world) {
    constexpr int calls = 1500;
    std::array<std::vector<int>, 3> seen;
    remote::registry functions;
    functions.add(note, [&](remote::context& call, int number) {
      seen.at(static_cast<std::size_t>(call.caller().value())).push_back(number);
    });
    remote::service service(world, std::move(functions));
    for (int number = 0; number < calls; ++number) service.call_async(rank_1, note, number);
    service.shutdown();
    std::vector<int> expected(world.rank() == 1 ? calls : 0);
    std::iota(expected.begin(), expected.end(), 0);
    for (const auto& each : seen) CHECK((each == expected));
    CHECK_SAYS(error_of([&] { service.call(rank_1, note, 0); }).what(), "has shut down");
  });
}

TEST_CASE("handlers call back through full windows on shared_memory") {
  static const remote::function<int(int)> descend{"descend"};
  static const remote::function<void(int)> relay{"relay"};
  shared_memory::run(2, [](world_type& world) {
    int relayed = 0;
    const lockstep::global_rank other(1 - world.rank().value());
    remote::registry functions;
    functions.add(descend, [other](remote::context& call, int left) {
      return left == 0 ? 0 : 1 + call.service().call(other, descend, left - 1);
    });
    functions.add(relay, [&](remote::context& call, int left) {
      ++relayed;
      if (left > 0) call.service().call_async(other, relay, left - 1);
    });
    remote::service service(world, std::move(functions));
    if (world.rank() == 0) {
      std::vector<remote::future<int>> answers(300);
      for (auto& each : answers) each = service.call_async(other, descend, 2);
      for (auto& each : answers) CHECK(each.get() == 2);
      CHECK(service.call(other, descend, 150) == 150);
      service.call_async(other, relay, 399);
    }
    service.shutdown();
    CHECK(relayed == 200);
  });
}

TEST_CASE("a server answers a batch larger than a window later, on shared_memory") {
  static const remote::function<int(int)> share_of_sum{"share of sum"};
  shared_memory::run(3, [](world_type& world) {
    std::vector<std::pair<remote::reply<int>, int>> batch;
    remote::registry functions;
    functions.add(share_of_sum, [&](remote::reply<int> answer, int value) {
      if (value == -1) return;
      if (value == -2) throw std::runtime_error("not that one");
      batch.emplace_back(std::move(answer), value);
      if (batch.size() < 600) return;
      for (const auto& [each, own] : batch) each.send(own * 1000 + each.caller().value());
      CHECK_SAYS(error_of([&] { batch[0].first.send(0); }).what(), "answered twice");
      batch.clear();
    });
    const remote::service service(world, std::move(functions));
    if (world.rank() == 0) return;
    CHECK_SAYS(error_of([&] { service.call(rank_0, share_of_sum, -1); }).what(), "dropped the remote::reply");
    CHECK_SAYS(error_of([&] { service.call(rank_0, share_of_sum, -2); }).what(), "not that one");
    std::vector<remote::future<int>> answers;
    answers.reserve(300);
    for (int value = 0; value < 300; ++value) answers.push_back(service.call_async(rank_0, share_of_sum, value));
    for (int value = 0; value < 300; ++value)
      CHECK(answers[static_cast<std::size_t>(value)].get() == value * 1000 + world.rank().value());
  });
}

TEST_CASE("a failed call names its rank and function, and the job goes on, on shared_memory") {
  static const remote::function<floats(int)> make{"make"};
  shared_memory::run(2, [](world_type& world) {
    remote::registry functions = basics();
    functions.add(make, [](int size) {
      return size < 0 ? throw std::out_of_range("no such size") : floats(static_cast<std::size_t>(size));
    });
    CHECK_SAYS(error_of([&] { functions.add(make, [](int) { return floats(); }); }).what(),
               "'make' is registered twice");
    remote::service_options small;
    small.largest_message_bytes = 100'000;
    const remote::service service(world, std::move(functions), small);
    if (world.rank() != 0) return;

    CHECK_THROWS_AS(service.call(rank_1, make, -1), remote::handler_error);
    CHECK(error_of([&] { service.call(rank_1, make, -1); }).what() ==
          std::string("rank 1: the remote function 'make' failed: no such size"));
    const lockstep::error unknown =
        error_of([&] { service.call(rank_1, remote::function<void(floats)>("ad"), floats(9000)); });
    CHECK((unknown.kind() == error_kind::mismatch && unknown.rank() == rank_1));
    CHECK_SAYS(unknown.what(), "has no remote function 'ad', which rank 0 called");
    CHECK_SAYS(unknown.what(), "It has 'add', 'echo', 'make'");
    CHECK_SAYS(error_of([&] { service.call(rank_1, remote::function<int(int, float)>("add"), 1, 2); }).what(),
               "rank 1: has registered 'add' as int32(int32, int32), but rank 0 called it as int32(int32, fp32)");
    CHECK_SAYS(error_of([&] { service.call(rank_1, echo, floats(25'000)); }).what(),
               "rank 0: the arguments of 'echo' come to 100008 bytes");
    CHECK_SAYS(error_of([&] { service.call(rank_1, make, 25'000); }).what(),
               "its result comes to 100008 bytes, and the limit is 100000");
    CHECK_SAYS(error_of([&] { service.call(rank_2, add, 1, 2); }).what(), "its service has 2 ranks");
    auto answer = service.call_async(rank_1, add, 1, 2);
    CHECK((answer.wait_for(100) && answer.ready()));
    CHECK(answer.get() == 3);
    CHECK_SAYS(error_of([&] { answer.get(); }).what(), "has taken its outcome");
  });
}

TEST_CASE("a late answer is harmless, and a fast caller is slowed, on shared_memory") {
  static const remote::function<floats()> late{"late"};
  shared_memory::run(2, [](world_type& world) {
    gate hold;
    std::atomic<int> notes{0};
    remote::registry functions = basics();
    functions.add(late, [&] { return hold.pass(), floats(300'000, 9); });
    functions.add(note, [&](int /*number*/) { ++notes; });
    remote::service service(world, std::move(functions));
    if (world.rank() == 0) {
      const lockstep::error missed = error_of([&] { service.call(rank_1, late.with_timeout(0.05)); });
      CHECK((missed.kind() == error_kind::timeout && missed.rank() == rank_1));
      CHECK_SAYS(missed.what(), "did not answer rank 0's call of 'late' within 0.05 s");
      CHECK_FALSE(service.call_async(rank_1, note, 0).wait_for(0.01));
      for (int number = 2; number < 256; ++number) service.call_async(rank_1, note, number);
      CHECK_SAYS(error_of([&] { service.call_async(rank_1, note.with_timeout(0.05), 0); }).what(),
                 "so it was not sent; 256 earlier calls");
    }
    world.barrier();
    hold.open();
    CHECK((service.call(rank_1, echo, counting(300'000, 1)) == counting(300'000, 1)));
    service.shutdown();
    CHECK(notes == (world.rank() == 1 ? 255 : 0));
  });
}

TEST_CASE("large calls are bounded by their bytes") {
  static const remote::function<void(floats)> swallow{"swallow"};
  on_threads(1, [](lockstep::job& job) {
    gate hold;
    remote::registry functions;
    functions.add(swallow, [&](const floats& /*values*/) { hold.pass(); });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    const floats large(std::size_t{8} << 20U);
    for (int call = 0; call < 2; ++call) service.call_async(rank_0, swallow, large);
    CHECK_SAYS(error_of([&] { service.call_async(rank_0, swallow.with_timeout(0.01), large); }).what(),
               "2 earlier calls");
    hold.open();
  });
}

TEST_CASE("calls that are answered later are bounded too") {
  on_threads(1, [](lockstep::job& job) {
    std::vector<remote::reply<void>> later;
    remote::registry functions;
    functions.add(note, [&](remote::reply<void> answer, int /*number*/) { later.push_back(std::move(answer)); });
    functions.add(held, [&] { return static_cast<int>(later.size()); });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    for (int number = 1; number < 16'384; ++number) service.call_async(rank_0, note, number);
    CHECK(service.call(rank_0, held) == 16'383);
    const remote::reply<void> first = later[0];
    service.call_async(rank_0, note, 0);
    CHECK_SAYS(error_of([&] { service.call_async(rank_0, note.with_timeout(0.01), 0); }).what(), "16384 earlier calls");
    first.send();
    CHECK(service.call(rank_0, held) == 16'384);
    for (std::size_t at = 1; at < later.size(); ++at) later[at].send();
  });
}

TEST_CASE("a handler that waits for room sends its arguments as they were") {
  static const remote::function<void(floats)> take{"take"};
  static const remote::function<void()> pass_state_on{"pass state on"};
  gate hold;
  floats taken;
  on_threads(2, [&](lockstep::job& job) {
    floats state(1000, 1);
    remote::registry functions;
    functions.add(take, [&](floats values) { hold.pass(), taken = std::move(values); });
    functions.add(pass_state_on, [&](remote::context& call) {
      for (int number = 0; number <= 256; ++number) call.service().call_async(rank_1, take, state);
    });
    functions.add(note, [&](int /*number*/) { state.assign(1000, 2); });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    if (job.rank() != 0) return;
    service.call_async(rank_0, pass_state_on);
    service.call(rank_0, note, 0);
    hold.open();
  });
  CHECK((taken == floats(1000, 1)));
}

TEST_CASE("a lock that is held across a call is named, and harmless where handlers may overlap") {
  for (const int allowed : {1, 2}) {
    std::atomic<int> entered{0};
    const auto body = [&](lockstep::job& job) {
      std::mutex own;
      remote::registry functions;
      functions.add(held, [&] { return eventually([&] { return entered > allowed; }) ? 1 : 0; });
      functions.add(note, [&](remote::context& call, int /*number*/) {
        ++entered;
        const std::lock_guard lock(own);
        call.service().call(rank_1, held);
      });
      const remote::service service(lockstep::host::connect(job), std::move(functions), {100, allowed});
      for (int number = 0; job.rank() == 0 && number <= allowed; ++number) service.call_async(rank_0, note, number);
    };
    const std::string cause = message_of([&] { on_threads(2, body, allowed == 1 ? 3 : ample_timeout); });
    CHECK_MESSAGE(contains(cause, "rank 0: a handler cannot go on from its remote call") == (allowed == 1), cause);
    CHECK(cause.empty() == (allowed == 2));
  }
}

TEST_CASE("handlers overlap only as far as they are allowed, whatever threads call") {
  for (const int allowed : {1, 3}) {
    std::atomic<int> running{0};
    std::atomic<int> most{0};
    on_threads(2, [&](lockstep::job& job) {
      remote::registry functions;
      functions.add(note, [&](int number) {
        const int now = ++running;
        for (int seen = most; now > seen && !most.compare_exchange_weak(seen, now);) {
        }
        if (number == 0) eventually([&] { return most == allowed; });
        --running;
      });
      remote::service_options chosen;
      chosen.concurrent_handlers = allowed;
      const remote::service service(lockstep::host::connect(job), std::move(functions), chosen);
      std::array<std::thread, 4> callers;
      for (auto& each : callers) {
        each = std::thread([&] {
          for (int number = 0; number < 100; ++number) service.call(rank_1, note, number);
        });
      }
      for (auto& each : callers) each.join();
    });
    CHECK(most == allowed);
  }
}

TEST_CASE("a service of a group knows its ranks by their place there") {
  on_threads(4, [](lockstep::job& job) {
    const auto odd_or_even = lockstep::host::connect(job).split(job.rank().value() % 2);
    remote::registry functions;
    functions.add(held, [&] { return job.rank().value(); });
    const remote::service service(odd_or_even, std::move(functions));
    CHECK(service.call(rank_1, held) == 2 + job.rank().value() % 2);
    CHECK(error_of([&] { service.call(rank_1, add, 1, 2); }).rank()->value() == 2 + job.rank().value() % 2);
  });
}

TEST_CASE("ranks that differ in a signature fail the job as their service starts") {
  const std::string cause = message_of([] {
    on_threads(3, [](lockstep::job& job) {
      remote::registry functions;
      if (job.rank() == 0) functions.add(remote::function<void(point)>("move"), [](point /*to*/) {});
      if (job.rank() == 2) functions.add(remote::function<void(floats)>("move"), [](const floats& /*to*/) {});
      const remote::service service(lockstep::host::connect(job), std::move(functions));
    });
  });
  CHECK_SAYS(cause, "point{fp32, fp32}) on rank 0, but void(vector<fp32>) on rank 2");
}

TEST_CASE("a rank that throws fails its callers with its cause") {
  std::string seen;
  const std::string cause = message_of([&] {
    on_threads(2, [&](lockstep::job& job) {
      std::optional<remote::reply<int>> never;
      gate called;
      remote::registry functions;
      functions.add(held, [&](remote::reply<int> answer) { never = answer, called.open(); });
      const remote::service service(lockstep::host::connect(job), std::move(functions));
      if (job.rank() == 1) {
        called.pass();
        throw std::runtime_error("the disk is full");
      }
      seen = error_of([&] { service.call(rank_1, held); }).what();
    });
  });
  CHECK(cause == "the disk is full");
  CHECK_SAYS(seen, "rank 1: the disk is full");
}

TEST_CASE("an exception that has to wait for a handler is still printed") {
  gate called;
  gate job_failed;
  const std::string printed = printed_by(2, [&](lockstep::job& job) {
    remote::registry functions;
    functions.add(held, [&] { return called.open(), job_failed.pass(), 0; });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    if (job.rank() == 1) {
      called.pass();
      throw std::runtime_error("the disk is full");
    }
    error_of([&] { service.call(rank_1, held); });
    job_failed.open();
  });
  CHECK_SAYS(printed, "rank 1: its exception was: the disk is full");
  CHECK_SAYS(printed, "its call of 'held' was open on the rank that was lost");
}

TEST_CASE("a server outlasts the job's deadline, but a collective that waits for it is a deadlock") {
  const auto outlast = [](lockstep::job& job) {
    const remote::service service(lockstep::host::connect(job), basics());
    if (job.rank() == 0) return;
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(4600));
    // Any thread that polled would take many times as much.
    CHECK(std::clock() - before < CLOCKS_PER_SEC / 2);
    CHECK(service.call(rank_0, add, 1, 2) == 3);
  };
  on_threads(2, outlast, 4);
  const auto deadlock = [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const remote::service service(world, basics());
    if (job.rank() == 1) world.barrier();
  };
  const std::string cause =
      message_of([&] { on_threads(2, deadlock, deadlocks_wait_for_timeout ? 4 : ample_timeout); });
  CHECK_SAYS(cause, "deadlock");
  CHECK_SAYS(cause, "the shutdown of a remote::service");
}

TEST_CASE("a failure that nobody takes is printed once") {
  const std::string printed = printed_by(2, [](lockstep::job& job) {
    remote::registry functions;
    functions.add(note, [](int /*number*/) { throw std::runtime_error("the buffer is full"); });
    functions.add(held, [](remote::context& call) { return call.service().shutdown(), 0; });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    for (int number = 0; job.rank() == 0 && number < 5; ++number) service.call_async(rank_1, note, number);
    CHECK_SAYS(error_of([&] { service.call(rank_1, held); }).what(), "a handler cannot shut its own service down");
  });
  CHECK_MESSAGE(
      occurrences(
          printed,
          "dropped the future of a call that failed: rank 1: the remote function 'note' failed: the buffer is full") ==
          1,
      printed);
}

}  // namespace
}  // namespace remote_calls
