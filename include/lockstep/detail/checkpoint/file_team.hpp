// The members of a group as they save or load together.
#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/tensor_bytes.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

class file_team {
 public:
  /// Collective. Waits until every call so far is done and known to have matched, so that no file gets undefined
  /// values.
  file_team(any_comm& comm, call_site site) : group_(comm.group()), context_{purpose::checkpoint, site} {
    comm.check(site);
    all_do([] {});
    if (comm.memory() == memory_kind::host) return;
    gpu_.download = [&comm](void* host_to, const void* from, std::size_t bytes) {
      comm.download(host_to, from, bytes);
    };
    gpu_.upload = [&comm](void* to, const void* host_from, std::size_t bytes) { comm.upload(to, host_from, bytes); };
  }

  const group& members() const noexcept { return group_; }
  std::size_t rank() const noexcept { return static_cast<std::size_t>(group_.rank()); }
  std::size_t size() const noexcept { return static_cast<std::size_t>(group_.size()); }
  const gpu_copies& gpu() const noexcept { return gpu_; }

  /// Collective, before writing there. See `group::claim`.
  void claim(const std::string& path, bool is_fatal) const {
    std::error_code ignored;
    const std::filesystem::path place =
        std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored) / "", ignored);
    group_.claim((place / "").parent_path().string(), is_fatal);
    if (group_.log().identity().is_from_split()) all_do([] {});
  }

  /// Runs `work` on every rank and gathers its answers. If it throws anywhere, all throw the lowest rank's error,
  /// so the ranks stay in step and the caller may train on.
  std::vector<std::string> together(const std::function<std::string()>& work) const {
    std::string mine;
    try {
      mine = "+" + work();
    } catch (const error& failure) {
      mine = concat(failure.kind() == error_kind::usage ? "u" : "d", failure.what());
    } catch (const std::exception& failure) {
      mine = concat("d", failure.what());
    }
    std::vector<std::string> answers = group_.all_gather(operation::exchange, context_, mine);
    for (std::size_t peer = 0; peer < answers.size(); ++peer) {
      const char outcome = answers[peer].front();
      answers[peer].erase(0, 1);
      if (outcome != '+') {
        throw error(outcome == 'u' ? error_kind::usage : error_kind::data, group_.job_rank(static_cast<int>(peer)),
                    answers[peer]);
      }
    }
    return answers;
  }

  void all_do(const std::function<void()>& work) const {
    together([&] {
      work();
      return std::string();
    });
  }

  /// Runs `work` on rank 0, and gives every rank its answer or its error.
  std::string ask_first(const std::function<std::string()>& work) const {
    return together([&] { return rank() == 0 ? work() : std::string(); }).front();
  }

 private:
  group& group_;
  call_context context_;
  gpu_copies gpu_;
};

}  // namespace lockstep::detail
