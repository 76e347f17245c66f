#include "lockstep/host.hpp"
#include "rows/rows_suite.hpp"

namespace rows_test {

struct shared_memory {
  static void run(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
    test::on_threads(ranks, [&](lockstep::job& job) {
      auto world = lockstep::host::connect(job);
      body(world);
    });
  }
};

ROWS_SUITE(shared_memory);

}  // namespace rows_test
