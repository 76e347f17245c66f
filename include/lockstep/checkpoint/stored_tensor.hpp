// One entry in the list of what a weight file or a checkpoint holds.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

struct stored_tensor {
  std::string name;
  std::string type;  ///< As safetensors spells it: "F32", "BF16", "I64", "BOOL", "F8_E4M3" and so on.
  std::vector<std::uint64_t> shape;
};

}  // namespace lockstep
