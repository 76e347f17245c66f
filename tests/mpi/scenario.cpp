#include "failure/scenarios.hpp"
#include "lockstep/mpi/communicator.hpp"
#include "mpi/endings.hpp"
#include "support/played_hosts.hpp"

namespace {

/// Rank 1 stops on entering the function that SCENARIO_STOP_IN names.
void stop_in(const char* function) {
  const lockstep::detail::environment_reader environment;
  if (environment.text("SCENARIO_STOP_IN") == function && environment.launch().rank == 1) ::raise(SIGSTOP);
}

/// The receiver comes to the barrier only once it has the message, which moves only while the sender is in MPI.
void send_across_a_barrier(lockstep::mpi::communicator& world) {
  constexpr int bytes = 4 << 20;
  std::vector<char> message(bytes);
  MPI_Request request = MPI_REQUEST_NULL;
  if (world.rank() == 2) MPI_Isend(message.data(), bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
  if (world.rank() == 1) MPI_Recv(message.data(), bytes, MPI_BYTE, 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  world.barrier();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

}  // namespace

// These take the place of MPI's own, through its profiling interface.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  stop_in("MPI_Init_thread");
  return PMPI_Init_thread(argc, argv, std::getenv("SCENARIO_FUNNELED") != nullptr ? MPI_THREAD_FUNNELED : required,
                          provided);
}

extern "C" int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* newcomm) {
  stop_in("MPI_Comm_dup");
  return PMPI_Comm_dup(comm, newcomm);
}

extern "C" int MPI_Finalize() {
  stop_in("MPI_Finalize");
  return PMPI_Finalize();
}
// NOLINTEND(readability-identifier-naming)

int main(int argc, char** argv) {
  if (const auto status = scenario::play_ending(argc, argv)) return *status;
  // Only for scenarios that fail, so nothing finalises it.
  if (std::getenv("SCENARIO_STARTS_MPI") != nullptr) MPI_Init(&argc, &argv);
  if (std::getenv("SCENARIO_HIDES_LAUNCHER") != nullptr) {
    for (const char* name : {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_RANK"}) ::unsetenv(name);
  }
  return scenario::main(argc, argv, [](lockstep::job& job) {
    // On one host MPI would carry nothing.
    if (job.local_size() == job.size() && std::getenv("SCENARIO_ONE_HOST") == nullptr) test::play_hosts(job, "aba");
    auto world = lockstep::mpi::connect(job);
    if (std::getenv("SCENARIO_OWN_SEND") != nullptr) send_across_a_barrier(world);
    return world;
  });
}
