// Links the MPI transport. A job of one rank needs no mpirun.
#include <lockstep/lockstep.hpp>
#include <lockstep/mpi/communicator.hpp>

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, lockstep::job_options{},
                       [](lockstep::job& job) { lockstep::mpi::connect(job).barrier(); });
}
