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
