// Run by tests/libtorch/run, which first has ddp_oracle.py write the file that $DDP_RECORD names.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "libtorch/support.hpp"
#include "lockstep/adapters/libtorch_sampler.hpp"

namespace {

struct awkward_model : torch::nn::Module {
  torch::nn::Embedding words = register_module("words", torch::nn::Embedding(11, 4));
  torch::nn::Embedding places =
      register_module("places", torch::nn::Embedding(torch::nn::EmbeddingOptions(50, 4).sparse(true)));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  torch::nn::Linear frozen = register_module("frozen", torch::nn::Linear(4, 4));
  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(4, 4));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(4, 4));
  torch::Tensor head = register_parameter("head", words->weight);

  awkward_model() {
    for (torch::Tensor& parameter : frozen->parameters()) parameter.requires_grad_(false);
  }

  torch::Tensor loss(const torch::Tensor& tokens, bool use_rare) {
    const torch::Tensor x = frozen(norm(words(tokens) + places(tokens * 3))).tanh();
    return torch::cross_entropy_loss((use_rare ? rare(x) : x).matmul(head.t()), tokens.flip(0));
  }
};

c10::impl::GenericDict ddp_record() {
  const char* path = std::getenv("DDP_RECORD");
  REQUIRE(path != nullptr);
  std::ifstream file(path, std::ios::binary);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toGenericDict();
}

struct numbers : torch::data::datasets::Dataset<numbers, std::size_t> {
  std::size_t get(std::size_t index) override { return index; }
  std::optional<std::size_t> size() const override { return 23; }
};

struct second_of_two {
  static int rank() { return 1; }
  static int size() { return 2; }
};

}  // namespace

TEST_CASE("gradients and buffers are DDP's, with tied, sparse, frozen and unused weights, after accumulating") {
  const auto record = ddp_record();
  const auto recorded = [&](const std::string& name) { return record.at(name).toTensor(); };
  test::on_threads(2, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    awkward_model model;
    if (world.rank() == 0) {
      for (const auto& item : model.named_parameters()) item.value().detach().copy_(recorded(item.key()));
    }
    lockstep::data_parallel_options options;
    options.bucket_bytes = 64;
    lockstep::libtorch::distributed_module distributed(world, model, options);

    const torch::Tensor tokens = recorded("tokens")[world.rank().value()];
    model.loss(tokens[0], false).backward();
    distributed.backward(model.loss(tokens[1], world.rank() == 0), lockstep::mean_over(12));
    distributed.replica().synchronize_buffers(lockstep::buffer_mode::copy);

    int compared = 0;
    for (const auto& item : model.named_parameters()) {
      INFO(item.key());
      const std::string name = "grad " + (item.key() == "words.weight" ? "head" : item.key());
      CHECK(item.value().equal(recorded(item.key())));
      CHECK(item.value().grad().defined() == record.contains(name));
      if (!item.value().grad().defined()) continue;
      CHECK(item.value().grad().to_dense().allclose(recorded(name), 1e-5, 1e-6));
      ++compared;
    }
    CHECK(compared == 7);
    CHECK(model.places->weight.grad().is_sparse());
    for (const auto& item : model.named_buffers()) CHECK(item.value().allclose(recorded("after " + item.key())));
  });
}

TEST_CASE("a rank without samples gets the other's gradients, and the hooks go with their owner") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const torch::Tensor tokens = torch::arange(5);
    awkward_model model;
    torch::Tensor dense;
    torch::Tensor sparse;
    {
      lockstep::libtorch::distributed_module distributed(world, model);
      const bool idle = world.rank() == 0;
      distributed.backward(idle ? torch::Tensor() : model.loss(tokens, true), lockstep::mean_over(idle ? 0 : 5));
      dense = model.head.grad();
      sparse = model.places->weight.grad();
      CHECK(test::contains(test::message_of([&] { lockstep::libtorch::distributed_module again(world, model); }),
                           "already has a hook"));
    }
    model.zero_grad();
    model.loss(tokens, true).backward();
    CHECK(dense.allclose(model.head.grad()));
    CHECK(sparse.to_dense().allclose(model.places->weight.grad().to_dense()));
    lockstep::libtorch::distributed_module again(world, model);
  });
}

TEST_CASE("gradients that autograd makes as views of one tensor are plain backward's") {
  struct positions : torch::nn::Module {
    torch::nn::Linear stem = register_module("stem", torch::nn::Linear(8, 8));
    torch::Tensor first = register_parameter("first", torch::randn({16, 8}));
    torch::Tensor second = register_parameter("second", torch::randn({16, 8}));

    torch::Tensor loss(const torch::Tensor& x) {
      return (stem(x) + first.unsqueeze(0) + second.unsqueeze(0)).tanh().sum();
    }
  };
  const torch::Tensor x = torch::randn({2, 16, 8});
  test::on_threads(2, [&](lockstep::job& job) {
    const auto world = test::connect_with_progress_thread(job);
    positions model;
    lockstep::data_parallel_options options;
    options.bucket_bytes = 256;
    lockstep::libtorch::distributed_module distributed(world, model, options);
    const std::vector<torch::Tensor> expected = torch::autograd::grad({model.loss(x) / 2}, model.parameters());
    const auto check_step = [&] {
      distributed.backward(model.loss(x.narrow(0, job.rank().value(), 1)), lockstep::sum_over(1));
      for (std::size_t i = 0; i < expected.size(); ++i)
        CHECK(model.parameters()[i].grad().allclose(expected[i], 1e-4, 1e-5));
    };
    check_step();

    // A gradient that the program made as part of a flat buffer stays there.
    model.zero_grad();
    const torch::Tensor flat = torch::zeros({2, 16, 8});
    model.first.mutable_grad() = flat[1];
    check_step();
    CHECK(model.first.grad().data_ptr() == flat[1].data_ptr());
  });
}

