// Runs under mpirun with four processes. Each case borrows a communicator of the first few for a job of its own.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <atomic>

#include "comm/transport_suite.hpp"
#include "lockstep/host.hpp"
#include "lockstep/mpi/communicator.hpp"
#include "support/on_processes.hpp"
#include "support/played_hosts.hpp"
#include "training/training_suite.hpp"

namespace test {
namespace {

using lockstep::reduce_op;
using world_body = std::function<void(lockstep::mpi::communicator&)>;

/// Hosts of one rank, unequal hosts, and two lanes.
const char* hosts_of(int ranks) { return ranks == 2 ? "ab" : ranks == 3 ? "aba" : "aabb"; }

/// Every process calls it. It throws the first cause of a failure on all of them.
void run_on_first(int ranks, const world_body& body, lockstep::mpi::options options = {}) {
  const int size = job_size_for(ranks);
  const bool member = launched_job().rank().value() < size;
  MPI_Comm_split(MPI_COMM_WORLD, member ? 0 : MPI_UNDEFINED, 0, &options.communicator);
  const std::string failure = message_of([&] {
    on_processes(size, [&](lockstep::job& job) {
      play_hosts(job, hosts_of(size));
      run_in(lockstep::mpi::connect(job, options), ranks, body);
    });
  });
  if (member) CHECK(MPI_Comm_free(&options.communicator) == MPI_SUCCESS);
  if (!failure.empty()) throw std::runtime_error(failure);
}

struct over_mpi {
  static constexpr int max_ranks = 4;

  /// Messages of an odd, small size take the path that counts past INT_MAX do.
  static void run(int ranks, const world_body& body) {
    lockstep::mpi::options options;
    if (ranks == 3) options.largest_message_bytes = 10'001;
    run_on_first(ranks, body, options);
  }
};

std::string failure_of(const world_body& body) {
  return message_of([&] { run_on_first(over_mpi::max_ranks, body); });
}

}  // namespace

TEST_CASE("on one host a mean has the bits that shared memory gives") {
  on_processes(4, [](lockstep::job& job) {
    random_stream random(static_cast<std::uint64_t>(job.rank().value()));
    std::vector<float> through_mpi(100'003);
    for (float& value : through_mpi) value = static_cast<float>(random.real());
    std::vector<float> through_memory = through_mpi;
    lockstep::mpi::connect(job).all_reduce(through_mpi, reduce_op::mean);
    lockstep::host::connect(job).all_reduce(through_memory, reduce_op::mean);
    CHECK((through_mpi == through_memory));
  });
}

TEST_CASE("MPI answers a peer while this rank waits outside it") {
  over_mpi::run(2, [](lockstep::mpi::communicator& world) {
    const side_channel outside_mpi(world.job());
    int word = 0;
    MPI_Request transfer = MPI_REQUEST_NULL;
    if (world.rank() == 1) MPI_Irecv(&word, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &transfer);
    outside_mpi.broadcast({});
    if (world.rank() == 0) {
      MPI_Issend(&word, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &transfer);
      int acknowledged = 0;
      for (int polls = 0; polls < 20'000 && acknowledged == 0; ++polls) {
        MPI_Test(&transfer, &acknowledged, MPI_STATUS_IGNORE);
        lockstep::detail::pause_for(0.001);
      }
      CHECK(acknowledged != 0);
    }
    outside_mpi.broadcast({});
    MPI_Wait(&transfer, MPI_STATUS_IGNORE);
  });
}

TEST_CASE("a queued reduction finishes while the caller makes no call") {
  over_mpi::run(2, [](lockstep::mpi::communicator& world) {
    struct reduction {
      lockstep::detail::device_comm<lockstep::detail::host_device>& link;
      std::vector<float> values = std::vector<float>(100'000, 1);
      std::atomic<bool> done{false};

      void run(std::size_t /*index*/) {
        link.all_reduce({}, {values.data(), values.size()}, reduce_op::sum);
        done = true;
      }
    } queued{lockstep::detail::comm_of(world)};
    queued.link.device().submit({}, lockstep::detail::task_of<&reduction::run>(queued));
    for (int pauses = 0; pauses < 30'000 && !queued.done; ++pauses) lockstep::detail::pause_for(0.001);
    CHECK(queued.done.load());
    queued.link.device().wait();
    CHECK(queued.values.back() == 2);
  });
}

TEST_CASE("the program's own MPI messages never meet ours") {
  over_mpi::run(4, [](lockstep::mpi::communicator& world) {
    int stray = 0;
    MPI_Request any = MPI_REQUEST_NULL;
    MPI_Irecv(&stray, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &any);
    CHECK(world.sum(1) == 4);
    const int own = 7;
    MPI_Send(&own, 1, MPI_INT, world.rank().value(), 1, MPI_COMM_WORLD);
    MPI_Wait(&any, MPI_STATUS_IGNORE);
    CHECK(stray == 7);
  });
}

TEST_CASE("uneven counts that disagree, and a send of another size, are named before any data moves") {
  const std::string uneven = failure_of([](lockstep::mpi::communicator& world) {
    const std::vector<std::size_t> ones(4, 1);
    std::vector<float> out(4);
    std::vector<float> in(4);
    world.all_to_all(out, ones, in, world.rank() == 2 ? std::vector<std::size_t>{2, 0, 1, 1} : ones);
  });
  CHECK_MESSAGE(contains(uneven, "each rank must expect what the others send"), uneven);
  const std::string direct = failure_of([](lockstep::mpi::communicator& world) {
    std::vector<float> values(world.rank() == 0 ? 0 : 6);
    if (world.rank() == 0) world.send(values, lockstep::global_rank(1));
    if (world.rank() == 1) world.receive(values, lockstep::global_rank(0));
    side_channel(world.job()).broadcast("");
  });
  CHECK_MESSAGE(contains(direct, "send(0 x fp32, peer 1), but rank 1 called receive(6 x fp32"), direct);
}

TEST_CASE("a communicator that is not the job's is refused") {
  const std::string message =
      failure_of([](lockstep::mpi::communicator& world) { lockstep::mpi::connect(world.job(), {MPI_COMM_SELF}); });
  CHECK_MESSAGE(contains(message, "is one of 4 in the job, but rank 0 of 1 in the MPI communicator"), message);
}

}  // namespace test

LOCKSTEP_TRANSPORT_SUITE(test::over_mpi)
LOCKSTEP_TRAINING_SUITE(test::over_mpi)

int main(int argc, char** argv) {
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  doctest::Context context(argc, argv);
  // Only rank 0 prints a summary, but any rank's failure fails the run.
  if (rank != 0) context.setOption("minimal", true);
  const int status = context.run();
  MPI_Finalize();
  return status;
}
