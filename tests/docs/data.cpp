// The snippets of docs/data.md.
#include <doctest/doctest.h>

#include <numeric>

#include "cuda/standin/backend.hpp"
#include "lockstep/cuda/loader.hpp"

namespace data_page {

/// Sample i is i tokens, each of them i.
const std::vector<int> dataset{1, 2, 3, 4, 5};
std::vector<int> tokenize(int sample) { return std::vector<int>(static_cast<std::size_t>(sample), sample); }

TEST_CASE("the snippets on data give the mean over samples, and over tokens") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> value(1);
    std::vector<float> gradient(1);
    lockstep::parameters parameters;
    parameters.add("value", value, gradient);
    lockstep::data_parallel replica(world, parameters);
    const std::uint64_t epoch = 0;

    const auto add_gradient = [&](int sample) { gradient[0] += static_cast<float>(sample); };
    lockstep::batch_sampler sampler(world, dataset.size(), /*global batch*/ 512);
    for (const auto& batch : sampler.epoch(epoch)) {
      for (const std::uint64_t index : batch) add_gradient(dataset[index]);  // this rank's samples
      replica.synchronize(lockstep::sum_over(batch.size()));
    }
    CHECK(gradient[0] == doctest::Approx(3));

    const auto forward_backward = [&](const std::vector<int>& tokens, const auto& lengths, std::size_t /*width*/) {
      gradient[0] = std::accumulate(tokens.begin(), tokens.end(), 0.0F) /
                    static_cast<float>(std::accumulate(lengths.begin(), lengths.end(), std::uint64_t{0}));
    };
    auto fetch = [&](std::uint64_t index) { return tokenize(dataset[index]); };
    lockstep::loader loader(job, sampler.epoch(epoch), fetch, lockstep::pad_collate<int>{/*padding*/ 0});
    for (auto& [batch, data] : loader) {
      forward_backward(data.values, data.lengths, data.width);
      replica.synchronize(lockstep::mean_over(data.tokens));
    }
    CHECK(gradient[0] == doctest::Approx(55.0 / 15));
  });
}

TEST_CASE("the snippet on blocks gives the blocks that its comment says") {
  test::on_threads(1, [](lockstep::job& world) {
    const std::vector<int> document_lengths{3029, 4514};
    const std::uint64_t index = 7;
    std::vector<std::uint64_t> appended;
    const auto append_tokens = [&](auto... piece) { appended = {piece...}; };
    lockstep::document_blocks blocks(document_lengths, 1024);  // {3029, 4514}: seven full blocks and one of 375
    lockstep::batch_sampler sampler(world, blocks.size(), 32);
    for (const auto& piece : blocks.pieces(index)) append_tokens(piece.document, piece.offset, piece.length);
    CHECK(sampler.samples() == 8);
    CHECK(appended == std::vector<std::uint64_t>{1, 4514 - 375, 375});
  });
}

TEST_CASE("the snippet on the CUDA loader gives tensors on the GPU") {
  test::standin_backend::run(1, [](lockstep::cuda::communicator& world) {
    const auto fetch = [](std::uint64_t index) { return tokenize(dataset[index]); };
    lockstep::loader loader(world.job(), lockstep::batch_sampler(world, 5, 1).epoch(0), fetch,
                            lockstep::pad_collate<int>{});
    std::size_t tokens = 0;
    const auto train = [&](const lockstep::tensor_view& values, const lockstep::tensor_view& lengths,
                           std::size_t width) {
      CHECK(values.memory() == lockstep::memory_kind::cuda);
      tokens += lengths.size() * width;
    };
    lockstep::cuda::loader on_gpu(world, loader, [](auto& data) { return std::tie(data.values, data.lengths); });
    for (auto& [batch, data, tensors] : on_gpu) train(tensors[0], tensors[1], data.width);  // both are on the GPU
    CHECK(tokens == 15);
  });
}

}  // namespace data_page
