// Ranks on a made-up machine of two of this one's processors, each a NUMA node. GPU 0 is on the second.
#include <array>
#include <cstdlib>
#include <string>

#include "cuda/support.hpp"
#include "failure/process.hpp"
#include "support/fake_system.hpp"

namespace placement_test {
namespace {

using lockstep::detail::concat;
using lockstep::detail::cpu_mask;

std::string own_cpus() { return lockstep::detail::format_cpu_list(cpu_mask::allowed()); }

standin::machine crossed_gpus() {
  standin::machine machine;
  machine.pci_bus_ids = {"0000:BD:00.0", "0000:0F:00.0"};
  return machine;
}

/// Confines the calling thread, and what it starts, to that machine while it lives.
class two_nodes {
 public:
  two_nodes() {
    cpu_mask({before_.at(0), before_.at(1)}).apply();
    both = own_cpus();
    system_.write_nodes({first, second});
    system_.write_gpu("0000:BD:00.0", 1);
    system_.write_gpu("0000:0F:00.0", 0);
    ::setenv("LOCKSTEP_TOPOLOGY_ROOT", system_.root.c_str(), 1);
  }
  two_nodes(const two_nodes&) = delete;
  two_nodes& operator=(const two_nodes&) = delete;
  ~two_nodes() {
    ::unsetenv("LOCKSTEP_TOPOLOGY_ROOT");
    cpu_mask(before_).apply();
  }

 private:
  std::vector<int> before_ = cpu_mask::allowed();
  test::fake_system system_;
  standin::scoped_machine machine_{crossed_gpus()};

 public:
  std::string first = concat(before_.at(0));
  std::string second = concat(before_.at(1));
  std::string both;
};

/// Where each of two threads is once it has connected.
std::string place_threads(bool swaps_gpus) {
  std::array<std::string, 2> found;
  test::on_threads(2, [&](lockstep::job& job) {
    const int rank = job.rank().value();
    lockstep::cuda::options options;
    if (swaps_gpus) options.device = 1 - rank;
    const auto world = standin::connect(job, options);
    const std::string cpus = found.at(static_cast<std::size_t>(rank)) = own_cpus();
    // Neither a group nor a later connection moves it again.
    world.split(rank).barrier();
    options.device = 1 - lockstep::cuda::device_of(world);
    standin::connect(job, options).barrier();
    CHECK(own_cpus() == cpus);
    lockstep::mark_step(world, 1);
    const lockstep::detail::rank_record record = lockstep::detail::comm_of(world).group().record()->copy();
    CHECK(record.cpus == cpus);
    CHECK(record.facts.gpu_node == 1 - lockstep::cuda::device_of(world));
  });
  return concat(found[0], " ", found[1]);
}

/// What placed_rank prints for a rank that moves, or stays.
std::string course(int rank, const std::string& before, const std::string& placed, int openmp_threads) {
  return concat("rank ", rank, ": ", before, " > ", placed, ", helper ", placed, ", OpenMP ", openmp_threads, " > ",
                before, ";");
}

std::string output_of(test::process&& job) {
  CHECK_MESSAGE(job.finish() == 0, job.errors());
  return job.output();
}

bool is_too_small() { return cpu_mask::allowed().size() < 2; }

}  // namespace

TEST_CASE("ranks that are threads move to their GPUs' nodes, until they leave" * doctest::skip(is_too_small())) {
  const two_nodes cpus;
  CHECK(place_threads(false) == concat(cpus.second, " ", cpus.first));
  CHECK(own_cpus() == cpus.both);
  CHECK(place_threads(true) == concat(cpus.first, " ", cpus.second));
  ::setenv("LOCKSTEP_NO_BIND", "1", 1);
  CHECK(place_threads(false) == concat(cpus.both, " ", cpus.both));
  ::unsetenv("LOCKSTEP_NO_BIND");
}

TEST_CASE("a process that the launcher pinned far from its GPU moves, with its threads" *
          doctest::skip(is_too_small())) {
  const two_nodes cpus;
  const std::string placed_rank = test::program("PLACED_RANK");
  CHECK(test::lacks(output_of(test::process({placed_rank}, {"OMP_NUM_THREADS="})),
                    {course(0, cpus.first, cpus.second, 1), course(1, cpus.second, cpus.first, 1)}) == "");
  // The user's number of threads stands.
  CHECK(test::lacks(output_of(test::process({placed_rank}, {"OMP_NUM_THREADS=8"})),
                    {course(0, cpus.first, cpus.second, 8)}) == "");
}

TEST_CASE("a process that gets a lost rank's number stays near its own GPU" * doctest::skip(is_too_small())) {
  if (test::program("LOCKSTEP_RUN").empty()) return;
  const two_nodes cpus;
  const test::words command = test::lockstep_run(2, {"--min-ranks=1", test::program("PLACED_RANK")});
  CHECK(test::lacks(output_of(test::process(command, {"OMP_NUM_THREADS="})), {course(0, cpus.second, cpus.first, 1)}) ==
        "");
}

TEST_CASE("the start-up line says that the ranks have moved" * doctest::skip(is_too_small())) {
  const two_nodes cpus;
  test::process job({test::program("PLACED_RANK")}, {"OMP_NUM_THREADS="});
  CHECK(job.finish() == 0);
  CHECK(test::lacks(job.errors(), {"1 thread each, rank 0 with its GPU on NUMA node 1"}) == "");
}

TEST_CASE("a move to a smaller share lowers a rank's threads, and one to a larger share does not raise them") {
  lockstep::detail::membership rank({}, false);
  lockstep::detail::rank_assignment given;
  given.cores = 32;
  ::unsetenv("OMP_NUM_THREADS");
  rank.assign(given);
  rank.note_move(3, 64);
  CHECK(rank.threads() == 32);
  rank.note_move(3, 16);
  CHECK(rank.threads() == 16);
}

TEST_CASE("processes that nobody has pinned are narrowed to their GPUs' nodes" * doctest::skip(is_too_small())) {
  const two_nodes cpus;
  const test::free_port port;
  const auto variables = [&](int rank) {
    return test::operator+(test::by_hand(rank, 2, port.number), {"OMP_NUM_THREADS="});
  };
  test::process second({test::program("PLACED_RANK")}, variables(1));
  CHECK(test::lacks(output_of(test::process({test::program("PLACED_RANK")}, variables(0))),
                    {course(0, cpus.both, cpus.second, 1)}) == "");
  CHECK(test::lacks(output_of(std::move(second)), {course(1, cpus.both, cpus.first, 1)}) == "");
}

TEST_CASE("a process stays where the user has put it, and if binding is off" * doctest::skip(is_too_small())) {
  const two_nodes cpus;
  const std::string placed_rank = test::program("PLACED_RANK");
  CHECK(test::lacks(output_of(test::process({placed_rank}, {"LOCKSTEP_NO_BIND=1"})),
                    {course(0, cpus.both, cpus.both, 8), course(1, cpus.both, cpus.both, 8)}) == "");
  // For rank 0 that is also the launcher's share, but it cannot leave while rank 1 has another mask in its way.
  CHECK(test::lacks(output_of(test::process({placed_rank, cpus.first})),
                    {concat("rank 0: ", cpus.first, " > ", cpus.first, ","),
                     concat("rank 1: ", cpus.first, " > ", cpus.first, ",")}) == "");
  CHECK(test::lacks(output_of(test::process({placed_rank, cpus.second})),
                    {concat("rank 1: ", cpus.second, " > ", cpus.second, ",")}) == "");
}

}  // namespace placement_test
