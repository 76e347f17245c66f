// Finds the rank that differs in what no collective carries, such as its input.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// The same for the same bytes, on the host or on a GPU. Blocks.
inline std::uint64_t digest_of(any_comm& comm, const tensor_view& value) {
  constexpr std::size_t chunk_bytes = std::size_t{1} << 22U;
  const slice bytes{value.data(), value.size_bytes(), dtype::u8};
  std::vector<std::byte> downloaded(value.memory() == memory_kind::host ? 0 : std::min(chunk_bytes, bytes.count));
  std::uint64_t digest = 0;
  for (std::size_t done = 0; done < bytes.count; done += chunk_bytes) {
    slice chunk = bytes.part(done, std::min(chunk_bytes, bytes.count - done));
    if (!downloaded.empty()) {
      comm.download(downloaded.data(), chunk.data, chunk.count);
      chunk.data = downloaded.data();
    }
    digest = fold(digest, checksum_of(chunk));
  }
  return digest;
}

/// The first member with the most common of these, which is member 0 if it is among those that tie.
LOCKSTEP_DETAIL_COLD inline std::size_t most_common(const std::vector<std::string>& values) {
  std::vector<keyed_index> sorted(values.size());
  for (std::size_t index = 0; index < values.size(); ++index) sorted[index] = {fold_text(0, values[index]), index};
  sort_for_set_up(sorted);
  keyed_index best{0, 0};  // how many, and the first
  for (std::size_t begin = 0, end = 0; begin < sorted.size(); begin = end) {
    while (end < sorted.size() && sorted[end].key == sorted[begin].key) ++end;
    const keyed_index run{end - begin, sorted[begin].index};
    if (run.key > best.key || (run.key == best.key && run.index < best.index)) best = run;
  }
  return best.index;
}

/// Collective, and blocks. Fails the job unless all members give the same `own`, which describes `what`.
LOCKSTEP_DETAIL_COLD inline void require_same_text(group& members, std::string_view what, const std::string& own,
                                                   call_site site) {
  const auto judge = [&](const std::vector<std::string>& all) {
    const std::size_t usual = most_common(all);
    std::vector<int> odd;
    std::size_t first = 0;
    for (std::size_t index = 0; index < all.size(); ++index) {
      if (all[index] == all[usual]) continue;
      if (odd.empty()) first = index;
      odd.push_back(members.job_rank(static_cast<int>(index)).value());
    }
    if (odd.empty()) return std::string();
    const std::string text =
        concat("differs from rank ", members.job_rank(static_cast<int>(usual)).value(), " in ", what, members.suffix(),
               ": it has ", all[first], ", and that has ", all[usual],
               odd.size() > 1 ? concat(" (", name_ranks(odd), " differ)") : "", "; give every rank the same");
    return std::string(wire_writer().put(odd[0]).put_text(text).bytes());
  };
  const std::string told = members.decide(operation::exchange, {purpose::user, site}, own, judge);
  if (told.empty()) return;
  wire_reader in(told);
  const global_rank guilty(in.get<int>());
  members.monitor().raise(error(error_kind::mismatch, guilty, std::string(in.get_text())));
}

}  // namespace lockstep::detail
