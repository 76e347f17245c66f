#include "embedding/host_math.hpp"
#include "embedding/train.hpp"
#include "lockstep/lockstep.hpp"
#ifdef TRAINER_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
#endif

namespace embedding {

void train_on_host(lockstep::job& job, const settings& chosen) {
  train<host_math>(lockstep::host::connect(job), chosen);
}

#ifdef TRAINER_HAS_MPI
void train_over_mpi(lockstep::job& job, const settings& chosen) {
  train<host_math>(lockstep::mpi::connect(job), chosen);
}
#endif

}  // namespace embedding
