// Now and then compares what no step carries: whether the ranks' samplers agree, and their gradients do not.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/detail/engine/readback.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// One word of each rank. A single all-reduce by `max` leaves the greatest and the least of them.
struct word_range {
  std::uint64_t greatest = 0;
  std::uint64_t inverted_least = 0;

  LOCKSTEP_DETAIL_HOST_DEVICE static word_range of(std::uint64_t word) noexcept { return {word, ~word}; }
  std::uint64_t least() const noexcept { return ~inverted_least; }
  bool is_one() const noexcept { return greatest == least(); }
};

/// What the ranks say of the epoch that each began last.
struct epoch_ranges {
  static constexpr unsigned rank_bits = 24;

  word_range count;
  word_range signed_digest;  ///< A hash of the facts, above the rank whose they are.
  std::array<word_range, epoch_facts> facts;

  const word_range& operator[](epoch_fact which) const noexcept { return facts[static_cast<std::size_t>(which)]; }
};

struct audit_words {
  word_range gradient_digest;
  word_range has_samples;
  std::array<epoch_ranges, 2> epochs;
};

/// On the device. Only `shared` travels.
struct audit_state {
  audit_words shared;
  std::uint64_t digest;
  double squares;
  std::uint64_t is_non_zero;
};

struct absorb_checksums_program {
  audit_state* state;
  const std::uint64_t* checksums;
  std::size_t count;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    for (std::size_t i = 0; i < count; ++i) state->digest = mix(state->digest + checksums[i]);
    if (is_finite(state->squares) && state->squares > 0) state->is_non_zero = 1;
  }
};

struct offer_digest_program {
  word_range* digest;
  word_range* has_samples;
  const audit_state* state;
  const double* scale;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    *digest = word_range::of(state->digest);
    *has_samples = word_range::of(scale != nullptr && *scale != 0 ? 1 : 0);
  }
};

/// After the first step of a `kind` of model that has so many `ranks`. A sampler on another communicator drops or
/// repeats samples, and nothing else would show it.
LOCKSTEP_DETAIL_COLD inline void check_sampler_size(const any_comm& comm, int ranks, const char* kind) {
  const int dealt_to = comm.job_samplers()->other_than(ranks);
  if (dealt_to == 0 || comm.rank() != 0) return;
  comm.warn("its sampler deals each batch to ", counted(dealt_to, "rank"), ", but ", kind, " has ", ranks,
            ranks == comm.size() ? comm.group().suffix() : "",
            "; give both the same communicator, or samples are left out or repeated");
}

/// It only warns, since a program may do either on purpose, and never waits for a GPU. The first member speaks for all.
template <class Device>
class input_audit {
 public:
  input_audit(device_comm<Device>& comm, std::shared_ptr<sampler_record> samplers)
      : comm_(comm),
        samplers_(std::move(samplers)),
        state_(comm.device(), sizeof(audit_state)),
        checksums_(comm.device().allocate(max_bucket_pieces * sizeof(std::uint64_t))) {}

  /// Every rank must choose the same.
  void set_enabled(bool enabled) noexcept { is_enabled_ = enabled; }

  /// In steps 1, 2, 4 and so on to 256, and then in every 256th.
  bool is_due(std::uint64_t step) const noexcept {
    return (step % period == 0 || is_spot_check(step)) && is_enabled_ && comm_.size() > 1;
  }

  // These three run inside tasks, in this order, in a step that is due.

  void start() { comm_.device().fill(state(), 0, sizeof(audit_state)); }

  /// Up to `max_bucket_pieces` slices of what this rank is about to add to the step.
  void look_at(slice_list own) {
    Device& device = comm_.device();
    auto* const checksums = static_cast<std::uint64_t*>(checksums_.data());
    device.checksum(own, checksums);
    // Whether they are zeros matters only where they are the same on every rank.
    const bool is_suspect = equal_in_a_row_ > 0 && equal_in_a_row_ < equal_audits_to_warn;
    if (is_suspect && is_floating(own[0].type)) device.sum_of_squares(own, &state()->squares);
    device.run(absorb_checksums_program{state(), checksums, own.size()});
  }

  /// Collective. `scale` is on the device, and 0 on a rank without samples. It is null if nothing was looked at.
  void compare(const double* scale, call_site site) {
    Device& device = comm_.device();
    audit_words& shared = state()->shared;
    const std::array<epoch_ranges, 2> epochs = own_epochs();
    device.store(&shared.epochs, &epochs, sizeof epochs);
    device.run(offer_digest_program{&shared.gradient_digest, &shared.has_samples, state(), scale});
    comm_.all_reduce({purpose::replica_check, site}, {&shared, sizeof shared / sizeof(std::uint64_t), dtype::u64},
                     reduce_op::max);
    if (comm_.rank() == 0) state_.request();
  }

