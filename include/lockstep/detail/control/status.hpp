// A rank's heartbeat: for each of its groups, the calls made since the last one, and the calls that hold it up.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/call.hpp"
#include "lockstep/detail/control/wire.hpp"
#include "lockstep/detail/os/thread_census.hpp"

namespace lockstep::detail {

constexpr int most_ranks = 1 << 16;

/// One member's name for a group. It is plain data, which travels as it is.
struct group_identity {
  std::uint64_t id = 0;  ///< The same on every member, and different in every other group.
  int size = 1;
  int index = 0;  ///< Of this member.

  /// A `connect` numbers its group from 1, and its members are the job's ranks in order. A `split` hashes.
  static constexpr std::uint64_t split_bit = std::uint64_t{1} << 63U;
  bool is_from_split() const noexcept { return (id & split_bit) != 0; }
};

struct logged_call {
  call made;
  std::uint64_t serial = 0;          ///< From 1, over this rank's calls in all groups.
  std::uint64_t batch = 0;           ///< The serial of the first call that was posted with this one.
  std::uint64_t running_hash = 0;    ///< Of the group's collectives up to and including this call.
  std::uint64_t collectives = 0;     ///< How many those are.
  std::uint64_t number = 0;          ///< How many of those are `is_numbered`.
  std::uint64_t message_number = 0;  ///< From 1, over the sends to its peer, or the receives from it.
};

/// Where a member counts the sends to a member, or the receives from it.
constexpr std::size_t message_count_index(std::size_t peer, bool sent) noexcept { return 2 * peer + (sent ? 0 : 1); }

/// How many of a member's sends to one peer, or receives from it, have started.
struct message_count {
  std::uint64_t index = 0;  ///< A `message_count_index`.
  std::uint64_t started = 0;
};

/// How far a member has come in a group. On a GPU, a call starts later than the host makes it.
struct member_progress {
  std::uint64_t collectives = 0;
  std::uint64_t numbered_collectives = 0;
  std::uint64_t started_collectives = 0;
  std::vector<logged_call> waiting;  ///< One collective, or sends and receives posted together.
  int waiting_thread = 0;            ///< 0 if it is the GPU that waits.
  int gpu = -1;
};

struct group_status {
  group_identity identity;
  /// What errors call the group, or nothing for a job's first communicator. Only the first status has it.
  std::string label;
  bool closed = false;
  member_progress progress;
  std::vector<message_count> messages;  ///< Those that have changed: all would grow with the group.
  std::vector<logged_call> calls;
};

struct rank_status {
  std::list<group_status> groups;  ///< Those that have changed.
  /// Where ranks are threads, the one that runs this rank's body; else 0.
  int rank_thread = 0;
  std::optional<thread_census> threads;  ///< When the coordinator has asked.
};

/// Keeps names of files and units alive, since a call only points at them.
class file_names {
 public:
  LOCKSTEP_DETAIL_COLD const char* keep(std::string_view name) {
    for (const std::string& known : names_) {
      if (known == name) return known.c_str();
    }
    return name.size() > 4096 || names_.size() >= 4096 ? "?" : names_.emplace_back(name).c_str();
  }

 private:
  std::list<std::string> names_;
};

LOCKSTEP_DETAIL_COLD inline void encode_calls(const std::vector<logged_call>& calls, wire_writer& out) {
  out.put(std::uint64_t{calls.size()});
  const char* file = nullptr;
  for (const logged_call& c : calls) {
    out.put(c.made.signature).put(c.made.balance).put(c.made.root).put(c.made.site.line);
    out.put(c.serial).put(c.batch).put(c.running_hash).put(c.collectives).put(c.number).put(c.message_number);
    out.put(c.made.site.file != file);
    if (c.made.site.file != file) out.put_text(c.made.site.file);
    file = c.made.site.file;
    if (c.made.signature.is_about_unit()) out.put_text(c.made.unit_name != nullptr ? c.made.unit_name : "?");
  }
}

LOCKSTEP_DETAIL_COLD inline std::vector<logged_call> decode_calls(wire_reader& in, int group_size, file_names& files) {
  std::vector<logged_call> calls;
  const char* file = "";
  for (auto left = in.get<std::uint64_t>(); left != 0; --left) {
    logged_call c;
    in.read(c.made.signature).read(c.made.balance).read(c.made.root).read(c.made.site.line);
    in.read(c.serial).read(c.batch).read(c.running_hash).read(c.collectives).read(c.number).read(c.message_number);
    wire_reader::require(c.message_number == 0 || (c.made.root >= 0 && c.made.root < group_size));
    if (in.get<bool>()) file = files.keep(in.get_text());
    c.made.site.file = file;
    if (c.made.signature.is_about_unit()) c.made.unit_name = files.keep(in.get_text());
    calls.push_back(c);
  }
  return calls;
}

inline group_identity decode_identity(wire_reader& in) {
  const auto identity = in.get<group_identity>();
  wire_reader::require(identity.index >= 0 && identity.index < identity.size && identity.size <= most_ranks);
  return identity;
}

LOCKSTEP_DETAIL_COLD inline std::string encode_status(const rank_status& status) {
  wire_writer out;
  out.put(status.rank_thread).put(status.threads.has_value());
  if (status.threads) out.put_list(status.threads->active).put_list(status.threads->idle);
  for (const group_status& group : status.groups) {
    const member_progress& progress = group.progress;
    out.put(group.identity).put_text(group.label).put(group.closed);
    out.put(progress.collectives).put(progress.numbered_collectives);
    out.put(progress.started_collectives).put(progress.waiting_thread).put(progress.gpu);
    out.put_list(group.messages);
    encode_calls(progress.waiting, out);
    encode_calls(group.calls, out);
  }
  return out.bytes();
}

LOCKSTEP_DETAIL_COLD inline rank_status decode_status(std::string_view bytes, file_names& files) {
  wire_reader in(bytes);
  rank_status status;
  in.read(status.rank_thread);
  if (in.get<bool>()) status.threads = thread_census{in.get_list<int>(), in.get_list<int>()};
  while (!in.done()) {
    group_status group;
    member_progress& progress = group.progress;
    group.identity = decode_identity(in);
    group.label = in.get_text();
    in.read(group.closed)
        .read(progress.collectives)
        .read(progress.numbered_collectives)
        .read(progress.started_collectives);
    in.read(progress.waiting_thread).read(progress.gpu);
    group.messages = in.get_list<message_count>();
    progress.waiting = decode_calls(in, group.identity.size, files);
    group.calls = decode_calls(in, group.identity.size, files);
    status.groups.push_back(std::move(group));
  }
  return status;
}

/// " in the group of ranks 0-2 (split at train.cpp:7)", or nothing for a group without a label.
LOCKSTEP_DETAIL_COLD inline std::string in_group(const std::string& label) {
  return label.empty() ? label : " in " + label;
}

}  // namespace lockstep::detail
