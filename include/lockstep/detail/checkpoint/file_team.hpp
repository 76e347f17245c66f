// What saving and loading need of a communicator, without its type.
#pragma once

#include <exception>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/checkpoint/tensor_bytes.hpp"
#include "lockstep/job.hpp"

namespace lockstep::detail {

class file_team {
 public:
  template <class Transport>
  explicit file_team(const communicator<Transport>& world)
      : job_(&world.job()), settle_([world] {
          world.barrier();
          world.check();
        }) {
    if constexpr (Transport::device_type::kind != memory_kind::host) {
      auto& device = channel_of(world).device();
      gpu_.download = [world, &device](void* host_to, const void* from, std::size_t bytes) {
        device.enqueue(world.stream(), [&] { device.load(host_to, from, bytes); });
      };
      gpu_.upload = [world, &device](void* to, const void* host_from, std::size_t bytes) {
        device.enqueue(world.stream(), [&] { device.store(to, host_from, bytes); });
        device.wait();
      };
    }
  }

  std::size_t rank() const noexcept { return static_cast<std::size_t>(job_->rank().value()); }
  std::size_t size() const noexcept { return static_cast<std::size_t>(job_->size()); }
  const gpu_copies& gpu() const noexcept { return gpu_; }

  /// Waits until every collective so far is done and known to have matched, so that no file holds undefined values.
  void settle() const { settle_(); }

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
    std::vector<std::string> answers = state_of(*job_).control.all_gather(mine);
    for (std::size_t peer = 0; peer < answers.size(); ++peer) {
      const char outcome = answers[peer].front();
      answers[peer].erase(0, 1);
      if (outcome != '+') {
        throw error(outcome == 'u' ? error_kind::usage : error_kind::data, global_rank(static_cast<int>(peer)),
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
  job* job_;
  std::function<void()> settle_;
  gpu_copies gpu_;
};

}  // namespace lockstep::detail
