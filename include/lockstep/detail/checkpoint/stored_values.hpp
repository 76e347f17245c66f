// What a load reads from: the files of a save, or a commit in the ranks' memory.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/part_layout.hpp"

namespace lockstep::detail {

struct wanted_part {
  std::string name;
  part_layout place;
};

class stored_values {
 public:
  virtual ~stored_values() = default;

  /// Those of `keys` that a rank stored.
  virtual std::map<std::string, std::string> blobs_of(std::size_t rank, const std::set<std::string>& keys) = 0;

  /// Every rank calls it once, with all that it is going to read. A whole tensor is the range of all its elements.
  virtual void announce(const std::vector<wanted_part>& parts) = 0;

  /// Copies elements [first, first + count) of the part `wanted` into `to`.
  virtual void read(const std::string& name, const part_layout& wanted, std::byte* to, std::size_t first,
                    std::size_t count) = 0;

  virtual std::string read_whole(const std::string& name) = 0;
};

}  // namespace lockstep::detail
