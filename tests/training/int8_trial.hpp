// A model on the 8-bit wire, with gradients that every rank can work out for every other.
#pragma once

#include <optional>
#include <utility>

#include "training/suite_support.hpp"

namespace test::training_suite {

/// A host for each rank.
using host_list = std::vector<std::uint64_t>;

/// While it lives, the rank says that it is on that host. A transport that is connected already does not ask.
class posed_host {
 public:
  posed_host(const lockstep::job& job, std::uint64_t host)
      : own_(lockstep::detail::access::state(job)->membership()), other_(own_.launch(), own_.ranks_are_threads()) {
    lockstep::detail::rank_assignment given;
    given.host = host;
    other_.assign(given);
    std::swap(own_, other_);
  }
  ~posed_host() { std::swap(own_, other_); }
  posed_host(const posed_host&) = delete;
  posed_host& operator=(const posed_host&) = delete;

 private:
  lockstep::detail::membership& own_;
  lockstep::detail::membership other_;
};

struct int8_setting {
  host_list hosts;
  bool sharded = false;
  dtype type = dtype::f32;
  std::size_t bucket_bytes = 0;
  std::vector<std::size_t> sizes{1, 700, 3, 1300, 256};
};

template <class Transport>
class int8_trial {
 public:
  int8_trial(const lockstep::communicator<Transport>& world, int8_setting chosen)
      : setting(std::move(chosen)),
        rank(static_cast<std::size_t>(world.rank().value())),
        net(world, setting.sizes, setting.type),
        world_(world) {
    bind();
  }

  /// Forgets the carried error.
  void bind() {
    lockstep::data_parallel_options options;
    options.wire_type = dtype::i8;
    options.shard_optimizer = setting.sharded;
    options.bucket_bytes = setting.bucket_bytes;
    const posed_host posed(world_.job(), setting.hosts[rank]);
    replica_ ? replica_->rebind(net.list, options) : void(replica_.emplace(world_, net.list, options));
  }

  data_parallel<Transport>& replica() { return replica_.value(); }

  /// Neighbouring tensors differ in size by a factor of 256.
  static double largest(std::size_t tensor) { return tensor % 2 == 0 ? 0.25 : 64; }

  /// Every dtype holds it exactly. Two thirds of the elements are too small for a code of their own.
  numbers gradient(std::size_t of_rank, std::size_t tensor, std::uint64_t seed) const {
    random_stream random(seed * 4096 + of_rank * 512 + tensor);
    return generate(setting.sizes[tensor], [&](std::size_t i) {
      return (static_cast<double>(random.below(255)) - 127) / 128 * largest(tensor) / (i % 3 == 0 ? 1 : 512);
    });
  }

  void write(std::uint64_t seed, double factor = 1) {
    for (std::size_t tensor = 0; tensor < setting.sizes.size(); ++tensor) {
      numbers values = gradient(rank, tensor, seed);
      for (double& value : values) value *= factor;
      net.gradients[tensor].set(values);
    }
  }

  /// The elements of this rank's shards, each over `largest` of its tensor.
  numbers result() {
    return in_shards([&](std::size_t tensor) { return net.gradients[tensor].get(); });
  }

  /// What `result` would be without rounding.
  numbers exact(std::uint64_t seed, const numbers& weights) {
    double total = 0;
    for (const double weight : weights) total += weight;
    return in_shards([&](std::size_t tensor) {
      numbers mean(setting.sizes[tensor]);
      for (std::size_t each = 0; each < weights.size(); ++each) {
        const numbers term = gradient(each, tensor, seed);
        for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += term[i] * weights[each] / total;
      }
      return mean;
    });
  }

  /// With equal weights.
  numbers step(std::uint64_t seed) {
    write(seed);
    CHECK(replica().synchronize(mean_over(1)).finite());
    return result();
  }

  int8_setting setting;
  std::size_t rank;
  model<Transport> net;

 private:
  template <class Whole>
  numbers in_shards(const Whole& whole) {
    numbers all;
    for (const lockstep::shard& own : replica().shards()) {
      const numbers values = whole(own.parameter.index());
      for (std::size_t i = 0; i < own.size; ++i) all.push_back(values[own.offset + i] / largest(own.parameter.index()));
    }
    return all;
  }

  const lockstep::communicator<Transport>& world_;
  std::optional<data_parallel<Transport>> replica_;
};

}  // namespace test::training_suite
