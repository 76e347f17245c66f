// What the cases of the training suite share.
#pragma once

#include <doctest/doctest.h>

#include <deque>
#include <string>

#include "lockstep/lockstep.hpp"
#include "support/in_group.hpp"
#include "support/ranks.hpp"
#include "support/tensor.hpp"

namespace test::training_suite {

using lockstep::data_parallel;
using lockstep::dtype;
using lockstep::mean_over;
using lockstep::slot;
using lockstep::sum_over;

// From bits, since -Ofast does not promise them otherwise.
inline double not_a_number() {
  return lockstep::detail::bit_cast<double>(lockstep::detail::opaque(std::uint64_t{0x7ff8} << 48U));
}
inline double infinity() {
  return lockstep::detail::bit_cast<double>(lockstep::detail::opaque(std::uint64_t{0x7ff0} << 48U));
}

/// Parameters named "a", "b" and so on, of the given sizes, all zeros.
template <class Transport>
struct model {
  explicit model(const lockstep::communicator<Transport>& world, const std::vector<std::size_t>& sizes = {1},
                 dtype type = dtype::f32) {
    for (const std::size_t size : sizes) {
      values.emplace_back(world, numbers(size));
      gradients.emplace_back(world, numbers(size), type);
      list.add(std::string(1, static_cast<char>('a' + list.size())), values.back(), gradients.back());
    }
  }

  double gradient(std::size_t index = 0) const { return gradients[index].get()[0]; }

  std::deque<tensor<Transport>> values;
  std::deque<tensor<Transport>> gradients;
  lockstep::parameters list;
};

/// `first` on rank 0, `second` elsewhere.
template <class World, class T>
T by_rank(const World& world, T first, T second) {
  return world.rank() == 0 ? first : second;
}

inline void check_refusal(const std::string& cause, const std::function<void()>& action) {
  const std::string message = message_of(action);
  CHECK_MESSAGE(contains(message, cause), message);
}

}  // namespace test::training_suite
