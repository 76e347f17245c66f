// What `sharded_parameters` holds: a model as names and shapes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

struct described_parameter {
  std::string name;
  std::size_t unit = 0;
  std::vector<std::int64_t> shape;
  bool is_frozen = false;
};

struct described_model {
  std::vector<std::string> units;
  std::vector<described_parameter> parameters;
};

}  // namespace lockstep::detail
