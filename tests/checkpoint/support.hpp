// Small jobs with a checkpoint, and what they print.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/host.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"
#include "support/warnings.hpp"

namespace checkpoint_test {

using floats = std::vector<float>;
using names = std::set<std::string>;
using world_body = std::function<void(lockstep::host::communicator&, std::size_t rank)>;

/// Runs ranks that are threads, and gives the lines of their warnings. Throws if the job fails.
inline std::string run(int ranks, const world_body& body) {
  const std::string text = test::printed_by(ranks, [&](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    body(world, static_cast<std::size_t>(job.rank().value()));
  });
  if (test::contains(text, "\nfailed: ")) throw std::runtime_error(text);
  std::istringstream printed(text);
  std::string warnings;
  for (std::string line; std::getline(printed, line);) {
    if (test::contains(line, "warning: ") && !test::contains(line, "OMP_NUM_THREADS")) warnings += line + "\n";
  }
  return warnings;
}

inline void check_says(const std::string& text, const std::string& part) {
  CHECK_MESSAGE(test::contains(text, part), part, " is not in: ", text);
}

inline void check_throws(const std::function<void()>& action, const std::string& part) {
  check_says(test::message_of(action), part);
}

/// There is one warning, and it has this part.
inline void check_warns_once(const std::string& warnings, const std::string& part) {
  check_says(warnings, part);
  CHECK_MESSAGE(std::count(warnings.begin(), warnings.end(), '\n') == 1, warnings);
}

inline names saves_in(const std::string& folder) {
  names found = test::names_in(folder);
  found.erase(".lock");
  found.erase("checkpoint.json");
  return found;
}

/// Saves "w" once with each value, in one job of two ranks. Gives the warnings.
inline std::string save_each(const std::string& folder, const floats& values,
                             lockstep::checkpoint_options options = {}) {
  return run(2, [&](auto& world, std::size_t) {
    floats w(3);
    lockstep::checkpoint state(world, folder, options);
    state.add({"w", w});
    for (const float value : values) {
      w.back() = value;
      state.save();
    }
  });
}

/// Checks what a load of "w" gives on two ranks. Gives the warnings.
inline std::string check_loads(const std::string& folder, float value, lockstep::checkpoint_options options = {}) {
  return run(2, [&](auto& world, std::size_t) {
    floats w(3);
    lockstep::checkpoint state(world, folder, options);
    state.add({"w", w});
    CHECK(state.load().has_value());
    CHECK(w.back() == value);
  });
}

}  // namespace checkpoint_test
