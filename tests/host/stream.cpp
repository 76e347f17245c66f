#include "lockstep/detail/device/host/stream.hpp"

#include <doctest/doctest.h>

#include <stdexcept>

namespace {

struct journal {
  std::vector<std::size_t> done;

  void note(std::size_t index) {
    if (index == 13) throw std::runtime_error("unlucky");
    done.push_back(index);
  }
};

}  // namespace

TEST_CASE("a stream keeps order, carries a failure to join, and drops what followed it") {
  for (const bool progress_thread : {false, true}) {
    journal log;
    lockstep::detail::host_stream stream(progress_thread);
    for (const std::size_t index : {3U, 1U, 13U, 2U})
      stream.submit(lockstep::detail::task_of<&journal::note>(log, index));
    CHECK_THROWS_WITH(stream.join(), "unlucky");
    stream.submit(lockstep::detail::task_of<&journal::note>(log, 5));
    stream.join();
    CHECK(log.done == std::vector<std::size_t>{3, 1, 5});
  }
}
