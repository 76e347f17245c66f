// Keeps UCX off the program's stdout, and off SIGHUP.
#pragma once

#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// On being loaded, UCX takes SIGHUP as a request for its debug log, and a rank would outlive its terminal. This runs
/// before `main`, and so leaves the program's own handler alone.
inline const bool ucx_gave_back_sighup = []() noexcept {
  if (std::getenv("UCX_DEBUG_SIGNO") != nullptr) return false;
  ucs_debug_disable_signal(SIGHUP);
  return true;
}();

/// While a worker closes, UCX warns of each message that a failure has left behind.
inline thread_local bool ucx_is_closing = false;

inline ucs_log_func_rc_t print_ucx_complaint(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                             ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                                             const char* format, va_list arguments) noexcept {
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  if (!ucx_is_closing) print_notice(concat("UCX says: ", text.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

/// For the rest of the process, unless the user has chosen a file.
inline void send_ucx_complaints_to_stderr() {
  [[maybe_unused]] static const bool once = [] {
    if (std::getenv("UCX_LOG_FILE") == nullptr) ucs_log_push_handler(print_ucx_complaint);
    return true;
  }();
}

}  // namespace lockstep::detail
