#include "common/connect.hpp"
#include "embedding/host_math.hpp"
#include "embedding/train.hpp"
#include "lockstep/lockstep.hpp"
#ifdef TRAINER_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
#endif

namespace embedding {

int train_on_host(lockstep::job& job, const settings& chosen) {
  return train<host_math>(trainer::connect_cpus(job), chosen);
}

#ifdef TRAINER_HAS_MPI
int train_over_mpi(lockstep::job& job, const settings& chosen) {
  return train<host_math>(lockstep::mpi::connect(job), chosen);
}
#endif

}  // namespace embedding