TEST_CASE("a checkpoint follows a variable that is assigned to, and outlives the handles of a loop") {
  const test::scratch_folder folder;
  test::on_threads(1, [&](lockstep::job& job) {
    torch::nn::Linear layer(2, 2);
    torch::Tensor momentum = torch::zeros({3});
    lockstep::checkpoint state(lockstep::host::connect(job), folder / "run");
    for (auto& item : layer->named_parameters()) state.add({item.key(), item.value()});
    state.add({"momentum", momentum});
    momentum = momentum + 7;
    const torch::Tensor saved = layer->weight.detach().clone();
    state.save();
    momentum = torch::zeros({3});
    layer->weight.detach().zero_();
    state.load();
    CHECK(momentum.equal(torch::full({3}, 7.0F)));
    CHECK(layer->weight.equal(saved));
  });
}

TEST_CASE("the sum of booleans is a boolean") {
  test::on_threads(2, [](lockstep::job& job) {
    torch::Tensor mask = torch::arange(3) <= job.rank().value();
    lockstep::host::connect(job).all_reduce(mask, lockstep::reduce_op::sum);
    CHECK(mask.view(torch::kByte).equal(torch::tensor({1, 1, 0}, torch::kByte)));
  });
}

TEST_CASE("channels-last tensors are reduced; gaps and complex numbers are refused") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const torch::Tensor start = torch::arange(24, torch::kBFloat16).view({1, 2, 3, 4});
    torch::Tensor image = start.contiguous(at::MemoryFormat::ChannelsLast);
    world.all_reduce(image, lockstep::reduce_op::sum);
    CHECK(image.equal(start * 2));
    const auto refusal = [&](torch::Tensor tensor) {
      return test::message_of([&] { world.all_reduce(tensor, lockstep::reduce_op::sum); });
    };
    CHECK(test::contains(refusal(start.slice(3, 0, 2)), "gaps"));
    CHECK(test::contains(refusal(torch::zeros(2, torch::kComplexFloat)), "ComplexFloat"));
  });
}

TEST_CASE("libtorch's loader yields batch_sampler's batches, an epoch for each walk") {
  const lockstep::batch_sampler reference(second_of_two{}, 23, 5);
  const auto loader = torch::data::make_data_loader(numbers{}, lockstep::libtorch::sampler(second_of_two{}, 23, 5),
                                                    torch::data::DataLoaderOptions().workers(2));
  for (std::uint64_t epoch = 0; epoch < 3; ++epoch) {
    std::vector<std::vector<std::size_t>> expected;
    for (const auto& batch : reference.epoch(epoch)) expected.emplace_back(batch.begin(), batch.end());
    std::vector<std::vector<std::size_t>> loaded;
    for (const auto& batch : *loader) loaded.push_back(batch);
    CHECK(loaded == expected);
  }
  CHECK(test::contains(test::message_of([] { lockstep::libtorch::sampler(second_of_two{}, 21, 5); }), "drop_last"));
}

TEST_CASE("a loop over batch_sampler takes a step that one rank has no samples for") {
  test::on_threads(2, [](lockstep::job& job) {
    torch::nn::LinearImpl model(1, 1);
    torch::nn::init::zeros_(model.bias);
    torch::optim::SGD optimizer(model.parameters(), 1.0);
    const auto mean_loss = [](torch::nn::LinearImpl& linear, const auto& /*batch*/) { return linear.bias.sum(); };
    const lockstep::batch_sampler sampler(job, 3, 2);
    const std::uint64_t epoch = 0;

    auto world = lockstep::host::connect(job);
    lockstep::libtorch::distributed_module distributed(world, model);  // copies rank 0's parameters and buffers
    for (const auto& batch : sampler.epoch(epoch)) {
      optimizer.zero_grad();
      torch::Tensor loss = batch.empty() ? torch::Tensor() : mean_loss(model, batch);
      distributed.backward(loss, lockstep::mean_over(batch.size()));  // in place of loss.backward()
      optimizer.step();
    }
    CHECK(model.bias.item<float>() == -2);
  });
}

TEST_CASE("a saved sampler resumes where it was") {
  lockstep::libtorch::sampler first(second_of_two{}, 23, 5, {}, {4, 0});
  first.next(1);
  torch::serialize::OutputArchive written;
  first.save(written);
  std::stringstream bytes;
  written.save_to(bytes);

  torch::serialize::InputArchive read;
  read.load_from(bytes);
  lockstep::libtorch::sampler second(second_of_two{}, 23, 5);
  second.load(read);
  second.reset();
  CHECK(second.next(1).value() == first.next(1).value());
}
