// Runs a test's body on several ranks that are threads of the test program.
#pragma once

#include <functional>
#include <string>

#include "lockstep/job.hpp"

namespace test {

/// No sound test waits so long, even on a busy machine.
inline constexpr double ample_timeout = 120;

/// Rethrows the first cause once every rank has stopped.
inline void on_threads(int ranks, const std::function<void(lockstep::job&)>& body,
                       double timeout_seconds = ample_timeout) {
  lockstep::job_options options;
  options.quiet = true;
  options.timeout_seconds = timeout_seconds;
  lockstep::detail::run_on_threads(ranks, options, body);
}

/// What `action` throws, or nothing.
inline std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& failure) {
    return failure.what();
  }
  return {};
}

inline bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

inline int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (std::size_t at = 0; (at = text.find(part, at)) != std::string::npos; at += part.size()) ++count;
  return count;
}

}  // namespace test
