// What a program has added to a checkpoint.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/part_layout.hpp"
#include "lockstep/detail/checkpoint/tensor_form.hpp"

namespace lockstep::detail {

/// A tensor that every rank holds, or this rank's part of a sharded one.
struct state_item {
  std::string name;
  tensor_view view;
  tensor_form whole;
  part_layout place;
  bool sharded = false;
};

/// What one rank saves and loads. All of it is borrowed.
struct rank_state {
  std::vector<state_item> items;
  std::map<std::string, std::string*> blobs;
};

}  // namespace lockstep::detail
