// The members of a group as they save or load together.
#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/checkpoint/byte_mover.hpp"
#include "lockstep/detail/checkpoint/tensor_bytes.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// One path for all the ways to name a file or folder.
inline std::string place_of(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::path place =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored) / "", ignored);
  return (place / "").parent_path().string();
}

inline std::string encode_names(const std::set<std::string>& names) {
  wire_writer out;
  for (const std::string& name : names) out.put_text(name);
  return out.bytes();
}

inline std::set<std::string> decode_names(std::string_view bytes) {
  std::set<std::string> names;
  for (wire_reader in(bytes); !in.done();) names.emplace(in.get_text());
  return names;
}

/// The parts of one stage are whole tensors, so nothing else would show that the others' are missing.
inline void require_all_stages(const group& members, const shard_listing& model) {
  for (std::size_t stage = 0; stage < model.stages.size(); ++stage) {
    if (members.has_member(model.stages[stage])) continue;
    members.refuse("stage ", stage, " (rank ", model.stages[stage], ") would be missing from what is saved",
                   members.suffix(), "; pass a communicator that has all stages of the pipeline");
  }
}

inline gpu_copies gpu_copies_of(any_comm& comm) {
  if (comm.memory() == memory_kind::host) return {};
  return {[&comm](const void* data) { return comm.misplacement(data); },
          [&comm](void* host_to, const void* from, std::size_t bytes) { comm.download(host_to, from, bytes); },
          [&comm](void* to, const void* host_from, std::size_t bytes) { comm.upload(to, host_from, bytes); }};
}

/// A GPU's communicator stages the bytes, so they go in chunks.
inline void move_in_chunks(const byte_mover& mover, void* bytes, std::size_t size, int from, int to) {
  for (std::size_t done = 0; done < size; done += file_chunk_bytes)
    mover(host_view(static_cast<std::byte*>(bytes) + done, std::min(file_chunk_bytes, size - done), dtype::u8), from,
          to);
}

class file_team {
 public:
  /// Collective. Waits until every call so far is done and known to have matched, so that no file gets undefined
  /// values.
  file_team(any_comm& comm, call_site site)
      : group_(comm.group()), context_{purpose::checkpoint, site}, gpu_(gpu_copies_of(comm)) {
    comm.check(site);
    all_do([] {});
  }

  /// Local. For host memory, on a group that nothing else uses.
  file_team(group& own, call_site site) : group_(own), context_{purpose::checkpoint, site} {}

  const group& members() const noexcept { return group_; }
  std::size_t rank() const noexcept { return static_cast<std::size_t>(group_.rank()); }
  std::size_t size() const noexcept { return static_cast<std::size_t>(group_.size()); }
  global_rank job_rank(std::size_t member) const noexcept { return group_.job_rank(static_cast<int>(member)); }
  const gpu_copies& gpu() const noexcept { return gpu_; }

  /// Collective, before writing there. See `group::claim`.
  void claim(const std::string& path, bool is_fatal) const {
    group_.claim(place_of(path), is_fatal);
    if (group_.log().identity().is_from_split()) all_do([] {});
  }

  /// Runs `work` on every rank, and gives each what `judge` makes of all the answers on rank 0. If either throws, all
  /// throw the lowest rank's error, so the ranks stay in step and the caller may train on.
  std::string decide(const std::function<std::string()>& work,
                     const std::function<std::string(std::vector<std::string>&)>& judge) const {
    const auto judge_or_blame = [&](std::vector<std::string>& outcomes) {
      for (std::size_t peer = 0; peer < outcomes.size(); ++peer) {
        if (outcomes[peer].front() != '+') return wire_writer().put(peer).bytes() + outcomes[peer];
        outcomes[peer].erase(0, 1);
      }
      return wire_writer().put(std::size_t{0}).bytes() + outcome_of([&] { return judge(outcomes); });
    };
    const std::string verdict = group_.decide(operation::exchange, context_, outcome_of(work), judge_or_blame);
    return answer_in(verdict.substr(sizeof(std::size_t)), wire_reader(verdict).get<std::size_t>());
  }

  /// The same without answers.
  void all_do(const std::function<void()>& work) const {
    const auto without_answer = [&] {
      work();
      return std::string();
    };
    decide(without_answer, [](std::vector<std::string>&) { return std::string(); });
  }

  struct member_answer {
    std::size_t member = 0;
    std::string text;
  };

  /// Runs `work` on every rank, and gives each the lowest rank's answer that is not empty.
  std::optional<member_answer> first_answer(const std::function<std::string()>& work) const {
    const std::string found = decide(work, [](std::vector<std::string>& answers) {
      for (std::size_t peer = 0; peer < answers.size(); ++peer) {
        if (!answers[peer].empty()) return wire_writer().put(peer).bytes() + answers[peer];
      }
      return std::string();
    });
    if (found.empty()) return std::nullopt;
    return member_answer{wire_reader(found).get<std::size_t>(), found.substr(sizeof(std::size_t))};
  }

  /// Runs `work` on one rank, and gives every rank its answer or its error.
  std::string ask(std::size_t member, const std::function<std::string()>& work) const {
    if (member == 0)
      return answer_in(group_.broadcast(operation::exchange, context_, rank() == 0 ? outcome_of(work) : ""), 0);
    return decide([&] { return rank() == member ? work() : std::string(); },
                  [&](std::vector<std::string>& answers) { return std::move(answers[member]); });
  }

  std::string ask_first(const std::function<std::string()>& work) const { return ask(0, work); }

  /// Gives rank 0 every rank's part, and the others none.
  std::vector<std::string> gather(const std::string& mine) const {
    return group_.gather(operation::exchange, context_, mine);
  }

  /// Gives each rank what rank 0 has dealt to it.
  std::string scatter(const dealt_texts& on_first) const {
    return group_.scatter(operation::exchange, context_, on_first);
  }

  /// Gives rank 0 the sum, and the others 0.
  std::uint64_t sum_on_first(std::uint64_t mine) const {
    std::uint64_t sum = 0;
    for (const std::string& part : gather(std::to_string(mine))) sum += std::stoull(part);
    return sum;
  }

  /// Gives rank 0 the names that any rank has, and the others none.
  std::set<std::string> unite_on_first(const std::set<std::string>& mine) const {
    std::set<std::string> all;
    for (const std::string& part : gather(encode_names(mine))) all.merge(decode_names(part));
    return all;
  }

  /// Gives them to every rank. Most ranks have only rank 0's, so they send only the rest.
  std::set<std::string> unite(const std::set<std::string>& mine) const {
    std::set<std::string> all = decode_names(ask_first([&] { return encode_names(mine); }));
    std::set<std::string> others;
    for (const std::string& name : mine) {
      if (all.count(name) == 0) others.insert(name);
    }
    others = unite_on_first(others);
    all.merge(decode_names(ask_first([&] { return encode_names(others); })));
    return all;
  }

 private:
  /// The answer or the error, behind a letter that says which.
  static std::string outcome_of(const std::function<std::string()>& work) {
    try {
      return "+" + work();
    } catch (const error& failure) {
      return concat(failure.kind() == error_kind::usage ? "u" : "d", failure.what());
    } catch (const std::exception& failure) {
      return concat("d", failure.what());
    }
  }

  std::string answer_in(std::string outcome, std::size_t member) const {
    const char letter = outcome.front();
    outcome.erase(0, 1);
    if (letter != '+') throw error(letter == 'u' ? error_kind::usage : error_kind::data, job_rank(member), outcome);
    return outcome;
  }

  group& group_;
  call_context context_;
  gpu_copies gpu_;
};

}  // namespace lockstep::detail
