// What a `step_result` asks of the engine, whatever its device.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::detail {

/// Each call throws unless `step` is the number of the latest step.
class step_reader {
 public:
  virtual double total_weight(std::uint64_t step) = 0;
  virtual bool any_rank_had_data(std::uint64_t step) = 0;
  virtual bool stop_requested(std::uint64_t step) = 0;
  virtual bool was_dropped(std::uint64_t step) = 0;
  virtual bool overflowed(std::uint64_t step) = 0;
  virtual bool was_used(std::uint64_t step, std::size_t parameter) = 0;
  virtual const std::uint32_t* overflow_flag(std::uint64_t step) = 0;

 protected:
  ~step_reader() = default;
};

}  // namespace lockstep::detail
