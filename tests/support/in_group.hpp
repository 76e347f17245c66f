// With TEST_IN_GROUP set, the common suites run in a group that is split off a larger job, its ranks in reverse order.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>

namespace test {

inline bool runs_in_group() { return std::getenv("TEST_IN_GROUP") != nullptr; }

/// How large a job a test of so many ranks needs. Where there is room, rank 0 stays outside the group.
inline int job_size_for(int ranks, int room = 4) { return runs_in_group() && ranks < room ? ranks + 1 : ranks; }

/// What errors call member `index` of a test of two or three ranks.
inline std::string rank_name(int index, int ranks) {
  return "rank " + std::to_string(runs_in_group() ? ranks - index : index);
}

/// Calls `body` with the communicator that the test is to use.
template <class World, class Body>
void run_in(World world, int ranks, const Body& body) {
  if (!runs_in_group()) return body(world);
  const bool member = world.rank().value() >= world.size() - ranks;
  World group = world.split(member ? 1 : 0, -world.rank().value());
  if (member) body(group);
}

}  // namespace test
