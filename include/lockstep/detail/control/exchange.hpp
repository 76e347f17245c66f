// An exchange of small data as the coordinator sees it: the members' parts come in, and each is told its outcome.
// No shape gives every member every part, which would cost rank 0 the square of the ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/status.hpp"

namespace lockstep::detail {

/// Who hears what. The first member is the source, or for a gather the target.
enum class exchange_shape : std::uint8_t { broadcast, scatter, gather };

/// What one member may contribute.
constexpr std::size_t largest_exchange_part = largest_control_message - 64;

/// The first member's part in a scatter. Members that are to hear the same share a text.
struct dealt_texts {
  std::vector<std::string> texts;
  std::vector<std::size_t> of_member;  ///< Places in `texts`.

  LOCKSTEP_DETAIL_COLD std::string encode() const {
    wire_writer out;
    out.put_list(of_member);
    for (const std::string& text : texts) out.put_text(text);
    return out.bytes();
  }
};

/// An outcome is the group's id, whether another message of it follows, and parts.
inline wire_writer begin_outcome(std::uint64_t group, bool continues) {
  wire_writer out;
  out.put(group).put(continues);
  return out;
}

class pending_exchange {
 public:
  using sender = std::function<void(int rank, const control_frame& outcome)>;

  /// Takes a contribution after its identity, and gives what is wrong with it.
  LOCKSTEP_DETAIL_COLD std::optional<fault> add(int rank, const group_identity& member, wire_reader& in) {
    const auto size = static_cast<std::size_t>(member.size);
    const auto running_hash = in.get<std::uint64_t>();
    const auto shape = in.get<exchange_shape>();
    const std::string_view part = in.get_text();
    if (parts_.empty()) {
      parts_ = std::vector<std::string>(size);
      ranks_.assign(size, -1);
      earliest_ = rank;
      running_hash_ = running_hash;
      shape_ = shape;
    }
    const auto index = static_cast<std::size_t>(member.index);
    wire_reader::require(parts_.size() == size && ranks_[index] < 0);
    // The heartbeats have found any difference that they hold; this covers calls that fell out of a log.
    if (running_hash != running_hash_) {
      return fault{error_kind::mismatch, -1,
                   concat("rank ", earliest_, " and rank ", rank, " made different calls before this one")};
    }
    // Before it is kept, or every rank could leave 64 MiB here.
    bytes_ += part.size();
    if (bytes_ > largest_control_message + size * room_for_each_member) {
      return fault{
          error_kind::usage, -1,
          "the ranks' set-up messages come to more than 64 MiB, and 4 MiB for each rank; give the model or the "
          "checkpoint fewer tensors, or shorter names"};
    }
    parts_[index] = part;
    ranks_[index] = rank;
    ++arrived_;
    return std::nullopt;
  }

  bool is_complete() const noexcept { return arrived_ == parts_.size(); }

  LOCKSTEP_DETAIL_COLD void answer(std::uint64_t group, const sender& send) {
    if (shape_ == exchange_shape::gather) return answer_gather(group, send);
    if (shape_ == exchange_shape::scatter) return answer_scatter(group, send);
    const control_frame frame = frame_with(group, parts_[0]);
    for (const int rank : ranks_) send(rank, frame);
  }

 private:
  static constexpr std::size_t room_for_each_member = std::size_t{4} << 20U;

  static control_frame frame_with(std::uint64_t group, std::string_view part) {
    return {message_kind::outcome, begin_outcome(group, false).put_text(part).bytes()};
  }

  LOCKSTEP_DETAIL_COLD void answer_gather(std::uint64_t group, const sender& send) {
    constexpr std::size_t message_bytes = std::size_t{1} << 20U;
    for (std::size_t begin = 0, end = 0; begin < parts_.size(); begin = end) {
      std::size_t bytes = parts_[end++].size();
      while (end < parts_.size() && (bytes += parts_[end].size()) < message_bytes) ++end;
      wire_writer out = begin_outcome(group, end < parts_.size());
      for (std::size_t index = begin; index < end; ++index) out.put_text(std::exchange(parts_[index], {}));
      send(ranks_[0], {message_kind::outcome, out.bytes()});
    }
    const control_frame nothing(message_kind::outcome, begin_outcome(group, false).bytes());
    for (std::size_t index = 1; index < ranks_.size(); ++index) send(ranks_[index], nothing);
  }

  LOCKSTEP_DETAIL_COLD void answer_scatter(std::uint64_t group, const sender& send) const {
    wire_reader in(parts_[0]);
    const auto of_member = in.get_list<std::size_t>();
    std::vector<control_frame> frames;
    while (!in.done()) frames.push_back(frame_with(group, in.get_text()));
    wire_reader::require(of_member.size() == ranks_.size());
    for (std::size_t index = 0; index < ranks_.size(); ++index) {
      wire_reader::require(of_member[index] < frames.size());
      send(ranks_[index], frames[of_member[index]]);
    }
  }

  // By index in the group.
  std::vector<std::string> parts_;
  std::vector<int> ranks_;

  std::size_t arrived_ = 0;
  std::size_t bytes_ = 0;
  int earliest_ = -1;
  std::uint64_t running_hash_ = 0;
  exchange_shape shape_{};
};

}  // namespace lockstep::detail