  /// After every step that is not being captured.
  void conclude() {
    if (const void* const arrived = state_.take()) judge(load_unaligned<audit_state>(arrived));
  }

 private:
  static constexpr std::uint64_t period = 256;
  static constexpr int equal_audits_to_warn = 4;

  audit_state* state() const noexcept { return static_cast<audit_state*>(state_.data()); }

  LOCKSTEP_DETAIL_COLD std::array<epoch_ranges, 2> own_epochs() const {
    const std::array<begun_epochs, 2> begun = samplers_->epochs();
    std::array<epoch_ranges, 2> ranges;
    for (std::size_t kind = 0; kind < ranges.size(); ++kind) {
      std::uint64_t digest = 0;
      for (std::size_t fact = 0; fact < epoch_facts; ++fact) {
        ranges[kind].facts[fact] = word_range::of(begun[kind].latest.facts[fact]);
        digest = fold(digest, begun[kind].latest.facts[fact]);
      }
      ranges[kind].count = word_range::of(begun[kind].count);
      ranges[kind].signed_digest =
          word_range::of(digest << epoch_ranges::rank_bits | static_cast<std::uint64_t>(comm_.rank()));
    }
    return ranges;
  }

  LOCKSTEP_DETAIL_COLD void judge(const audit_state& found) {
    for (const epoch_ranges& epochs : found.shared.epochs) judge_samplers(epochs);
    if (found.shared.has_samples.least() == 0) return;
    if (!found.shared.gradient_digest.is_one()) {
      equal_in_a_row_ = 0;
    } else if (equal_in_a_row_ == 0 || found.is_non_zero != 0) {
      if (++equal_in_a_row_ < equal_audits_to_warn || !comm_.is_first_warning(input_warning::same_gradients)) return;
      comm_.monitor().warn(concat("warning: all ", comm_.size(), " ranks", comm_.group().suffix(),
                                  " keep computing the same gradients, bit for bit, so they probably train on the same "
                                  "samples and gain nothing over one rank; deal the samples with a batch_sampler, or "
                                  "seed each rank's loader with derive_seed(seed, rank)"));
    }
  }

  LOCKSTEP_DETAIL_COLD void judge_samplers(const epoch_ranges& epochs) {
    constexpr std::array<const char*, epoch_facts> names{"number of samples", "global batch size",  "seed",
                                                         "options",           "weights or lengths", "epoch",
                                                         "place in the epoch"};
    // Ranks that have begun different numbers of epochs may be speaking of different samplers, or of different epochs.
    const bool are_in_step = epochs.count.is_one();
    if (!are_in_step && !(epochs[epoch_fact::samples].is_one() && epochs[epoch_fact::batch].is_one())) return;
    std::string differences;
    for (std::size_t fact = 0; fact < epoch_facts; ++fact) {
      const word_range& range = epochs.facts[fact];
      const auto which = static_cast<epoch_fact>(fact);
      if (range.is_one() || (!are_in_step && which != epoch_fact::seed)) continue;
      differences += concat(differences.empty() ? "" : ", ", names[fact]);
      if (which != epoch_fact::settings && which != epoch_fact::table)
        differences += concat(" (from ", range.least(), " to ", range.greatest, ")");
    }
    if (differences.empty() || !comm_.is_first_warning(input_warning::samplers)) return;
    const auto rank_in = [&](std::uint64_t word) {
      return comm_.group().job_rank(static_cast<int>(word % (1U << epoch_ranges::rank_bits))).value();
    };
    const int one = rank_in(epochs.signed_digest.least());
    const int other = rank_in(epochs.signed_digest.greatest);
    comm_.monitor().warn(concat("warning: rank ", std::max(one, other), ": its sampler differs from rank ",
                                std::min(one, other), "'s", comm_.group().suffix(), " in its ", differences,
                                ", so some samples are seen twice and others never; give every rank the same "
                                "arguments, since the sampler itself deals each rank its share"));
  }

  device_comm<Device>& comm_;
  std::shared_ptr<sampler_record> samplers_;
  readback<Device> state_;
  typename Device::memory checksums_;
  bool is_enabled_ = true;
  int equal_in_a_row_ = 0;
};

}  // namespace lockstep::detail
