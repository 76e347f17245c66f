// The one record of where a replica's step stands. The reducer advances it, and everything else reads it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/detail/base/weight_data.hpp"

namespace lockstep::detail {

/// What is about to be reduced.
enum class reduced_from : std::uint8_t { gradients, sums, leaf_tree };

enum class step_phase : std::uint8_t { idle, accumulating, open };

/// It outlasts `rebind`. Tasks read it, so each member is written before the task that reads it is queued.
template <class Stream>
struct step {
  /// The steps whose collectives were made, which is the same on every rank whatever was thrown afterwards.
  /// A captured step counts each time that it is replayed.
  std::uint64_t finished = 0;

  /// Whether the program has ever asked if a step overflowed.
  bool wants_overflow = false;

  // The step under way.
  step_phase phase = step_phase::idle;
  std::size_t additions = 0;  ///< Micro-batches or leaves so far.
  reduced_from source = reduced_from::gradients;
  weight_data weight;  ///< Of the last micro-batch or leaf.
  call_site site;
  bool is_audited = false;
  bool is_dropped = false;      ///< By this rank.
  bool reads_gradients = true;  ///< If not, it has not looked for an overflow either.

  // The last step's result.
  bool has_result = false;
  bool has_norm = false;
  bool was_captured = false;
  bool has_unread_drop = false;  ///< This rank dropped it, and the program has not asked since.
  Stream stream{};

  void open(reduced_from from, const weight_data& last, call_site made_at) noexcept {
    phase = step_phase::open;
    source = from;
    weight = last;
    site = made_at;
    has_result = false;
  }

  void abandon() noexcept {
    phase = step_phase::idle;
    additions = 0;
    is_dropped = false;
  }

  void finish(Stream on, bool captured) noexcept {
    finished += captured ? 0 : 1;
    has_result = true;
    has_norm = false;
    was_captured = captured;
    stream = on;
  }
};

}  // namespace lockstep::detail
