// What the library prints while a test's ranks run.
#pragma once

#include <unistd.h>

#include <array>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>

#include "support/ranks.hpp"

namespace test {

/// Runs ranks that are threads, and gives what they wrote to stderr, followed by the cause if the job failed.
inline std::string printed_by(int ranks, const std::function<void(lockstep::job&)>& body) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  const int usual = ::dup(STDERR_FILENO);
  ::dup2(::fileno(file.get()), STDERR_FILENO);
  lockstep::job_options options;
  options.timeout_seconds = 120;
  const std::string cause = message_of([&] { lockstep::detail::run_on_threads(ranks, options, body); });
  ::dup2(usual, STDERR_FILENO);
  ::close(usual);
  std::string text;
  std::array<char, 4096> chunk{};
  for (ssize_t got = 0;
       (got = ::pread(::fileno(file.get()), chunk.data(), chunk.size(), static_cast<off_t>(text.size()))) > 0;) {
    text.append(chunk.data(), static_cast<std::size_t>(got));
  }
  return cause.empty() ? text : text + "failed: " + cause;
}

}  // namespace test
