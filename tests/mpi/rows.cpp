// The failure table on the MPI transport, under Open MPI's own launcher.
#include "failure/rows.hpp"

#include <list>

test::words rows::command(const std::string& mode) {
  using test::operator+;
  // mpirun's pause before it ends the survivors is needed only where it may see the fault before they do.
  const char* pause = mode == "kill" ? "1" : "0";
  return test::words{test::program("MPIRUN"),
                     "--oversubscribe",
                     "--bind-to",
                     "none",
                     "--mca",
                     "btl",
                     "self,vader",
                     "--mca",
                     "odls_base_sigkill_timeout",
                     pause,
                     "-n",
                     "3"} +
         test::scenario(mode);
}

bool rows::survivors_may_throw() { return false; }

TEST_CASE("F2: a rank that stops inside one of MPI's blocking calls ends the job at the deadline") {
  std::list<test::process> jobs;
  for (const char* function : {"MPI_Init_thread", "MPI_Comm_dup", "MPI_Finalize"}) {
    jobs.emplace_back(rows::command("sound"),
                      test::words{"LOCKSTEP_TIMEOUT=4", test::concat("SCENARIO_STOP_IN=", function)});
  }
  for (test::process& job : jobs) {
    CHECK(job.finish() > 0);
    CHECK(test::lacks(job.errors(), {"LOCKSTEP_TIMEOUT sets the deadline"}) == "");
    CHECK(test::eventually([&] { return job.ranks_are_gone(); }));
  }
}
