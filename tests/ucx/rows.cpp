// The failure table on the UCX transport, under lockstep-run.
#include "failure/rows.hpp"

test::words rows::command(const std::string& mode, int ranks) {
  return test::lockstep_run(ranks, test::scenario(mode));
}

bool rows::survivors_may_throw() { return true; }

TEST_CASE("a device that UCX does not have is named, with the variable that chose it") {
  test::process job(rows::command("sound"), {"UCX_NET_DEVICES=absent0"});
  rows::check_named(job, {"cannot start UCX", "UCX_NET_DEVICES"}, 3);
  CHECK(test::occurrences(job.errors(), "UCX says: network device 'absent0'") > 0);
  CHECK(test::occurrences(job.output(), "absent0") == 0);
}
