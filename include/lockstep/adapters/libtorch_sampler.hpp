// lockstep's batches for torch::data::make_data_loader.
#pragma once

#include <torch/data/samplers/base.h>
#include <torch/serialize/archive.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/data/batch_sampler.hpp"

namespace lockstep::libtorch {

/// Gives the loader this rank's share of each global batch, whatever the loader's own batch size. Each walk of the
/// loader is the next epoch. Leave the loader's `drop_last` off. It never communicates.
class sampler final : public torch::data::samplers::Sampler<> {
 public:
  /// As `batch_sampler`, from `start` on. Throws if a rank would get an empty batch, which the loader cannot carry.
  template <class World>
  sampler(const World& world, std::uint64_t samples, std::size_t global_batch, const sampler_options& options = {},
          const sampler_position& start = {})
      : place_(world),
        batches_(world, samples, global_batch, options),
        global_batch_(global_batch),
        keeps_short_batch_(!options.pad && !options.drop_last) {
    seek(start);
  }

  void reset(std::optional<std::size_t> new_size = std::nullopt) override {
    if (new_size && *new_size != batches_.samples()) place_.refuse("a sampler cannot be resized; make a new one");
    if (started_) seek({epoch_ + 1, 0});
  }

  std::optional<std::vector<std::size_t>> next(std::size_t /*loader's batch size*/) override {
    started_ = true;
    if (position_.epoch != epoch_) return std::nullopt;
    const auto rest = batches_.epoch(epoch_, position_.samples_consumed);
    const auto batch = rest.begin();
    if (batch == rest.end()) return std::nullopt;
    position_ = batch->next_position();
    return std::vector<std::size_t>(batch->begin(), batch->end());
  }

  /// The place after the last batch handed out. A loader with workers takes batches ahead of training.
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("epoch", c10::IValue(static_cast<std::int64_t>(position_.epoch)));
    archive.write("samples_consumed", c10::IValue(static_cast<std::int64_t>(position_.samples_consumed)));
  }

  void load(torch::serialize::InputArchive& archive) override {
    const auto read = [&](const char* key) {
      c10::IValue value;
      archive.read(key, value);
      return static_cast<std::uint64_t>(value.toInt());
    };
    seek({read("epoch"), read("samples_consumed")});
  }

 private:
  void seek(const sampler_position& to) {
    place_.check_resume(to.samples_consumed, batches_.samples());
    const std::uint64_t short_batch =
        keeps_short_batch_ ? (batches_.samples() - to.samples_consumed) % global_batch_ : 0;
    const std::uint64_t smallest = short_batch == 0 ? global_batch_ : short_batch;
    if (smallest < place_.ranks()) {
      place_.refuse("a batch of ", detail::counted(smallest, "sample"), " leaves some of ", place_.ranks(),
                    " ranks without one, which libtorch's loader cannot carry; use "
                    "lockstep::libtorch::make_data_loader, or set pad or drop_last");
    }
    position_ = to;
    epoch_ = to.epoch;
    started_ = false;
  }

  detail::sampler_rank place_;
  batch_sampler batches_;
  std::size_t global_batch_;
  bool keeps_short_batch_;
  std::uint64_t epoch_ = 0;  // the one being walked; position_ is in the next once it has ended
  sampler_position position_;
  bool started_ = false;
};

}  // namespace lockstep::libtorch
