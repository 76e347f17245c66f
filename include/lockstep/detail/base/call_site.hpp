// Where a call between ranks was made, and for what. Errors quote both.
#pragma once

#include <cstdint>

namespace lockstep::detail {

/// Where the user's code made a call. It is a last, defaulted argument that errors quote.
struct call_site {
  const char* file = "";
  int line = 0;

  static constexpr call_site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept {
    return {file, line};
  }
};

/// On whose behalf a call is made. Equal calls for different purposes are a mismatch.
enum class purpose : std::uint8_t {
  user,
  set_up,
  step_begin,
  bucket,
  step_finish,
  replica_check,
  gradient_norm,
  sharded_weights,
  buffers,
  metrics,
  batch_norm,
  sparse_rows,
  sharded_table,
  checkpoint,
  report,
  pipeline,
  step_totals,
  remote_calls,
  remote_step,
  /// A rank that only serves may wait for this for as long as the others run.
  remote_shutdown,
  // These are about a unit of a fully sharded model.
  unit_forward,
  unit_backward,
  unit_gradients,
};

}  // namespace lockstep::detail
