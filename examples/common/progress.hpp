// What a trainer prints: a bar on a terminal, and a line of text or JSON for each epoch.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/options.hpp"
#include "lockstep/lockstep.hpp"

namespace trainer {

/// Named numbers, in the order in which they are printed. NaN prints as null in JSON.
using figures = std::vector<std::pair<std::string, std::variant<std::uint64_t, double>>>;

/// Every rank may call it; only rank 0 prints. It never communicates.
class progress {
 public:
  progress(const lockstep::job& job, const options& shared);
  progress(const progress&) = delete;
  progress& operator=(const progress&) = delete;
  ~progress();

  /// Redraws the bar, at most ten times a second. `epoch` counts from 1.
  void advance(std::uint64_t epoch, std::uint64_t samples_done, std::uint64_t samples);
  void print(const figures& line);
  /// Call it before printing anything else in mid-epoch.
  void erase_bar();

 private:
  bool prints_;
  bool json_;
  bool on_terminal_;
  bool bar_drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

/// Text for people, from rank 0: on stdout, or on stderr under --json.
void say(const lockstep::job& job, const options& shared, const std::string& text);

}  // namespace trainer
