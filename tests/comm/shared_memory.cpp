#include "comm/transport_suite.hpp"
#include "support/host_backend.hpp"

LOCKSTEP_TRANSPORT_SUITE(test::shared_memory)

TEST_CASE("the allocator reuses and joins freed ranges <test::shared_memory>") {
  test::shared_memory::run(3, [](lockstep::host::communicator& world) {
    lockstep::host::allocator<float> allocator(world);
    using shared_vector = std::vector<float, lockstep::host::allocator<float>>;
    test::random_stream sizes(1);
    std::vector<shared_vector> kept(8, shared_vector(allocator));
    for (int round = 0; round < 40; ++round) {
      const std::size_t index = sizes.below(kept.size());
      // Some outgrow the first chunk, so that peers must map more.
      const std::size_t size = round == 20 ? 9'000'000 : 1 + sizes.below(50'000);
      kept[index] = shared_vector(size, static_cast<float>(index), allocator);
      world.all_reduce(kept[index], lockstep::reduce_op::sum);
    }
    for (std::size_t index = 0; index < kept.size(); ++index) {
      if (kept[index].empty()) continue;
      CHECK(kept[index].front() == static_cast<float>(3 * index));
      CHECK(kept[index].back() == static_cast<float>(3 * index));
    }
    if (const auto heap = lockstep::detail::shm::heap_of(lockstep::detail::comm_of(world))) {
      kept.clear();
      const shared_vector again(8'000'000, allocator);
      CHECK(heap->locate(again.data()) == std::uint64_t{1} << 48U);
    }
  });
}

TEST_CASE("the allocator refuses more than the host has, and takes none of it <test::shared_memory>") {
  test::shared_memory::run(2, [](lockstep::host::communicator& world) {
    // Threads get ordinary memory, which the system's allocator judges.
    if (!lockstep::detail::shm::heap_of(lockstep::detail::comm_of(world))) return;
    lockstep::host::allocator<char> allocator(world);
    const std::size_t too_much = std::max(std::size_t{1} << 40U, 2 * lockstep::detail::memory_left());
    for (int round = 0; round < 200; ++round) CHECK_THROWS_AS(allocator.allocate(too_much), std::bad_alloc);
    CHECK(test::contains(test::message_of([&] { allocator.allocate(too_much); }), "are left on this host"));
    CHECK(std::vector<char, lockstep::host::allocator<char>>(40 << 20, 'x', allocator).back() == 'x');
  });
}

TEST_CASE("a fragmented heap gives each block the smallest gap that fits, and joins all gaps again") {
  constexpr std::uint64_t blocks = 40'000;
  lockstep::detail::shm::free_ranges ranges;
  ranges.add(0, 4 * blocks);
  std::uint64_t misplaced = 0;
  for (std::uint64_t block = 0; block < 2 * blocks; ++block) misplaced += ranges.take(1) != block ? 1U : 0U;
  for (std::uint64_t block = 0; block < blocks; ++block) ranges.add(2 * block, 1);
  for (std::uint64_t block = 0; block < blocks; ++block) misplaced += ranges.take(2) != 2 * (blocks + block) ? 1U : 0U;
  CHECK(misplaced == 0);
  CHECK(!ranges.has_room_for(2));
  for (std::uint64_t block = 0; block < blocks; ++block) {
    ranges.add(2 * (blocks + block), 2);
    ranges.add(2 * block + 1, 1);
  }
  CHECK(ranges.take(4 * blocks) == 0);
}

TEST_CASE("a rank's share of the staging does not grow with the ranks, whose results stay right") {
  using lockstep::detail::shm::segment;
  CHECK(segment::control_bytes(256) / 256 <= segment::control_bytes(16) / 16);
  CHECK(segment::control_bytes(1024) / 1024 <= std::size_t{705} << 10U);
  // An all-to-all goes through the slots even between threads, here in several pieces.
  constexpr int ranks = 21;
  constexpr std::size_t each = 7000;
  test::on_threads(ranks, [](lockstep::job& job) {
    std::vector<int> out(ranks * each);
    std::vector<int> in(out.size());
    std::vector<int> expected(out.size());
    const auto rank = static_cast<std::size_t>(job.rank().value());
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = static_cast<int>(rank * out.size() + i);
      expected[i] = static_cast<int>(i / each * out.size() + rank * each + i % each);
    }
    lockstep::host::connect(job).all_to_all(out, in);
    CHECK((in == expected));
  });
}
