// The names of the reference on MPI. It runs as a job of one rank, or under mpirun.
#include <doctest/doctest.h>
#include <mpi.h>

#include <type_traits>

#include "any_transport.hpp"
#include "lockstep/lockstep.hpp"
#include "lockstep/mpi/communicator.hpp"
#include "support.hpp"

static_assert(std::is_same_v<lockstep::mpi::communicator, lockstep::communicator<lockstep::mpi::transport>>);
static_assert(!std::is_same_v<lockstep::mpi::transport, lockstep::host::transport>);

TEST_CASE("all that takes a world, on MPI") {
  release::on_ranks(1, [](lockstep::job& job) {
    lockstep::mpi::meet(job);
    lockstep::mpi::meet(job, MPI_COMM_WORLD);
    lockstep::mpi::communicator world = lockstep::mpi::connect(job);
    release::use_world<release::host_memory>(world);

    lockstep::mpi::options options;
    CHECK((options.communicator == MPI_COMM_WORLD));
    CHECK(options.progress_thread);
    CHECK(options.largest_message_bytes == 1U << 30U);
    options = {MPI_COMM_WORLD, false, 4};
    CHECK(lockstep::mpi::connect(job, options).sum(1.0) == job.size());
  });
}
