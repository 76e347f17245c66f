// Which waits across groups are a deadlock, and which only look like one.
#include <doctest/doctest.h>

#include "job/simulated_job.hpp"
#include "support/ranks.hpp"

namespace lockstep::detail {
namespace {

/// The host goes on, and the GPU is left with the call, which is `held_back` if an older one keeps it from starting.
void launch(const simulated_job::logs& group, std::size_t rank, bool held_back) {
  simulated_job::enter(group, rank);
  group[rank]->set_in_flight(0, group[rank]->last(), held_back);
  group[rank]->leave();
}

void post(const simulated_job& job, std::size_t rank, std::initializer_list<std::pair<operation, int>> messages) {
  std::vector<call> calls;
  for (const auto& [kind, peer] : messages) calls.push_back({{0, 8, 0, peer, kind}, {"pipe.cpp", 9}, 0, peer});
  job.world[rank]->enter(calls);
}

}  // namespace

TEST_CASE("a ring of waits through three groups is named within a second, without the rank that only waits behind it") {
  simulated_job job(4);
  simulated_job::enter(job.group_of({1, 2}, "A"), 1);
  simulated_job::enter(job.group_of({3, 2}, "B"), 2);
  simulated_job::enter(job.group_of({3, 1}, "C"), 3);
  job.enter(0, 8);
  const std::string found = job.beat_for(1);
  CHECK_MESSAGE(test::contains(found, "deadlock: "), found);
  CHECK(found.substr(std::min(found.find('\n'), found.size())) ==
        "\n  rank 1 waits for rank 2 in all_reduce(sum, 8 x uint8) at train.cpp:7 in A"
        "\n  rank 2 waits for rank 3 in all_reduce(sum, 8 x uint8) at train.cpp:7 in B"
        "\n  rank 3 waits for rank 1 in all_reduce(sum, 8 x uint8) at train.cpp:7 in C");
}

TEST_CASE("a chain of waits that ends at a rank that computes is no deadlock, and the deadline blames that rank") {
  simulated_job job;
  simulated_job::enter(job.group_of({0, 1}, "A"), 0);
  simulated_job::enter(job.group_of({1, 2}, "B"), 1);
  CHECK(job.beat_for(5) == "");
  CHECK(test::contains(job.beat(700), "rank 2: is running but has not arrived"));
}

TEST_CASE("a pipeline that waits for its last stage is no deadlock until that stage waits for the first") {
  constexpr int stages = 200;
  simulated_job job(stages);
  for (int rank = 0; rank + 1 < stages; ++rank)
    post(job, static_cast<std::size_t>(rank), {{operation::receive, rank + 1}});
  CHECK(job.beat_for(1) == "");
  post(job, stages - 1, {{operation::receive, 0}});
  CHECK(test::contains(job.beat_for(1), "and so on, round 200 ranks"));
}

TEST_CASE("a member that can move does not hide a later one that cannot, nor does that one hold up earlier calls") {
  for (const bool closes_cycle : {false, true}) {
    simulated_job job(5);
    const auto three = job.group_of({0, 1, 2}, "A");
    // Rank 1 has yet to make the first call, and waits for rank 4, which computes. Rank 2 has yet to make the second.
    simulated_job::enter(job.group_of({1, 4}, "B"), 1);
    for (const std::size_t rank : {0U, 2U}) simulated_job::enter(three, rank);
    three[2]->leave();
    if (closes_cycle) simulated_job::enter(three, 0);
    simulated_job::enter(job.group_of({0, 2}, "C"), 2);
    CHECK(test::contains(job.beat_for(1), "rank 0 waits for rank 2") == closes_cycle);
  }
}

TEST_CASE("a heartbeat tells of a send in as few bytes in a large group as in a small one") {
  const auto bytes_in_group_of = [](int size) {
    std::atomic<std::uint64_t> serials{0};
    call_log log({1, size, 0}, "", serials);
    call made{{0, 8, 0, 1, operation::send}, {"pipe.cpp", 9}, 0, 1};
    log.enter({&made, 1});
    return encode_status({{log.report().value()}, 0, {}}).size();
  };
  CHECK(bytes_in_group_of(4096) == bytes_in_group_of(2));
}

TEST_CASE("a thread that could still make the call leaves a cycle to the deadline") {
  simulated_job job(2);
  job.enter(0, 8);
  simulated_job::enter(job.group_of({0, 1}, "B"), 1);
  job.add_free_thread(1);
  CHECK(job.beat_for(5) == "");
  const std::string found = job.beat(700);
  CHECK(test::contains(found, "probable deadlock: "));
  CHECK(test::contains(found, "rank 1 waits for rank 0 in all_reduce(sum, 8 x uint8) at train.cpp:7 in B"));
}

TEST_CASE("a cycle that is seen only in old heartbeats is no deadlock") {
  simulated_job job(2);
  const auto other = job.group_of({0, 1}, "B");
  job.enter(0, 8);
  simulated_job::enter(other, 1);
  CHECK(job.beat_for(0.35) == "");
  for (const double now : {1, 2, 3}) CHECK(job.beat(now, 1) == "");
  job.enter(1, 8);
  simulated_job::enter(other, 0);
  CHECK(job.beat(4) == "");
  CHECK(job.beat(5) == "");
}

TEST_CASE("calls that two GPUs were given in opposite orders are a deadlock, whatever the threads do") {
  simulated_job job(2);
  const auto other = job.group_of({0, 1}, "B");
  for (const std::size_t rank : {0U, 1U}) {
    job.add_free_thread(rank);
    launch(rank == 0 ? job.world : other, rank, false);
    launch(rank == 0 ? other : job.world, rank, true);
  }
  CHECK(test::contains(job.beat_for(1), "a GPU runs the calls of all groups in the order of their launch"));
}

TEST_CASE("two sends that wait for each other are a deadlock, but not once the receives are posted with them") {
  simulated_job apart(2);
  simulated_job together(2);
  for (const int rank : {0, 1}) {
    post(apart, static_cast<std::size_t>(rank), {{operation::send, 1 - rank}});
    post(together, static_cast<std::size_t>(rank), {{operation::send, 1 - rank}, {operation::receive, 1 - rank}});
  }
  const std::string found = apart.beat_for(1);
  CHECK(test::contains(found, "send_receive\n  rank 0 waits for rank 1 in send(8 x uint8, peer 1) at pipe.cpp:9"));
  CHECK(together.beat_for(5) == "");
}

}  // namespace lockstep::detail
