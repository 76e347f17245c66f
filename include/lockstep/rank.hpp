// A rank's place in the job and its place on its host are different types, so that one cannot
// stand in for the other, as when a GPU is chosen by the global rank.
#pragma once

#include <iosfwd>

namespace lockstep {
namespace detail {

template <class Tag>
class basic_rank {
 public:
  constexpr basic_rank() noexcept = default;
  constexpr explicit basic_rank(int value) noexcept : value_(value) {}
  constexpr int value() const noexcept { return value_; }

  friend constexpr bool operator==(basic_rank a, basic_rank b) noexcept { return a.value_ == b.value_; }
  friend constexpr bool operator!=(basic_rank a, basic_rank b) noexcept { return a.value_ != b.value_; }
  friend constexpr bool operator<(basic_rank a, basic_rank b) noexcept { return a.value_ < b.value_; }
  friend constexpr bool operator==(basic_rank a, int b) noexcept { return a.value_ == b; }
  friend constexpr bool operator!=(basic_rank a, int b) noexcept { return a.value_ != b; }

  template <class Char, class Traits>
  friend std::basic_ostream<Char, Traits>& operator<<(std::basic_ostream<Char, Traits>& out, basic_rank rank) {
    return out << rank.value_;
  }

 private:
  int value_ = 0;
};

struct global_rank_tag;
struct local_rank_tag;

}  // namespace detail

/// A rank's index in a job or a communicator, from 0. `value()` gives the number.
using global_rank = detail::basic_rank<detail::global_rank_tag>;

/// A rank's index among the ranks of its own host.
using local_rank = detail::basic_rank<detail::local_rank_tag>;

}  // namespace lockstep
