// lockstep-run's flags, spelled as torchrun allows: with hyphens or underscores, or cut to a unique prefix.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/base/text.hpp"
#include "lockstep/error.hpp"

namespace launcher {

using lockstep::detail::concat;

struct flag {
  std::string_view name;
  std::string_view value;    ///< Empty if it takes none.
  std::string_view meaning;  ///< Empty for one of torchrun's that changes nothing here.
  char letter = 0;
};

inline constexpr std::array<flag, 30> known_flags{{
    {"help", "", "Print this", 'h'},
    {"nproc-per-node", "N", "Ranks on this host: a number, gpu, cpu, or auto (the default: GPUs if any, else cores)"},
    {"nnodes", "N", "Hosts in the job (1), or MIN:MAX"},
    {"node-rank", "N", "This host's number, from 0"},
    {"master-addr", "HOST", "The name or address of host 0"},
    {"master-port", "PORT", "Its port (29500 for several hosts)"},
    {"rdzv-backend", "NAME", "static, or c10d, with which hosts need no --node-rank"},
    {"rdzv-endpoint", "HOST[:PORT]", "Host 0 and its port (29400 for c10d)"},
    {"rdzv-id", "NAME", "A name for the job, the same on every host"},
    {"rdzv-conf", "KEY=VALUE,...", "is_host, last_call_timeout, join_timeout (c10d), timeout (static)"},
    {"standalone", "", "One host, whatever the flags for several say"},
    {"min-ranks", "M", "Go on without lost ranks while M remain, if the program can"},
    {"max-restarts", "N", "Start a failed job again, this often (0); under --min-ranks, replace a lost rank"},
    {"shutdown-timeout", "SECONDS", "From a forwarded SIGTERM to SIGKILL (30)"},
    {"tag", "WHICH", "Lines to tag with their rank: all, none, or auto (all but rank 0's stdout)"},
    {"log-dir", "FOLDER", "Where --redirects and --tee write (a temporary folder)"},
    {"redirects", "STREAMS", "Write to files: 1 stdout, 2 stderr, 3 both; or by local rank, as 0:1,1:3", 'r'},
    {"tee", "STREAMS", "The same, and show them too", 't'},
    {"local-ranks-filter", "N,...", "Show only these local ranks' output"},
    {"role", "NAME", "ROLE_NAME, and the tag of --tee's lines"},
    {"no-bind", "", "Do not give each rank cores of its own"},
    {"no-python", "", ""},
    {"module", "", "", 'm'},
    {"use-env", "", ""},
    {"local-addr", "HOST", ""},
    {"monitor-interval", "SECONDS", ""},
    {"start-method", "NAME", ""},
    {"signals-to-handle", "NAMES", ""},
    {"numa-binding", "MODE", ""},
    {"event-log-handler", "NAME", ""},
}};

inline std::string help_text() {
  std::string text =
      "Starts the ranks of a lockstep job on this host.\nUsage: lockstep-run [flags] PROGRAM [arguments]\n\n";
  std::string idle;
  for (const flag& each : known_flags) {
    const std::string short_form = each.letter == 0 ? "" : concat("-", each.letter, ", ");
    if (each.meaning.empty()) {
      idle += concat("\n  ", short_form, "--", each.name, each.value.empty() ? "" : " ", each.value);
      continue;
    }
    std::string usage = concat("  ", short_form, "--", each.name, " ", each.value);
    usage.resize(std::max<std::size_t>(usage.size() + 1, 32), ' ');
    text += concat(usage, each.meaning, "\n");
  }
  return concat(
      text, "\nAccepted for torchrun's sake, and without effect:", idle,
      "\n\nA flag such as --node-rank defaults to a variable such as PET_NODE_RANK. docs/launching.md has more.\n");
}

class command_line {
 public:
  /// The flags end at the program, whose arguments reach it exactly as they were typed.
  command_line(int argc, char** argv) : rest_(argv + std::min(argc, 1), argv + argc) {
    while (!rest_.empty() && rest_.front().size() > 1 && rest_.front().front() == '-') {
      const std::string word = take_word();
      if (word == "--") break;
      read_flag(word);
    }
  }

  /// Null if the flag was not given.
  const char* value(const char* name) const {
    const auto found = values_.find(name);
    return found == values_.end() ? nullptr : found->second.c_str();
  }

  const std::vector<std::string>& command() const noexcept { return rest_; }

 private:
  [[noreturn]] static void refuse(const std::string& reason) {
    throw lockstep::error(lockstep::error_kind::usage, reason + "; see lockstep-run --help");
  }

  static const flag& find_flag(const std::string& typed) {
    std::string name = typed.substr(2);
    std::replace(name.begin(), name.end(), '_', '-');
    std::vector<const flag*> matches;
    for (const flag& each : known_flags) {
      if (typed[1] == '-' ? each.name == name : each.letter == typed[1]) return each;
      if (!name.empty() && each.name.substr(0, name.size()) == name) matches.push_back(&each);
    }
    if (matches.empty()) refuse("unknown flag " + typed);
    if (matches.size() > 1) refuse(concat(typed, " may mean --", matches[0]->name, " or --", matches[1]->name));
    return *matches.front();
  }

  std::string take_word() {
    std::string word = std::move(rest_.front());
    rest_.erase(rest_.begin());
    return word;
  }

  void read_flag(const std::string& word) {
    const std::size_t end = word[1] == '-' ? std::min(word.find('='), word.size()) : 2;
    const flag& found = find_flag(word.substr(0, end));
    std::string& value = values_[std::string(found.name)];
    if (end < word.size()) {
      if (word[1] != '-' && found.value.empty()) refuse("unknown flag " + word);
      value = word.substr(word[end] == '=' ? end + 1 : end);
    } else if (found.value.empty()) {
      value = "1";
    } else if (rest_.empty() || rest_.front().rfind("--", 0) == 0) {
      // As when a script's variable is unset.
      refuse(concat("--", found.name, " needs a value"));
    } else {
      value = take_word();
    }
  }

  std::vector<std::string> rest_;
  std::map<std::string, std::string> values_;
};

}  // namespace launcher
