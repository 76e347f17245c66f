#include "lockstep/data/batch_sampler.hpp"

#include <type_traits>

#include "data/support.hpp"
#include "lockstep/data/document_blocks.hpp"
#include "lockstep/data/pad_collate.hpp"

namespace data_test {

using lockstep::batch_sampler;

auto plain(std::uint64_t samples, std::size_t batch, lockstep::sampler_options options = {}) {
  return [=](place at) { return batch_sampler(at, samples, batch, options); };
}

TEST_CASE("batch_sampler uses each sample once, at any world size") {
  for (const std::uint64_t samples : indices{0, 1, 2, 7, 23}) {
    for (const std::size_t batch : indices{1, 5, 64}) {
      check_independent_of_ranks(plain(samples, batch, {3}));
      const steps epoch = joined(plain(samples, batch), 5);
      CHECK(sorted(flattened(epoch)) == up_to(samples));
      CHECK(epoch.size() == plain(samples, batch)({}).steps_per_epoch());
    }
  }
}

TEST_CASE("in order, a short last batch is kept, dropped or padded") {
  CHECK(joined(plain(5, 3, {0, false}), 2) == steps{{0, 1, 2}, {3, 4}});
  CHECK(joined(plain(5, 3, {0, false, true}), 2) == steps{{0, 1, 2}});
  CHECK(joined(plain(5, 3, {0, false, false, true}), 2) == steps{{0, 1, 2}, {3, 4, 0}});
  CHECK(joined(plain(2, 5, {0, false, false, true}), 4) == steps{{0, 1, 0, 1, 0}});
  check_independent_of_ranks(plain(23, 5, {1, true, true}));
  check_independent_of_ranks(plain(23, 5, {1, true, false, true}));

  indices padding;
  for (int rank = 0; rank < 3; ++rank) {
    padding.push_back(plain(3, 6, {0, true, false, true})({rank, 3}).epoch(0).begin()->padding());
  }
  CHECK(padding == indices{0, 1, 2});
}

TEST_CASE("an epoch resumes at another batch size") {
  const indices whole = flattened(joined(plain(50, 8), 2));
  CHECK(flattened(joined(plain(50, 7), 3, {0, 16})) == indices(whole.begin() + 16, whole.end()));
}

TEST_CASE("seeds and epochs give unrelated orders") {
  const steps orders{flattened(joined(plain(1000, 100, {0}), 1, {0, 0})),
                     flattened(joined(plain(1000, 100, {0}), 1, {1, 0})),
                     flattened(joined(plain(1000, 100, {1}), 1, {0, 0}))};
  for (std::size_t a = 0; a < 3; ++a) {
    int agreements = 0;
    for (std::size_t i = 0; i < 1000; ++i) agreements += orders[a][i] == orders[(a + 1) % 3][i] ? 1 : 0;
    CHECK(agreements < 8);
  }
}

TEST_CASE("five billion samples are shared out in constant memory") {
  static_assert(std::is_nothrow_copy_constructible_v<batch_sampler> && sizeof(batch_sampler) < 256);
  static_assert(std::is_trivially_copyable_v<batch_sampler::batch>);
  constexpr std::uint64_t samples = 5000000000;
  for (int rank = 0; rank < 8; ++rank) {
    const batch_sampler sampler(place{rank, 8}, samples, 512);
    const auto last = *sampler.epoch(0, samples - 512).begin();
    CHECK(sampler.epoch(0).begin()->size() == last.size());
    CHECK(sampler.steps_per_epoch() * last.size() == 625000000);
    CHECK(last.next_position() == lockstep::sampler_position{1, 0});
    const indices share = sorted({last.begin(), last.end()});
    CHECK(share.back() > UINT32_MAX);
    CHECK(share.back() < samples);
  }
}

TEST_CASE("batch_sampler refuses what it cannot do") {
  using doctest::Contains;
  CHECK_THROWS_WITH(plain(5, 0)({1, 2}), Contains("rank 1: the global batch size is 0"));
  CHECK_THROWS_WITH(plain(5, 2)({2, 2}), Contains("rank 2 of 2"));
  CHECK_THROWS_WITH(plain(UINT64_MAX, 2)({}), Contains("at most 2^63"));
  CHECK_THROWS_WITH(plain(5, 2, {0, true, true, true})({}), Contains("both drop and pad"));
  CHECK_THROWS_WITH(plain(5, 6, {0, true, true})({}), Contains("drop all 5 samples"));
  CHECK_THROWS_WITH(plain(5, 2)({}).epoch(0, 6), Contains("cannot resume after 6"));
}

TEST_CASE("documents are cut into blocks before they are dealt out") {
  const std::vector<int> lengths{3029, 0, 4514};
  const lockstep::document_blocks blocks(lengths, 1024);
  CHECK(lockstep::document_blocks(lengths, 1024, {true}).size() == 7);
  indices sizes;
  for (const std::uint64_t block : flattened(joined(plain(blocks.size(), 4), 3))) sizes.push_back(blocks.length(block));
  CHECK(sorted(sizes) == indices{375, 1024, 1024, 1024, 1024, 1024, 1024, 1024});

  steps pieces;
  for (const auto& piece : blocks.pieces(2)) pieces.push_back({piece.document, piece.offset, piece.length});
  CHECK(pieces == steps{{0, 2048, 981}, {2, 0, 43}});
  CHECK_THROWS_WITH(blocks.pieces(8), doctest::Contains("no block 8"));
  CHECK_THROWS_WITH(lockstep::document_blocks(std::vector<int>{1, -1}, 4), doctest::Contains("document 1 is -1"));
}

TEST_CASE("pad_collate makes a matrix") {
  const auto batch = lockstep::pad_collate<int>{-1, 2}(std::vector<std::vector<int>>{{1}, {}, {2, 3, 4}});
  CHECK(batch.values == std::vector<int>{1, -1, -1, -1, -1, -1, -1, -1, 2, 3, 4, -1});
  CHECK(batch.lengths == indices{1, 0, 3});
  CHECK(batch.width == 4);
  CHECK(batch.tokens == 4);
  CHECK(lockstep::pad_collate<int>{}(std::vector<std::vector<int>>{}).values.empty());
}

}  // namespace data_test
