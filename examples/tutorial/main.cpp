// The program of docs/tutorial.md. Each stage is the one before it, with one thing more.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <lockstep/checkpoint/checkpoint.hpp>
#include <lockstep/lockstep.hpp>
#include <map>
#include <string>
#include <vector>

#ifdef WITH_UCX
#include <lockstep/ucx/communicator.hpp>
namespace cpu = lockstep::ucx;  // any number of hosts
#else
namespace cpu = lockstep::host;  // one host
#endif

namespace {

struct point {
  float x;
  float y;
};
using points = std::vector<point>;

points make_data() {
  points data;
  for (int i = 0; i < 1000; ++i) {
    const float x = static_cast<float>(i - 500) / 500;
    data.push_back({x, std::sin(3 * x)});
  }
  return data;
}

/// y = the sum over k of w2[k] * tanh(w1[k] * x). Its gradients are sums over the samples of the last `forward`.
struct network {
  std::vector<float> w1{0.5F, 1, 2, 3};
  std::vector<float> w2{0, 0, 0, 0};
  std::vector<float> dw1{0, 0, 0, 0};
  std::vector<float> dw2{0, 0, 0, 0};
  points errors;  // each sample's x, and how far its prediction is from its y

  float error_at(point sample) const {
    float y = 0;
    for (std::size_t k = 0; k < w1.size(); ++k) y += w2[k] * std::tanh(w1[k] * sample.x);
    return y - sample.y;
  }

  void forward(const points& data, const lockstep::batch_sampler::batch& batch) {
    errors.clear();
    for (const std::uint64_t index : batch) errors.push_back({data[index].x, error_at(data[index])});
  }

  void backward_layer2() {
    for (std::size_t k = 0; k < w2.size(); ++k) {
      dw2[k] = 0;
      for (const auto [x, error] : errors) dw2[k] += 2 * error * std::tanh(w1[k] * x);
    }
  }

  void backward_layer1() {
    for (std::size_t k = 0; k < w1.size(); ++k) {
      dw1[k] = 0;
      for (const auto [x, error] : errors) dw1[k] += 2 * error * w2[k] * x / std::pow(std::cosh(w1[k] * x), 2.F);
    }
  }

  void update(float rate) {
    for (std::size_t k = 0; k < w1.size(); ++k) {
      w1[k] -= rate * dw1[k];
      w2[k] -= rate * dw2[k];
    }
  }

  void print_loss(std::uint64_t epoch, const points& data) const {
    float sum = 0;
    for (const point sample : data) sum += std::pow(error_at(sample), 2.F);
    std::printf("epoch %d: loss %.4f\n", static_cast<int>(epoch + 1), sum / static_cast<float>(data.size()));
  }
};

void alone(lockstep::job& job, const points& data, std::uint64_t epochs) {
  network model;
  const lockstep::batch_sampler sampler(job, data.size(), /*global_batch=*/64);
  for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
    for (const auto& batch : sampler.epoch(epoch)) {
      model.forward(data, batch);
      model.backward_layer2();
      model.backward_layer1();
      model.update(0.3F / static_cast<float>(batch.size()));  // the gradients are sums
    }
    model.print_loss(epoch, data);
  }
}

void parallel(lockstep::job& job, const points& data, std::uint64_t epochs) {
  auto world = cpu::connect(job);
  network model;
  lockstep::parameters parameters;
  parameters.add("w1", model.w1, model.dw1);
  parameters.add("w2", model.w2, model.dw2);
  lockstep::data_parallel replica(world, parameters);  // compares the ranks' models, and copies rank 0's weights

  const lockstep::batch_sampler sampler(world, data.size(), /*global_batch=*/64);
  for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
    for (const auto& batch : sampler.epoch(epoch)) {  // this rank's share of the 64
      model.forward(data, batch);
      model.backward_layer2();
      model.backward_layer1();
      replica.synchronize(lockstep::sum_over(batch.size()));
      model.update(0.3F);  // the gradients are now means over the global batch
    }
    if (job.rank() == 0) model.print_loss(epoch, data);
  }
}

void overlapped(lockstep::job& job, const points& data, std::uint64_t epochs) {
  auto world = cpu::connect(job);
  network model;
  lockstep::parameters parameters;
  const lockstep::slot layer1 = parameters.add("w1", model.w1, model.dw1);
  const lockstep::slot layer2 = parameters.add("w2", model.w2, model.dw2);
  lockstep::data_parallel replica(world, parameters);

  const lockstep::batch_sampler sampler(world, data.size(), /*global_batch=*/64);
  for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
    for (const auto& batch : sampler.epoch(epoch)) {
      model.forward(data, batch);
      replica.begin(lockstep::sum_over(batch.size()));
      model.backward_layer2();
      replica.ready(layer2);  // dw2 may travel while dw1 is computed
      model.backward_layer1();
      replica.ready(layer1);
      replica.finish();
      model.update(0.3F);
    }
    if (job.rank() == 0) model.print_loss(epoch, data);
  }
}

void resumable(lockstep::job& job, const points& data, std::uint64_t epochs) {
  auto world = cpu::connect(job);
  network model;
  lockstep::parameters parameters;
  const lockstep::slot layer1 = parameters.add("w1", model.w1, model.dw1);
  const lockstep::slot layer2 = parameters.add("w2", model.w2, model.dw2);
  lockstep::data_parallel replica(world, parameters);

  lockstep::sampler_position position;
  lockstep::checkpoint state(world, "tutorial-state");
  state.add({"w1", model.w1});
  state.add({"w2", model.w2});
  state.add_value("position", position);
  state.load();  // changes nothing if the folder holds no checkpoint

  const lockstep::batch_sampler sampler(world, data.size(), /*global_batch=*/64);
  for (std::uint64_t epoch = position.epoch; epoch < epochs; ++epoch) {
    for (const auto& batch : sampler.epoch(epoch, position.samples_consumed)) {
      model.forward(data, batch);
      replica.begin(lockstep::sum_over(batch.size()));
      model.backward_layer2();
      replica.ready(layer2);
      model.backward_layer1();
      replica.ready(layer1);
      replica.finish();
      model.update(0.3F);
      position = batch.next_position();
      state.commit();  // for stage 6; it does nothing without --min-ranks
    }
    state.save();
    if (job.rank() == 0) model.print_loss(epoch, data);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, decltype(&alone)> stages{
      {"alone", alone}, {"parallel", parallel}, {"overlapped", overlapped}, {"resumable", resumable}};
  const auto stage = stages.find(argc > 1 ? argv[1] : "");
  char* end = nullptr;
  const long epochs = argc > 2 ? std::strtol(argv[2], &end, 10) : 3;
  if (stage == stages.end() || argc > 3 || epochs < 1 || (end != nullptr && *end != '\0')) {
    const bool asked = argc == 2 && std::string(argv[1]) == "--help";
    std::fputs("usage: tutorial alone|parallel|overlapped|resumable [EPOCHS]\n", asked ? stdout : stderr);
    return asked ? 0 : 2;
  }

  const points data = make_data();
  lockstep::job_options options;
  options.survive = stage->second == resumable;
  return lockstep::run(argc, argv, options,
                       [&](lockstep::job& job) { stage->second(job, data, std::uint64_t(epochs)); });
}
