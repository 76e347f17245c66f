// A service's copies to and from its GPU.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/detail/remote/message.hpp"

namespace lockstep::detail::rpc {

class gpu_queue final : public gpu_copier {
 public:
  /// Nothing else uses the communicator.
  explicit gpu_queue(std::shared_ptr<any_comm> own) noexcept : comm_(std::move(own)) {}

  void make_current() override { comm_->make_current(); }

  void download(void* host_to, const void* from, std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    comm_->download(host_to, from, bytes);
  }

  void upload(void* to, const void* host_from, std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (const std::string where = comm_->misplacement(to); !where.empty())
      comm_->refuse("a tensor that a call has made is ", where);
    comm_->upload(to, host_from, bytes);
  }

 private:
  const std::shared_ptr<any_comm> comm_;
  std::mutex mutex_;
};

}  // namespace lockstep::detail::rpc
