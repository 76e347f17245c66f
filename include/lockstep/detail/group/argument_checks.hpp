// Refuses the arguments of a collective before anything is sent, and turns its counts into partitions.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/group/part_fit.hpp"
#include "lockstep/detail/group/warning.hpp"

namespace lockstep::detail {

/// A call has at most two partitions, and each is valid until the next of its side is made.
enum class side : std::uint8_t { sent, received };

/// Each check throws a usage error that begins with the call's `name`.
class argument_checks {
 public:
  using counts = const std::vector<std::size_t>&;

  argument_checks(const group& members, memory_kind memory) noexcept : group_(members), memory_(memory) {}

  static bool overlap(const tensor_view& a, const tensor_view& b) noexcept {
    const auto first = reinterpret_cast<std::uintptr_t>(a.data());
    const auto second = reinterpret_cast<std::uintptr_t>(b.data());
    return a.size() != 0 && b.size() != 0 && first < second + b.size_bytes() && second < first + a.size_bytes();
  }

  counts even(std::size_t count) {
    even_counts_.assign(static_cast<std::size_t>(group_.size()), count);
    return even_counts_;
  }

  partition all_at(global_rank root, std::size_t count, side which) {
    return detail::all_at(root.value(), group_.size(), count, offsets_[static_cast<std::size_t>(which)]);
  }

  partition deal(const char* name, counts parts, const tensor_view& whole, side which) {
    if (parts.size() != static_cast<std::size_t>(group_.size())) {
      group_.refuse(name, " got ", parts.size(), " counts for ", group_.size(), " ranks", group_.suffix(),
                    "; give one for each rank");
    }
    std::vector<std::size_t>& offsets = offsets_[static_cast<std::size_t>(which)];
    offsets.assign(1, 0);
    for (const std::size_t part : parts) offsets.push_back(offsets.back() + std::min(part, SIZE_MAX - offsets.back()));
    if (offsets.back() != whole.size()) {
      group_.refuse(name, " has a tensor of ", whole.size(), " elements, but the parts of the ", group_.size(),
                    " ranks", group_.suffix(), " add up to ", offsets.back(),
                    "; resize the tensor, or give counts that fill it");
    }
    return partition(offsets);
  }

  void require_usable(const char* name, const tensor_view& view, bool written) const {
    if (view.data() == nullptr && view.size() != 0) {
      group_.refuse(name, " got a null pointer for ", view.size(), " elements; allocate the tensor first");
    }
    if (view.memory() != memory_kind::host && view.memory() != memory_) {
      group_.refuse(name, " got GPU memory on a host communicator; use lockstep::cuda::connect, or a host_view");
    }
    if (written && view.read_only()) group_.refuse(name, " must write to a tensor that is const; pass one that is not");
  }

  void require_member(const char* name, global_rank index) const {
    if (index.value() >= 0 && index.value() < group_.size()) return;
    group_.refuse(name, " names rank ", index.value(), ", but the ranks are 0 to ", group_.size() - 1, group_.suffix(),
                  group_.log().identity().is_from_split() ? "; a root or a peer is an index in the group" : "");
  }

  void require_pair(const char* name, const tensor_view& in, const tensor_view& out) const {
    require_usable(name, in, false);
    require_usable(name, out, true);
    if (in.type() != out.type()) {
      group_.refuse(name, " got ", name_of(in.type()), " to read and ", name_of(out.type()),
                    " to write; use one dtype");
    }
  }

  void require_apart(const char* name, const tensor_view& a, const tensor_view& b) const {
    if (overlap(a, b)) group_.refuse(name, " cannot work in place; pass tensors that do not overlap");
  }

  void require_own_part(const char* name, const tensor_view& mine, const tensor_view& all, partition layout) const {
    const slice own = layout.part_of(slice_of(all), group_.rank());
    if (mine.size() != own.count) {
      group_.refuse(name, " has ", mine.size(), " elements on this rank, but its count says ", own.count);
    }
    if (overlap(mine, all) && mine.data() != own.data) {
      group_.refuse(name, " got tensors that overlap; in place, this rank's tensor must be its own part of the whole");
    }
  }

  void require_fit(const char* name, const tensor_view& part, const tensor_view& whole) {
    if (part.dimensions() < 2 && whole.dimensions() < 2) return;
    if (const part_fit fit = fit_of(part, whole); fit != part_fit::agrees) object_to(name, part, whole, fit);
  }

 private:
  LOCKSTEP_DETAIL_COLD void object_to(const char* name, const tensor_view& part, const tensor_view& whole,
                                      part_fit fit) {
    const std::string cause = concat(name, " puts parts one after another in memory, which is not how ", describe(part),
                                     " fits into ", describe(whole));
    if (fit == part_fit::differs) group_.refuse(cause, "; copy one of them into the other's layout");
    if (std::exchange(has_doubted_, true)) return;
    warn_as(group_, cause,
            "; give both one layout, joined along the outermost axis, or pass flat views if you mean it");
  }

  const group& group_;
  memory_kind memory_;
  bool has_doubted_ = false;
  std::vector<std::size_t> even_counts_;
  std::array<std::vector<std::size_t>, 2> offsets_;
};

}  // namespace lockstep::detail
