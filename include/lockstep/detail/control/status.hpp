// A rank's heartbeat: the calls that it has made since the last one, and the call that holds it up.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/control/wire.hpp"

namespace lockstep::detail {

struct rank_status {
  std::uint64_t collectives = 0;
  std::optional<logged_call> waiting;
  std::vector<logged_call> calls;
};

/// Keeps other ranks' file names alive, since a `call_site` only points at one.
class file_names {
 public:
  const char* keep(std::string_view name) {
    if (name.size() > 4096 || names_.size() >= 4096) return "?";
    return names_.emplace(name).first->c_str();
  }

 private:
  std::set<std::string> names_;
};

/// Describes the log from the call after `reported`, and advances that.
inline std::string encode_status(const call_log& log, std::uint64_t& reported) {
  wire_writer out;
  const char* file = nullptr;
  const auto put_call = [&](const logged_call& c) {
    out.put(c.made.signature).put(c.made.balance).put(c.serial).put(c.running_hash).put(c.made.site.line);
    out.put(c.made.site.file != file);
    if (c.made.site.file != file) out.put_text(c.made.site.file);
    file = c.made.site.file;
  };
  // Read first, so that the count never runs ahead of the calls that go with it.
  const auto waiting = log.waiting_in();
  out.put(log.collectives()).put(waiting.has_value());
  if (waiting) put_call(*waiting);
  for (const logged_call& c : log.recent(call_log::capacity, reported)) {
    put_call(c);
    reported = c.serial;
  }
  return out.bytes();
}

inline rank_status decode_status(std::string_view bytes, file_names& files) {
  wire_reader in(bytes);
  const char* file = "";
  const auto get_call = [&] {
    logged_call c;
    c.made.signature = in.get<call_signature>();
    c.made.balance = in.get<std::uint64_t>();
    c.serial = in.get<std::uint64_t>();
    c.running_hash = in.get<std::uint64_t>();
    c.made.site.line = in.get<int>();
    if (in.get<bool>()) file = files.keep(in.get_text());
    c.made.site.file = file;
    return c;
  };
  rank_status status;
  status.collectives = in.get<std::uint64_t>();
  if (in.get<bool>()) status.waiting = get_call();
  while (!in.done()) status.calls.push_back(get_call());
  return status;
}

/// How many of a rank's calls an error shows.
constexpr std::size_t calls_shown = 3;

/// One indented line for each call. A device may be held up in a call that its host made long before.
inline std::string list_calls(const std::vector<logged_call>& last, const std::optional<logged_call>& waiting) {
  if (last.empty()) return " none";
  std::string text;
  const auto add = [&](const logged_call& c) {
    const std::uint64_t number = c.made.signature.sequence;
    text += concat("\n    ", number == 0 ? "" : concat("#", number, " "), describe(c.made),
                   waiting && waiting->serial == c.serial ? "  <- in this call" : "");
  };
  if (waiting && waiting->serial < last.front().serial) add(*waiting);
  for (const logged_call& c : last) add(c);
  return text;
}

}  // namespace lockstep::detail
