// The failure table on the MPI transport, under Open MPI's own launcher.
#include "failure/rows.hpp"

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
