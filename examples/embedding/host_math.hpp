// The ratings model's arithmetic on the CPU.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

#include "embedding/rating_range.hpp"
#include "embedding/text.hpp"
#include "embedding/update_rule.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class host_math {
 public:
  /// Zeroed, and on huge pages where the system has them: a random row of a large table otherwise misses the TLB.
  template <class T>
  class array {
   public:
    explicit array(std::size_t size) : size_(size), data_(nullptr, unmap{std::max<std::size_t>(1, size * sizeof(T))}) {
      const std::size_t bytes = data_.get_deleter().bytes;
      void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages == MAP_FAILED) {
        throw std::runtime_error(
            concat("there is no room for ", bytes >> 20U, " MiB; use fewer --factors or rows, or more hosts"));
      }
      data_.reset(static_cast<T*>(pages));
      ::madvise(pages, bytes, MADV_HUGEPAGE);
      std::fill_n(data_.get(), size, T{});  // so that no step pays for page faults
    }

    T* data() const noexcept { return data_.get(); }
    lockstep::tensor_view view(std::size_t count) const noexcept { return lockstep::host_view(data(), count); }
    lockstep::tensor_view view() const noexcept { return view(size_); }
    void write(std::size_t offset, const T* from, std::size_t count) { std::copy_n(from, count, data() + offset); }
    void read(T* to, std::size_t count) const { std::copy_n(data(), count, to); }

   private:
    struct unmap {
      std::size_t bytes;
      void operator()(T* pages) const noexcept { ::munmap(pages, bytes); }
    };

    std::size_t size_;
    std::unique_ptr<T, unmap> data_;
  };

  explicit host_math(std::size_t /*most_samples*/) noexcept {}

  static void gather(const table_state& table, const std::uint32_t* indices, std::size_t count, float* rows) noexcept;

  /// `rows` holds each sample's user and then its item. Adds up the squared errors, and if asked replaces the rows
  /// with that sum's gradients.
  void score(float* rows, const float* targets, std::size_t samples, std::size_t width, rating_range range,
             bool differentiate) noexcept;
  double take_squared_error() noexcept { return std::exchange(squared_error_, 0); }

  static void update(const table_state& table, const touched_rows& touched, const update_rule& rule) noexcept;
  static void wait() noexcept {}

 private:
  double squared_error_ = 0;
};

}  // namespace embedding
