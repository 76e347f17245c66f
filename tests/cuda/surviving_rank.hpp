// A process under lockstep-run --min-ranks that trains through the loss of others, with sharded state on its GPU.
// The arithmetic is exact, so any number of ranks gives the bits of a loop on the host, and a wrong one never fades.
#pragma once

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda/model.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"

namespace test {

using word = std::uint32_t;

/// Of the samples `first`, `first + stride` and so on.
__host__ __device__ inline word gradient_of(word weight, word index, word first, word stride) {
  word sum = 0;
  for (word sample = first; sample < 7; sample += stride) sum += (weight ^ (weight >> 7U)) * (sample + 2) + index;
  return sum;
}

__host__ __device__ inline void apply_gradient(word& weight, word& moment, word gradient) {
  moment = 3 * moment + gradient;
  weight += moment;
}

template <class Word>
__global__ void gradient_kernel(Word* gradients, const Word* weights, Word rank, Word ranks) {
  const auto i = static_cast<Word>(lockstep::detail::thread_in_grid());
  gradients[i] = gradient_of(weights[i], i, rank, ranks);
}

template <class Word>
__global__ void moment_kernel(Word* weights, Word* moments, const Word* gradients) {
  const std::size_t i = lockstep::detail::thread_in_grid();
  apply_gradient(weights[i], moments[i], gradients[i]);
}

class surviving_rank {
 public:
  static constexpr unsigned elements = 60;
  static constexpr int steps = 9;

  /// With "kills", process 0 is killed, and later process 2. With "stall", process 1 is stopped.
  explicit surviving_rank(std::string mishap) : mishap_(std::move(mishap)) {}

  static lockstep::job_options options() {
    lockstep::job_options surviving;
    surviving.survive = true;
    return surviving;
  }

  /// The rank with which it was started.
  int process() const noexcept { return process_; }

  /// Commits after every second step. `before_step` gets the number of steps that are done. Throws if anything is
  /// wrong.
  void train(gpu_world& world, const std::function<void(int)>& before_step = {}) {
    using lockstep::detail::launch;
    if (gpu_ < 0) gpu_ = lockstep::cuda::device_of(world);
    require(lockstep::cuda::device_of(world) == gpu_, "it has changed its GPU");
    const auto rank = static_cast<word>(world.rank().value());
    const auto ranks = static_cast<word>(world.size());
    const word share = elements / ranks;
    constant_model model(world);
    world.set_stream(model.stream());
    const gpu_world reversed = world.split(0, -world.rank().value());
    gpu_array<word> weights(std::vector<word>(elements, 1));
    gpu_array<word> gradients(elements);
    gpu_array<word> moments(std::vector<word>(share, 0));
    const auto own = lockstep::device_view(weights.data() + rank * share, share);
    int done = 0;

    lockstep::checkpoint state(world, "");
    state.add({"weights", weights});
    state.add_part({"moments", moments}, elements, std::uint64_t{rank} * share);
    for (std::size_t i = 0; i < constant_model::layers; ++i) state.add({"layer" + std::to_string(i), model.values[i]});
    state.add_value("done", done);
    state.load();
    const int first = done;

    model.feed(1, rank == 0 ? 1.0F : 0.0F);
    while (done < steps) {
      suffer(done);
      if (before_step) before_step(done);
      model.step();
      launch(gradient_kernel<word>, 1, elements, model.stream(), gradients.data(), weights.data(), rank, ranks);
      reversed.all_reduce(gradients, lockstep::reduce_op::sum);
      launch(moment_kernel<word>, 1, share, model.stream(), weights.data() + rank * share, moments.data(),
             gradients.data() + rank * share);
      world.all_gather(own, weights);
      if (++done % 2 == 0) state.commit();
    }
    const bool is_right = weights.read(model.stream()) == undisturbed_weights() && model.has_moved_by(steps);
    world.check();
    require(is_right, "its weights are not those of an undisturbed run");
    std::printf("process %d ends well, as one of %d, on GPU %d, from step %d\n", process_, world.size(), gpu_, first);
  }

  void require(bool holds, const std::string& otherwise) const {
    if (!holds) throw std::runtime_error("ERROR: process " + std::to_string(process_) + ": " + otherwise);
  }

 private:
  static std::vector<word> undisturbed_weights() {
    std::vector<word> weights(elements, 1);
    for (word i = 0; i < elements; ++i) {
      word moment = 0;
      for (int step = 0; step < steps; ++step) apply_gradient(weights[i], moment, gradient_of(weights[i], i, 0, 1));
    }
    return weights;
  }

  void suffer(int done) const {
    if (mishap_ == "kills" && ((process_ == 0 && done == 3) || (process_ == 2 && done == 7))) std::raise(SIGKILL);
    if (mishap_ == "stall" && process_ == 1 && done == 3) std::raise(SIGSTOP);
  }

  std::string mishap_;
  int process_ = lockstep::detail::environment_reader().launch().rank;
  int gpu_ = -1;
};

}  // namespace test
