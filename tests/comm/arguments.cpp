// Layouts that do not fit, threads that share a communicator, and inputs that differ.
#include <doctest/doctest.h>

#include <atomic>
#include <thread>

#include "support/host_backend.hpp"
#include "support/warnings.hpp"

namespace argument_tests {

using extents = std::vector<std::size_t>;
using lockstep::detail::part_fit;

/// A view with no memory, whose first axis is the fastest if `by_columns`.
lockstep::tensor_view shaped(const extents& shape, bool by_columns = false, float* data = nullptr) {
  extents strides;
  std::size_t size = 1;
  for (const std::size_t extent : shape) strides.push_back(std::exchange(size, size * extent));
  const lockstep::tensor_view flat = lockstep::host_view(data, size);
  return by_columns ? flat.with_shape(shape, strides) : flat.with_shape(shape);
}

TEST_CASE("a part fits a whole that is joined along its outermost axis") {
  const auto fit = [](const extents& part, bool part_by_columns, const extents& whole, bool whole_by_columns) {
    return lockstep::detail::fit_of(shaped(part, part_by_columns), shaped(whole, whole_by_columns));
  };
  for (const extents& whole : {extents{4, 3}, extents{2, 2, 3}, extents{12}, extents{2, 6}, extents{3, 4}}) {
    const bool joins_columns = whole == extents{2, 6};
    CHECK(fit({2, 3}, false, whole, false) == (joins_columns ? part_fit::doubtful : part_fit::agrees));
  }
  for (const extents& whole : {extents{2, 6}, extents{2, 3, 2}, extents{6, 2}}) {
    CHECK(fit({2, 3}, true, whole, true) == part_fit::agrees);
  }
  CHECK(fit({3}, true, {3, 2}, true) == part_fit::agrees);
  CHECK(fit({3, 1}, true, {3, 5}, true) == part_fit::agrees);
  CHECK(fit({6}, true, {3, 4}, true) == part_fit::agrees);
  CHECK(fit({2, 3}, true, {6, 2}, false) == part_fit::agrees);  // the transpose, on purpose

  CHECK(fit({2, 3}, true, {4, 3}, false) == part_fit::differs);
  CHECK(fit({2, 3}, true, {2, 2, 3}, false) == part_fit::differs);
  CHECK(fit({2, 3}, false, {2, 6}, true) == part_fit::differs);
  CHECK(fit({2, 3}, true, {4, 3}, true) == part_fit::doubtful);
  CHECK(fit({2, 3}, true, {12}, false) == part_fit::doubtful);
  CHECK(fit({3}, false, {2, 3}, true) == part_fit::doubtful);
}

TEST_CASE("a transposed part is refused by a row-major whole, and goes into a flat one with a warning") {
  const std::string printed = test::printed_by(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> mine{0, 1, 2, 3, 4, 5};
    std::vector<float> all(12, -1);
    const lockstep::tensor_view transposed = shaped({2, 3}, true, mine.data());
    const lockstep::tensor_view rows = shaped({4, 3}, false, all.data());
    const lockstep::global_rank self = world.rank();
    for (const auto& call : std::vector<std::function<void()>>{
             [&] { world.all_gather(transposed, rows); }, [&] { world.gather(transposed, rows, self); },
             [&] { world.scatter(rows, transposed, self); },
             [&] { world.reduce_scatter(rows, transposed, lockstep::reduce_op::sum); },
             [&] { world.all_to_all(transposed, shaped({2, 3}, false, all.data())); }}) {
      CHECK(test::contains(test::message_of(call), "copy one of them into the other's layout"));
    }
    CHECK(all == std::vector<float>(12, -1));
    for (int call = 0; call < 2; ++call) world.all_gather(transposed, all);
    CHECK(all == std::vector<float>{0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 5});
  });
  CHECK_MESSAGE(test::occurrences(printed, "rank 1: all_gather puts parts one after another") == 1, printed);
}

TEST_CASE("two threads on one communicator end the job, and on one each they work") {
  for (const bool shares : {true, false}) {
    const std::string printed = test::printed_by(2, [&](lockstep::job& job) {
      const auto first = lockstep::host::connect(job);
      const auto second = shares ? first : lockstep::host::connect(job);
      std::atomic<int> wrong{0};
      const auto work = [&](const lockstep::host::communicator& world, double term) {
        test::message_of([&] {
          for (int call = 0; call < 200 || shares; ++call) wrong += world.sum(term) == 2 * term ? 0 : 1;
        });
      };
      std::thread other(work, second, 1000);
      work(first, 1);
      other.join();
      CHECK((shares || wrong == 0));
    });
    CHECK_MESSAGE(test::contains(printed, "two threads use one communicator at once") == shares, printed);
    CHECK(test::contains(printed, "failed") == shares);
  }
}

TEST_CASE("threads that take turns on one communicator get a warning, and one that hands over does not") {
  for (const bool stays : {true, false}) {
    const std::string printed = test::printed_by(2, [&](lockstep::job& job) {
      const auto world = lockstep::host::connect(job);
      std::atomic<int> turn{0};
      const auto work = [&](int first, int end) {
        for (int own = first; own < end; own += 2) {
          while (turn != own) std::this_thread::yield();
          world.barrier();
          ++turn;
        }
      };
      std::thread other(work, 1, stays ? 20 : 2);
      work(0, stays ? 20 : 4);
      other.join();
    });
    CHECK_MESSAGE(test::occurrences(printed, "two threads take turns") == (stays ? 1 : 0), printed);
  }
}

TEST_CASE("require_same names the rank that is the odd one out") {
  const auto failure_with = [](int odd_rank, const auto& usual, const auto& odd) {
    return test::message_of([&] {
      test::on_threads(3, [&](lockstep::job& job) {
        const auto world = lockstep::host::connect(job);
        world.require_same("the labels", usual);
        world.require_same("the input", job.rank() == odd_rank ? odd : usual);
      });
    });
  };
  CHECK(test::contains(failure_with(0, 60000, 10000), "rank 0: differs from rank 1 in the input: it has '10000'"));
  CHECK(test::contains(failure_with(2, std::string("a.csv"), std::string("b.csv")), "rank 2: differs from rank 0"));
  std::vector<float> large(3'000'000);
  large[5] = 1;
  std::vector<float> reordered = large;
  std::swap(reordered[5], reordered.back());
  CHECK(test::contains(failure_with(1, large, reordered), "rank 1: differs from rank 0 in the input"));
  CHECK(failure_with(-1, large, reordered).empty());
}

}  // namespace argument_tests
