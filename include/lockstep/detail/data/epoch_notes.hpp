// Tells a sampler's communicator of each epoch that is begun, so that a later step can compare the ranks'.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "lockstep/data/sampling.hpp"
#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/base/sampler_record.hpp"

namespace lockstep::detail {

class epoch_notes {
 public:
  /// `settings` stands for the arguments that have no other place here.
  template <class World>
  epoch_notes(const World& world, std::uint64_t samples, std::uint64_t batch, const sampler_options& options,
              std::uint64_t settings = 0)
      : record_(sampler_record_of(world)), is_shuffled_(options.shuffle) {
    common_[epoch_fact::samples] = samples;
    common_[epoch_fact::batch] = batch;
    common_[epoch_fact::seed] = options.shuffle ? options.seed : 0;
    common_[epoch_fact::settings] = 4 * settings + (options.drop_last ? 2 : 0) + (options.pad ? 1 : 0);
  }

  /// For a sampler that goes by the samples' weights or lengths.
  template <class Number>
  void add_table(const std::vector<Number>& table) noexcept {
    std::uint64_t& hash = common_[epoch_fact::table];
    for (const Number each : table) hash = mix(hash + each + 1);
  }

  void begin(std::uint64_t epoch, std::uint64_t samples_consumed) const noexcept {
    if (!record_) return;
    epoch_description begun = common_;
    begun[epoch_fact::epoch] = is_shuffled_ ? epoch : 0;
    begun[epoch_fact::consumed] = samples_consumed;
    record_->begin_epoch(is_shuffled_, begun);
  }

 private:
  std::shared_ptr<sampler_record> record_;
  bool is_shuffled_;
  epoch_description common_;
};

}  // namespace lockstep::detail
