// Remote objects, and the count of their handles.
#include <algorithm>
#include <atomic>
#include <random>
#include <vector>

#include "lockstep/detail/remote/object_table.hpp"
#include "remote/support.hpp"

namespace remote_objects {
namespace {

using namespace test;  // NOLINT(*-using-namespace)
using world_type = lockstep::host::communicator;

struct counter {
  int add(int more) { return total += more; }

  int total = 0;
  std::string name;
};

using counter_handle = remote::handle<counter>;

const remote::function<counter_handle(int, std::string)> make_counter{"make counter"};
const remote::method<counter, int(int)> add_to{"counter.add"};
const remote::function<counter_handle(counter_handle, int)> pass_on{"pass on"};
const remote::function<counter_handle()> make_watched{"make watched"};
const remote::function<int()> count_alive{"count alive"};

remote::registry counters(std::atomic<int>& alive) {
  remote::registry functions;
  functions.add_constructor(make_counter);
  functions.add(add_to, &counter::add);
  functions.add(pass_on, [](remote::context& call, const counter_handle& given, int hops) {
    given.call(add_to, 1);
    const remote::service& own = call.service();
    return hops == 0 ? given
                     : own.call(lockstep::global_rank((own.rank().value() + 1) % own.size()), pass_on, given, hops - 1);
  });
  functions.add(make_watched, [&alive](remote::context& call) {
    ++alive;
    return call.service().share(std::shared_ptr<counter>(new counter, [&alive](counter* gone) {
      delete gone;
      --alive;
    }));
  });
  functions.add(count_alive, [&alive] { return alive.load(); });
  return functions;
}

TEST_CASE("an object is made, called, passed on and fetched on shared_memory") {
  shared_memory::run(3, [](world_type& world) {
    std::atomic<int> alive{0};
    remote::registry functions = counters(alive);
    if (world.rank() == 1) functions.add_fetch<counter>();
    const remote::service service(world, std::move(functions));
    const counter_handle made = service.call(rank_1, make_counter, 10, "ten");
    CHECK(made.owner().value() == 1);
    CHECK(made.call(add_to, 5) == 15);
    CHECK(service.call(rank_2, pass_on, made, 6) == made);
    const counter copy = made.fetch();
    CHECK((copy.total == 22 && copy.name == "ten"));
    if (world.rank() == 1) {
      CHECK(made.local()->total == 22);
    } else {
      CHECK_SAYS(error_of([&] { made.local(); }).what(), "an object of rank 1's");
    }
    CHECK_SAYS(error_of([&] { service.call(rank_0, make_counter, 0, "").fetch(); }).what(),
               "call registry::add_fetch there");
    CHECK_SAYS(error_of([] { counter_handle().call(add_to, 1); }).what(), "an empty remote::handle");
  });
}

TEST_CASE("an object goes with its last handle, wherever that is, on shared_memory") {
  static const remote::function<void(counter_handle)> keep{"keep"};
  static const remote::function<counter_handle()> late{"late handle"};
  shared_memory::run(3, [](world_type& world) {
    std::atomic<int> alive{0};
    counter_handle kept;
    std::optional<remote::reply<counter_handle>> overdue;
    remote::registry functions = counters(alive);
    functions.add(keep, [&](counter_handle given) {
      kept = std::move(given);
      if (overdue) std::exchange(overdue, {})->send(std::exchange(kept, {}));
    });
    functions.add(late, [&](remote::reply<counter_handle> answer) { overdue = answer; });
    remote::service service(world, std::move(functions));
    const auto none_is_left = [&] { return eventually([&] { return service.call(rank_1, count_alive) == 0; }); };
    if (world.rank() == 0) {
      service.call(rank_2, keep, service.call(rank_1, make_watched));
      CHECK(service.call(rank_1, count_alive) == 1);
      CHECK(service.call(rank_1, count_alive) == 1);
      service.call(rank_2, keep, {});
      CHECK(none_is_left());

      // Handles in messages that nobody reads.
      error_of([&] {
        service.call(rank_2, remote::function<void(counter_handle)>("unknown"), service.call(rank_1, make_watched));
      });
      service.call_async(rank_1, make_watched);
      error_of([&] { service.call(rank_2, late.with_timeout(0.01)); });
      service.call(rank_2, keep, service.call(rank_1, make_watched));
      CHECK(none_is_left());

      // A method keeps its object.
      auto answer = service.call(rank_1, make_watched).call_async(add_to, 4);
      CHECK(answer.get() == 4);
      service.call(rank_2, keep, service.call(rank_1, make_watched));
    }
    service.shutdown();
    CHECK(alive == 0);
    if (kept) CHECK_SAYS(error_of([&] { kept.call(add_to, 1); }).what(), "has shut down");
  });
}

TEST_CASE("the count frees an object only after its last release, in any order") {
  namespace rpc = lockstep::detail::rpc;
  std::mt19937 random(17);
  for (int round = 0; round < 300; ++round) {
    rpc::object_table table;
    const std::uint64_t object = table.add({std::make_shared<int>(), &typeid(int)});
    std::vector<rpc::release_record> handles{{object, 0, 0}};
    for (auto left = random() % 40; left > 0; --left) {
      rpc::release_record& copied = handles[random() % handles.size()];
      ++copied.copies;
      handles.push_back({object, copied.generation + 1, 0});
    }
    std::shuffle(handles.begin(), handles.end(), random);
    for (const rpc::release_record& each : handles)
      REQUIRE((table.release(each) != nullptr) == (&each == &handles.back()));
  }
}

}  // namespace
}  // namespace remote_objects
