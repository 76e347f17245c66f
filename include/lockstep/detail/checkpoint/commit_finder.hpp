// Finds the newest commit of which the ranks of a new job still have every part between them.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/commit_store.hpp"
#include "lockstep/detail/checkpoint/file_team.hpp"

namespace lockstep::detail {

/// The same on every rank.
struct found_commit {
  /// Plain data, which travels as it is.
  struct holders {
    int first = -1;
    int count = 0;

    void add(std::size_t member) noexcept { first = count++ == 0 ? static_cast<int>(member) : first; }
  };

  commit_name name;  ///< Of no job, if no commit is whole.
  std::vector<std::uint64_t> part_bytes;
  holders of_shared;
  std::vector<holders> of_parts;
  bool has_progress = false;  ///< An earlier job is known to have stored or loaded the state.
  std::string loss;           ///< What the newest commit lacks, if none is whole.

  bool exists() const noexcept { return name.job != 0; }
};

class commit_finder {
 public:
  /// Collective.
  static found_commit find(const file_team& team, const commit_store& store, bool has_progress) {
    const std::string verdict = team.decide([&] { return inventory(store, has_progress); }, judge);
    wire_reader in(verdict);
    return {in.get<commit_name>(),
            in.get_list<std::uint64_t>(),
            in.get<found_commit::holders>(),
            in.get_list<found_commit::holders>(),
            in.get<bool>(),
            std::string(in.get_text())};
  }

 private:
  /// All that a rank holds. It does not grow with the ranks.
  static std::string inventory(const commit_store& store, bool has_progress) {
    wire_writer out;
    out.put(has_progress);
    for (const held_commit& each : store.commits) {
      if (each.name.job == 0) continue;
      const std::vector<std::uint64_t>& bytes = each.part_bytes;
      out.put(each.name).put(bytes.size()).put(bytes.size() - count_of(bytes, 0));
      out.put(each.shared.size() != 0).put(each.parts.size());
      for (const auto& part : each.parts) out.put(part.first).put(part.second.size());
    }
    return out.bytes();
  }

  static std::size_t count_of(const std::vector<std::uint64_t>& values, std::uint64_t value) {
    return static_cast<std::size_t>(std::count(values.begin(), values.end(), value));
  }

  struct candidate {
    found_commit seen;
    std::size_t parts = 0;  ///< That it was made with.
  };

  /// On rank 0.
  static std::string judge(std::vector<std::string>& inventories) {
    std::map<commit_name, candidate> candidates;
    bool has_progress = false;
    for (std::size_t member = 0; member < inventories.size(); ++member) {
      wire_reader in(inventories[member]);
      has_progress = in.get<bool>() || has_progress;
      while (!in.done()) {
        const auto name = in.get<commit_name>();
        note(in, member, candidates[name]);
        candidates[name].seen.name = name;
      }
    }
    found_commit found;
    for (auto each = candidates.rbegin(); each != candidates.rend() && !found.exists(); ++each) {
      const std::string loss = loss_of(each->second);
      if (loss.empty()) found = each->second.seen;
      if (!found.exists()) found.loss = loss;
    }
    wire_writer out;
    out.put(found.name).put_list(found.part_bytes).put(found.of_shared).put_list(found.of_parts);
    return out.put(has_progress).put_text(found.loss).bytes();
  }

  static void note(wire_reader& in, std::size_t member, candidate& commit) {
    found_commit& seen = commit.seen;
    seen.part_bytes.resize(in.get<std::size_t>());
    seen.of_parts.resize(seen.part_bytes.size());
    in.read(commit.parts);
    if (in.get<bool>()) seen.of_shared.add(member);
    for (auto left = in.get<std::size_t>(); left != 0; --left) {
      const auto rank = in.get<std::size_t>();
      in.read(seen.part_bytes.at(rank));
      seen.of_parts[rank].add(member);
    }
  }

  static std::string loss_of(const candidate& commit) {
    const std::vector<std::uint64_t>& bytes = commit.seen.part_bytes;
    if (commit.seen.of_shared.count == 0) return "every rank that had its tensors is lost";
    const std::size_t missing = commit.parts - (bytes.size() - count_of(bytes, 0));
    if (missing == 0) return {};
    if (commit.parts != bytes.size()) return concat(counted(missing, "part"), " of it went with both their holders");
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < bytes.size(); ++rank) {
      if (bytes[rank] == 0) ranks.push_back(static_cast<int>(rank));
    }
    return concat("the part of ", name_ranks(ranks), " (of ", bytes.size(), ") is lost, and so is its partner's copy");
  }
};

}  // namespace lockstep::detail
