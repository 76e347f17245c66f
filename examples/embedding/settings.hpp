// The embedding trainer's flags, and its entry on each transport.
#pragma once

#include <cstdint>
#include <string>

#include "common/options.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

struct settings {
  trainer::options shared;
  std::uint64_t factors = 64;
  std::string generate;
  std::string tables = "sharded";
  std::string y_range;
  double weight_decay = 0.01;
  std::string recommend;
  std::uint64_t top = 10;
  std::string items;
  bool sparse = false;
  bool skip_bad_rows = false;
};

// They return the exit status.
int train_on_host(lockstep::job& job, const settings& chosen);
int train_over_mpi(lockstep::job& job, const settings& chosen);
int train_on_gpu(lockstep::job& job, const settings& chosen);

}  // namespace embedding
