// Links the UCX transport.
#include <lockstep/lockstep.hpp>
#include <lockstep/ucx/communicator.hpp>

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, lockstep::job_options{}, [](lockstep::job& job) {
    auto world = lockstep::ucx::connect(job);
    world.barrier();
  });
}
