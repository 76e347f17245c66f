// Works out from how a host's ranks ended, and from the cause that they gave, what the launcher says and exits with.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/control/notifier.hpp"

namespace lockstep::detail {

inline std::string signal_text(int number) { return concat("signal ", number, " (", ::strsignal(number), ")"); }

struct process_end {
  int rank = -1;
  bool exited = true;  ///< And was not killed.
  int code = 0;        ///< Its status, or the signal.

  int status() const noexcept { return exited ? code : 128 + code; }
  bool is_clean() const noexcept { return status() == 0; }
  /// As a program does that has saved its work after SIGTERM.
  bool is_stop() const noexcept { return exited && code == stopped_status; }

  std::string text() const {
    return concat("rank ", rank, exited ? concat(" exited with status ", code) : " was killed by " + signal_text(code));
  }
};

class launch_outcome {
 public:
  /// The first stands.
  void note_cause(std::string_view text) {
    if (!cause_.empty()) return;
    cause_ = text;
    constexpr std::string_view prefix = "rank ";
    if (text.substr(0, prefix.size()) != prefix) return;
    blamed_ = static_cast<int>(parse_integer(text.substr(prefix.size(), text.find(':') - prefix.size())).value_or(-1));
  }

  /// What the launcher itself has found wrong.
  void note_finding(std::string text) { finding_ = std::move(text); }

  void note_end(const process_end& end) {
    if (!end.is_clean()) ends_.push_back(end);
  }

  bool blames(int rank) const noexcept { return rank == blamed_; }
  int status() const noexcept { return most_telling().status(); }

  LOCKSTEP_DETAIL_COLD std::string explanation() const {
    const process_end end = most_telling();
    if (cause_.empty() && finding_.empty()) return end.text();
    std::string text = cause_.empty() ? finding_ : cause_;
    // Another host's word of a death may come first, but only this one knows the signal.
    if (end.status() <= 1 || (cause_.empty() && end.exited)) return text;
    if (text.find(end.text()) != std::string::npos) return text;
    return text.insert(std::min(text.find('\n'), text.size()), concat("; ", end.text()));
  }

 private:
  /// Survivors exit with 1 if they catch the cause, and abort if they do not, often before the rank at fault has ended.
  int weight_of(const process_end& end) const noexcept {
    const bool is_blamed = blames(end.rank);
    if (end.is_stop()) return is_blamed ? 6 : 1;
    if (end.status() == 1) return is_blamed ? 4 : 2;
    if (is_blamed) return 6;
    return end.status() == 128 + SIGABRT ? 3 : 5;
  }

  process_end most_telling() const noexcept {
    const auto found = std::max_element(ends_.begin(), ends_.end(), [this](const process_end& a, const process_end& b) {
      return weight_of(a) < weight_of(b);
    });
    return found == ends_.end() ? process_end() : *found;
  }

  std::string cause_;
  int blamed_ = -1;
  std::string finding_;
  std::vector<process_end> ends_;
};

}  // namespace lockstep::detail
