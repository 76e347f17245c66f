// What a rank and its launcher tell each other under --min-ranks, on a socket that only those two share.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

constexpr const char* survival_socket_variable = "LOCKSTEP_SURVIVAL_SOCKET";

struct survival_message {
  enum class kind : std::uint8_t {
    // From a rank.
    waiting,   ///< For a job. The body is the number of its call of `run`, from 1.
    stored,    ///< It has stored or loaded a checkpoint. The body is a hash of that one's name.
    failed,    ///< The body is its job's fault. The rank may still be far from the end of its body.
    finished,  ///< Every rank's body has returned. The launcher also says this, to a rank that has not heard it.
    // From the launcher.
    placed,     ///< The body is a `job_place`.
    abandoned,  ///< The job that the rank may be joining has lost a rank.
    given_up,
  };

  kind what = kind::given_up;
  std::string body;

  /// Any thread may send. What the other end is too dead or too stalled to take is dropped.
  void send(int socket) const {
    const std::string bytes = concat(wire_writer().put(what).bytes(), std::string_view(body).substr(0, largest_body));
    while (::send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno == EINTR) continue;
  }

  /// Nothing if the other end has gone, or with MSG_DONTWAIT if there is no message.
  LOCKSTEP_DETAIL_COLD static std::optional<survival_message> receive(int socket, int flags) {
    std::string bytes(largest_body + 1, '\0');
    ssize_t got = 0;
    // If the other end has gone with a message unread, that is reported once, ahead of its own last messages.
    while ((got = ::recv(socket, bytes.data(), bytes.size(), flags)) < 0 && (errno == EINTR || errno == ECONNRESET))
      continue;
    if (got <= 0) return std::nullopt;
    return survival_message{wire_reader(bytes).get<kind>(), bytes.substr(1, static_cast<std::size_t>(got) - 1)};
  }

  static survival_message of(fault cause) {
    cause.text.resize(std::min(cause.text.size(), fault::longest_text));
    return {kind::failed, encode_fault(cause)};
  }

 private:
  static constexpr std::size_t largest_body = 2 * fault::longest_text;
};

/// Seconds to add to the timeout when waiting for a process that may itself be waiting out the timeout.
inline constexpr double deadline_margin = 2;

/// Whether the job fails even if it has also lost a rank: the program is at fault, and would be so again.
inline bool is_beyond_recovery(const fault& cause) noexcept {
  if (cause.kind == error_kind::rank_lost)
    return !cause.gone && cause.thrown_on >= 0 && (cause.rank < 0 || cause.rank == cause.thrown_on);
  return cause.kind == error_kind::usage || cause.kind == error_kind::mismatch || cause.kind == error_kind::data;
}

/// A rank's place in one job of those that a call of `run` goes through.
struct job_place {
  struct numbers {
    std::uint64_t job = 0;     ///< The same on every rank, and different in each job.
    std::uint64_t number = 0;  ///< From 1; a later job has a higher one.
    std::uint64_t launch = 0;  ///< The same in all the jobs that these launchers start.
    int rank = 0;
    int size = 1;
    int local_rank = 0;
    int local_size = 1;
    int hosts = 1;
    int largest_host = 1;  ///< Its ranks.
    int master_port = 0;
    int recoveries = 0;  ///< So far, in this call of `run`.
  };

  static constexpr std::size_t most_causes = 16;
  static constexpr std::size_t longest_cause = 2048;

  numbers facts;
  std::string master_address;
  std::vector<std::uint64_t> stored;  ///< All that ranks have said they stored, in the earlier jobs of this call.
  std::vector<std::string> causes;    ///< Of the last recoveries, oldest first. Each is a line for the user.

  LOCKSTEP_DETAIL_COLD std::string encode() const {
    wire_writer out;
    out.put(facts).put_text(master_address).put_list(stored);
    for (const std::string& cause : causes) out.put_text(cause);
    return out.bytes();
  }

  LOCKSTEP_DETAIL_COLD static job_place decode(std::string_view bytes) {
    wire_reader in(bytes);
    job_place place{in.get<numbers>(), std::string(in.get_text()), in.get_list<std::uint64_t>(), {}};
    while (!in.done()) place.causes.emplace_back(in.get_text());
    return place;
  }
};

}  // namespace lockstep::detail
