// The snippets of docs/embeddings.md. Each rank has one sample, whose gradient is 1 in row 3.
#include <doctest/doctest.h>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace embeddings_page {

constexpr std::uint64_t rows = 4;
constexpr std::size_t width = 1;
const std::vector<int> batch{0};
const std::vector<int> indices{3};

void update(std::vector<float>& table, const lockstep::tensor_view& touched, const lockstep::tensor_view& values,
            std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    table[static_cast<const std::uint64_t*>(touched.data())[i]] -= static_cast<const float*>(values.data())[i];
  }
}

void forward_backward(const std::vector<float>& looked_up, std::vector<float>& gradients) {
  gradients = {looked_up[0] + 1};
}

TEST_CASE("the snippet on sparse rows updates the touched row") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> table(rows);
    const std::vector<float> gradients{1};
    lockstep::sparse_reducer reducer(world, "words", rows, width);
    // Each step, with one gradient row for each index:
    lockstep::sparse_rows merged = reducer.reduce(indices, gradients, lockstep::mean_over(batch.size()));
    update(table, merged.indices, merged.values, merged.count);  // your code; the same bits on every rank
    CHECK(table == std::vector<float>{0, 0, 0, -1});
  });
}

TEST_CASE("the snippets on sharded tables update the same row, and resume as a replicated table") {
  const test::scratch_folder folder;
  test::on_threads(2, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> looked_up(1);
    std::vector<float> gradients;
    lockstep::sharded_table table(world, "words", rows, width);
    std::vector<float> shard(table.local_rows() * width);  // row i here is row table.global_row(i)
    // Each step:
    table.lookup(shard, indices, looked_up);
    forward_backward(looked_up, gradients);  // your code
    lockstep::sparse_rows own = table.reduce(gradients, lockstep::mean_over(batch.size()));
    update(shard, own.indices, own.values, own.count);  // your code; indices are rows of the shard

    lockstep::checkpoint state(world, folder.path());
    state.add_rows({"words", shard},
                   {rows, width, /*first*/ table.global_row(0), /*step*/ std::uint64_t(world.size())});
    state.save();

    std::vector<float> whole(rows);
    lockstep::checkpoint replicated(world, folder.path());
    replicated.add({"words", whole});
    CHECK(replicated.load());
    CHECK(whole == std::vector<float>{0, 0, 0, -1});
  });
}

}  // namespace embeddings_page
